"""The `objective-` benchmarks compute the loss and its gradient from hidden states, under two variants."""

import math
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.sizes import BenchmarkSize, random_sequences
from benchmarks.timing import Contenders, Workload
from sio.model.head import Head, ValueHead
from sio.model.packed.onednn import speed_up_linear_layers
from sio.model.packed.scoring import MicroBatch, Part, flatten
from sio.training.backward import MicroBatchObjective
from sio.training.groups import SampledGroup
from sio.training.terms import Gspo, Objective

_VARIANTS = 2
_RESPONSES = 4
_REWARDS = [0, 1, 1, 0]
_SAMPLED_UNDER = [0, 0, 1, 1]
_VALUE_HEAD_ALPHA = 4
_OBJECTIVE = Objective()


class ObjectiveInputs:
    """A random head, and random hidden states of the policy and of the reference."""

    def __init__(self, tokens: int, size: BenchmarkSize) -> None:
        torch.manual_seed(0)
        with torch.device(size.device):
            config = Qwen3Config(**size.shape | {"num_hidden_layers": 1})
            model = AutoModelForCausalLM.from_config(config, dtype=size.dtype).requires_grad_(False)
            speed_up_linear_layers(model)
            self.head = Head(model)
            self.value_head = ValueHead(
                config.hidden_size, config.vocab_size, size.adapter.rank, _VALUE_HEAD_ALPHA
            )
            torch.nn.init.normal_(self.value_head.up, std=0.01)
            self.head.value = self.value_head
            shape = (_VARIANTS, tokens, config.hidden_size)
            self.hidden = torch.randn(shape, dtype=size.dtype, requires_grad=True)
            self.reference_hidden = torch.randn(shape, dtype=size.dtype)
        self.responses = random_sequences(_RESPONSES, tokens // _RESPONSES)
        empty_prompts = [()] * _VARIANTS
        temperatures = [1.0] * _RESPONSES
        self.group = SampledGroup(empty_prompts, self.responses, _REWARDS, _SAMPLED_UNDER, temperatures)

    @property
    def gradient_bytes(self) -> int:
        return self.hidden.nbytes + self.value_head.up.nbytes

    def take_gradient_norms(self) -> list[float]:
        """Returns the gradients' norms, and clears the gradients for the next run."""
        norms = []
        for leaf in (self.hidden, self.value_head.up):
            norms.append(leaf.grad.norm().item())
            leaf.grad = None
        return norms


def with_sio(tokens: int, size: BenchmarkSize) -> Workload:
    inputs = ObjectiveInputs(tokens, size)
    # In training the hidden states are not a leaf. A leaf would be given a second copy of its gradient.
    hidden = inputs.hidden.view_as(inputs.hidden)
    batch = MicroBatch([Part(0, slice(0, _RESPONSES))], inputs.responses, hidden)

    def run() -> list[float]:
        objective = MicroBatchObjective(inputs.head, [inputs.group], batch, _OBJECTIVE)
        objective.compute_old_log_probs()
        losses = objective.backward(inputs.reference_hidden, scale=1)
        return [_OBJECTIVE.total(losses), *inputs.take_gradient_norms()]

    # The head runs forward for the policy and for the reference, and backward for the policy.
    head_flops = 2 * _VARIANTS * tokens * inputs.head.unembedding.weight.numel()
    return Workload(run, flops=3 * head_flops, returned_bytes=inputs.gradient_bytes)


def with_whole_logits(tokens: int, size: BenchmarkSize) -> Workload:
    """This is the ordinary way, in which autograd holds the logits of every token at once."""
    inputs = ObjectiveInputs(tokens, size)
    targets = flatten(inputs.responses, inputs.hidden.device).expand(_VARIANTS, -1)

    def posterior_losses(prior_logits: Tensor, value_logits: Tensor) -> dict[str, Tensor]:
        posterior = (prior_logits + value_logits).log_softmax(-1)
        token_log_probs = posterior.gather(-1, targets[..., None])
        log_probs = token_log_probs.view(_VARIANTS, _RESPONSES, -1).sum(-1).cpu().double()
        inputs.group.old = log_probs.detach()
        return {
            "gspo": _OBJECTIVE[Gspo].on_responses(inputs.group, slice(None), log_probs)["gspo"],
            "si": _kl_to_mixture(posterior, posterior),
            "l2": value_logits.square().sum(-1).mean(),
        }

    def prior_losses(prior_logits: Tensor, value_logits: Tensor) -> dict[str, Tensor]:
        reference = inputs.head.prior(inputs.reference_hidden).log_softmax(-1)
        return {"di": _kl_to_mixture(prior_logits.log_softmax(-1), reference)}

    def run() -> list[float]:
        logits = [inputs.head.prior(inputs.hidden), inputs.value_head(inputs.hidden)]
        leaves = [tensor.detach().requires_grad_() for tensor in logits]
        total = 0.0
        for losses in (posterior_losses, prior_losses):  # one graph at a time, or it takes over 11 GB
            loss = _OBJECTIVE.total(losses(*leaves))
            loss.backward()
            total += loss.item()
        torch.autograd.backward(logits, [leaf.grad for leaf in leaves])
        return [total, *inputs.take_gradient_norms()]

    return Workload(run, returned_bytes=inputs.gradient_bytes)


def _kl_to_mixture(log_probs: Tensor, components: Tensor) -> Tensor:
    mixture = components.logsumexp(0) - math.log(_VARIANTS)
    return (log_probs.exp() * (log_probs - mixture)).sum(-1).mean()


def with_liger(tokens: int, size: BenchmarkSize) -> Workload:
    """This does less than the others: the Jensen-Shannon divergence alone, with no value head.

    Its gradient reaches only one side, so it is called once for each.
    """
    from liger_kernel.transformers import LigerFusedLinearJSD

    inputs = ObjectiveInputs(tokens, size)
    divergence = LigerFusedLinearJSD()
    weight = inputs.head.unembedding.weight

    def run() -> None:
        for student, teacher in (inputs.hidden, inputs.hidden.flip(0)):
            divergence(student, weight, teacher.detach(), weight, shift_labels=None).backward()
        inputs.hidden.grad = None

    return Workload(run, returned_bytes=inputs.hidden.nbytes)


def benchmarks(size: BenchmarkSize) -> dict[str, Contenders]:
    by_name = {}
    for tokens in size.objective_tokens:
        contenders: Contenders = {"sio": partial(with_sio, tokens)}
        if tokens == size.objective_tokens[0]:  # whole logits do not fit in memory at the larger sizes
            contenders["whole logits"] = partial(with_whole_logits, tokens)
        if size.device == "cuda":
            contenders["Liger's fused JSD"] = partial(with_liger, tokens)
        by_name[f"objective-{tokens}"] = contenders
    return by_name
