"""The objective alone, from hidden states to their gradient, under two variants."""

import math
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.sizes import Size, token_ids
from benchmarks.timing import Contenders, Job
from sio.model.head import Head, ValueHead
from sio.model.packed.operators import speed_up_products
from sio.model.packed.scoring import MicroBatch, Part, flatten
from sio.training.backward import MicroBatchObjective
from sio.training.groups import SampledGroup
from sio.training.terms import Gspo, Objective

VARIANTS, RESPONSES = 2, 4
OBJECTIVE = Objective()


class Inputs:
    def __init__(self, tokens: int, size: Size) -> None:
        torch.manual_seed(0)
        with torch.device(size.device):
            config = Qwen3Config(**size.shape | {"num_hidden_layers": 1})
            model = AutoModelForCausalLM.from_config(config, dtype=size.dtype).requires_grad_(False)
            speed_up_products(model)
            self.head = Head(model)
            self.value = self.head.value = ValueHead(
                config.hidden_size, config.vocab_size, size.adapter.rank, 4
            )
            torch.nn.init.normal_(self.value.up, std=0.01)
            shape = (VARIANTS, tokens, config.hidden_size)
            self.hidden = torch.randn(shape, dtype=size.dtype, requires_grad=True)
            self.reference = torch.randn(shape, dtype=size.dtype)
        self.responses = token_ids(RESPONSES, tokens // RESPONSES)
        self.group = SampledGroup([(), ()], self.responses, [0, 1, 1, 0], [0, 0, 1, 1], [1.0] * RESPONSES)

    def gradient_norms(self) -> list[float]:
        norms = []
        for leaf in (self.hidden, self.value.up):
            norms.append(leaf.grad.norm().item())
            leaf.grad = None
        return norms


def ours(tokens: int, size: Size) -> Job:
    inputs = Inputs(tokens, size)
    # Not a leaf, as in training. A leaf would be given a second copy of its gradient.
    hidden = inputs.hidden.view_as(inputs.hidden)
    batch = MicroBatch([Part(0, slice(0, RESPONSES))], inputs.responses, hidden)

    def run() -> list[float]:
        objective = MicroBatchObjective(inputs.head, [inputs.group], batch, OBJECTIVE)
        objective.compute_old_log_probs()
        return [OBJECTIVE.total(objective.backward(inputs.reference, scale=1)), *inputs.gradient_norms()]

    flops = 3 * 2 * VARIANTS * tokens * inputs.head.unembedding.weight.numel()
    return Job(run, flops, inputs.hidden.nbytes + inputs.value.up.nbytes)


def whole_logits(tokens: int, size: Size) -> Job:
    inputs = Inputs(tokens, size)
    head, group, hidden = inputs.head, inputs.group, inputs.hidden
    ids = flatten(inputs.responses, hidden.device).expand(VARIANTS, -1)

    def on_posterior(prior: Tensor, value: Tensor) -> dict[str, Tensor]:
        posterior = (prior + value).log_softmax(-1)
        log_probs = posterior.gather(-1, ids[..., None]).view(VARIANTS, RESPONSES, -1).sum(-1).cpu().double()
        group.old = log_probs.detach()
        gspo = OBJECTIVE[Gspo].on_responses(group, slice(None), log_probs)["gspo"]
        return {"gspo": gspo, "si": _kl_to_mixture(posterior, posterior), "l2": value.square().sum(-1).mean()}

    def on_prior(prior: Tensor, value: Tensor) -> dict[str, Tensor]:
        return {"di": _kl_to_mixture(prior.log_softmax(-1), head.prior(inputs.reference).log_softmax(-1))}

    def run() -> list[float]:
        logits = head.prior(hidden), inputs.value(hidden)
        leaves, total = [tensor.detach().requires_grad_() for tensor in logits], 0.0
        for terms in (on_posterior, on_prior):  # one graph at a time, or it takes over 11 GB
            loss = OBJECTIVE.total(terms(*leaves))
            loss.backward()
            total += loss.item()
        torch.autograd.backward(logits, [leaf.grad for leaf in leaves])
        return [total, *inputs.gradient_norms()]

    return Job(run, returned_bytes=hidden.nbytes + inputs.value.up.nbytes)


def _kl_to_mixture(log_probs: Tensor, mixed: Tensor) -> Tensor:
    mixture = mixed.logsumexp(0) - math.log(VARIANTS)
    return (log_probs.exp() * (log_probs - mixture)).sum(-1).mean()


def liger(tokens: int, size: Size) -> Job:
    """Less work than the others: the JSD alone, with no value head. Its gradient reaches one side a call."""
    from liger_kernel.transformers import LigerFusedLinearJSD

    inputs, jsd = Inputs(tokens, size), LigerFusedLinearJSD()
    weight = inputs.head.unembedding.weight

    def run() -> None:
        for one, other in (inputs.hidden, inputs.hidden.flip(0)):
            jsd(one, weight, other.detach(), weight, shift_labels=None).backward()
        inputs.hidden.grad = None

    return Job(run, returned_bytes=inputs.hidden.nbytes)


def contenders(tokens: int, size: Size) -> Contenders:
    found = {"sio": ours}
    if tokens == size.objective_tokens[0]:  # whole logits of the larger sizes do not fit
        found["whole logits"] = whole_logits
    if size.device == "cuda":
        found["Liger's fused JSD"] = liger
    return {name: partial(contender, tokens) for name, contender in found.items()}
