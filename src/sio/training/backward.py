"""L_SIO (Section 3.4) and its gradient, without ever holding a tokens x vocabulary tensor.

1. A pass without gradient gives each response's log-prob. GSPO's clip needs the whole of it.
2. The policy terms, a function of those few numbers, give each log-prob its slope.
3. Chunk by chunk, the head runs again: DI, SI, L2 and slope x log-prob go backward to the hidden states.
4. The hidden states' gradient goes through the body, once.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sio.losses.divergences import reward_aligned_weights
from sio.losses.gradients import add_log_prob_gradient, di_and_gradient, jsd_and_gradient
from sio.losses.penalties import value_l2
from sio.losses.precision import precise
from sio.model.head import Head
from sio.model.packed.scoring import MicroBatch, flatten, sum_by_response
from sio.support import functions
from sio.support.errors import UserError
from sio.training.groups import TrainingGroup
from sio.training.recipe import Objective


class MicroBatchObjective:
    def __init__(
        self, head: Head, groups: Sequence[TrainingGroup], batch: MicroBatch, objective: Objective
    ) -> None:
        self.head, self.batch, self.objective = head, batch, objective
        self.parts = [(groups[index], span) for index, span in batch.parts]
        self.hidden = batch.hidden.detach()
        self.ids = flatten(batch.responses, self.hidden.device)
        self.lengths = torch.tensor([len(response) for response in batch.responses])
        self.temperatures = self._spread([group.temperatures[span] for group, span in self.parts])
        scored = self._spread([group.scored[:, span] for group, span in self.parts]).bool()
        self.log_probs = self._score(scored, self.temperatures)

    def record_old(self) -> None:
        """Takes the present policy as the old one."""
        for (group, span), log_probs in zip(self.parts, self.log_probs, strict=True):
            group.old[:, span] = log_probs
        if self.objective.weights == "reward_aligned":
            everywhere = self.hidden.new_ones(self.hidden.shape[:2], dtype=torch.bool)
            for (group, span), log_probs in zip(self.parts, self._score(everywhere, None), strict=True):
                means = log_probs / group.lengths[span]
                group.di_weights[:, span] = reward_aligned_weights(means, group.advantages()[span])

    def backward(self, reference: Tensor | None, scale: float) -> Counter[str]:
        """Adds `scale` times this micro-batch's gradient, and returns its part of each term, as scaled."""
        totals, slopes = self._policy_terms(scale)
        tokens = Tokens(
            self.ids,
            self._spread([scale * (group.shares() / group.lengths)[span] for group, span in self.parts]),
            self.temperatures,
            self._spread(slopes),
            self._spread([group.di_weights[:, span] for group, span in self.parts]),
        )
        gradient = torch.empty_like(self.hidden)
        for chunk in self.head.chunks(len(self.ids), len(self.hidden)):
            hidden = self.hidden[:, chunk].contiguous().requires_grad_()
            frozen = None if reference is None else reference[:, chunk].contiguous()
            totals.update(backward_through_head(self.head, hidden, frozen, tokens.at(chunk), self.objective))
            assert hidden.grad is not None
            gradient[:, chunk] = hidden.grad
        self.batch.hidden.backward(gradient)
        return totals

    def _policy_terms(self, scale: float) -> tuple[Counter[str], list[Tensor]]:
        totals: Counter[str] = Counter()
        slopes: list[Tensor] = []
        for (group, span), scores in zip(self.parts, self.log_probs, strict=True):
            log_probs = scores.clone().requires_grad_()
            terms = group.policy_terms(span, log_probs, self.objective)
            loss = scale * self.objective.total(terms)
            slopes += torch.autograd.grad(loss, log_probs)
            totals.update({name: scale * term.item() for name, term in terms.items()})
        return totals, slopes

    def _score(self, wanted: Tensor, temperatures: Tensor | None) -> Sequence[Tensor]:
        """Each part's posterior log-probs of whole responses, [N, responses]; zero where unwanted."""
        variants = len(self.hidden)
        rows = wanted.flatten().nonzero().squeeze(1)
        log_probs = torch.zeros(wanted.numel(), dtype=torch.float64)
        log_probs[rows.cpu()] = self.head.log_probs(
            self.hidden.flatten(0, 1),
            rows,
            self.ids.repeat(variants)[rows],
            None if temperatures is None else temperatures.repeat(variants),
        ).to("cpu", torch.float64)
        sums = sum_by_response(log_probs.view(variants, -1), self.batch.responses)
        return sums.split([span.stop - span.start for _, span in self.parts], -1)

    def _spread(self, by_part: Sequence[Tensor]) -> Tensor:
        """From a value for each response to a value for each of its tokens."""
        return torch.cat(list(by_part), -1).repeat_interleave(self.lengths, -1).to(precise(self.hidden[:0]))


class Tokens(NamedTuple):
    """What each response token brings to the objective. Tokens lie along the last dimension."""

    ids: Tensor
    shares: Tensor  # of the step's loss
    temperatures: Tensor
    slopes: Tensor  # [N, T]: d(policy terms) / d(log-prob)
    di_weights: Tensor  # [N, T]

    def at(self, span: slice) -> "Tokens":
        return Tokens(*(values[..., span] for values in self))


def backward_through_head(
    head: Head, hidden: Tensor, reference: Tensor | None, tokens: Tokens, objective: Objective
) -> dict[str, float]:
    """Leaves the gradient on `hidden`, [N, T, H], and on the value head. Returns each term's sum."""
    terms: Counter[str] = Counter()
    products = [precise(head.unembedding(hidden))]
    if (value := head.value) is not None:
        activations = value.activations(hidden)
        products.append(activations @ value.up.T)
        l2 = tokens.shares @ value_l2(activations, value.up.T @ value.up).mean(0)
        (objective.l2 * l2).backward(retain_graph=True)
        terms.update({"l2": l2.detach()})
    base = None if reference is None else head.prior(reference)
    # A slice of each product is overwritten by its own gradient, so no second copy exists.
    buffers = [product.detach() for product in products]
    for span in head.slices(len(tokens.ids), len(hidden)):
        leaves = [buffer[:, span].contiguous().requires_grad_() for buffer in buffers]
        prior = head.transform(leaves[0])
        posterior = prior if value is None else head.transform(leaves[0] + leaves[1])
        frozen = None if base is None else base[:, span]
        terms.update(_backward_to_logits(prior, posterior, frozen, tokens.at(span), objective))
        for buffer, leaf in zip(buffers, leaves, strict=True):
            assert leaf.grad is not None
            buffer[:, span] = leaf.grad
    torch.autograd.backward(products, buffers)
    return {name: float(term) for name, term in terms.items()}


def _backward_to_logits(
    prior: Tensor, posterior: Tensor, reference: Tensor | None, tokens: Tokens, objective: Objective
) -> dict[str, Tensor]:
    kl, gradient = jsd_and_gradient(posterior.detach())
    terms = {"si": tokens.shares @ kl.mean(0).clamp_min(0)}
    gradient *= (objective.si / len(kl) * tokens.shares)[:, None]
    add_log_prob_gradient(gradient, posterior.detach(), tokens.ids, tokens.temperatures, tokens.slopes)
    outputs, gradients = [posterior], [gradient]
    if reference is not None:
        kl, gradient = di_and_gradient(prior.detach(), reference, tokens.di_weights)
        terms["di"] = tokens.shares @ (tokens.di_weights * kl).sum(0).clamp_min(0)
        outputs.append(prior)
        gradients.append(gradient.mul_((objective.di * tokens.shares * tokens.di_weights)[..., None]))
        if objective.token_loss is not None:
            extra = tokens.shares @ _users_loss(objective.token_loss, prior, posterior, reference, tokens.ids)
            terms["extra"] = extra.detach()
            outputs.append(extra)
            gradients.append(extra.new_tensor(objective.extra))
    torch.autograd.backward(outputs, gradients)
    return terms


def _users_loss(name: str, prior: Tensor, posterior: Tensor, reference: Tensor, ids: Tensor) -> Tensor:
    views = {"prior": prior, "posterior": posterior, "reference": reference}
    loss = functions.load(name)(**{view: logits.log_softmax(-1) for view, logits in views.items()}, ids=ids)
    if not isinstance(loss, Tensor) or loss.shape != ids.shape or not loss.requires_grad:
        raise UserError(f"{name} must return a tensor with one value for each token, and with a gradient.")
    return loss.to(posterior.dtype)
