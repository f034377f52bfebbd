"""L_SIO (Section 3.4) and its gradient, without ever holding a tokens x vocabulary tensor.

1. A pass without gradient gives each response's log-prob. GSPO's clip needs the whole of it.
2. The terms on responses, a function of those few numbers, give each log-prob its slope.
3. Chunk by chunk, the head runs again: the terms on tokens, and slope x log-prob, go back through it.
4. The hidden states' gradient goes through the backbone, once, with that of the terms on its insides.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sio.losses.divergences import reward_aligned_weights
from sio.losses.gradients import add_log_prob_gradient
from sio.losses.precision import precise
from sio.model.head import Head
from sio.model.packed.scoring import MicroBatch, flatten, sum_by_response
from sio.training.groups import TrainingGroup
from sio.training.terms import DistributionalInconsistency, Objective
from sio.training.terms.term import Readings, Tokens, Views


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

    def compute_old_log_probs(self) -> None:
        """Takes the present policy as the old one."""
        for (group, span), log_probs in zip(self.parts, self.log_probs, strict=True):
            group.old[:, span] = group.meant(log_probs)
        if self.objective[DistributionalInconsistency].weights == "reward_aligned":
            everywhere = self.hidden.new_ones(self.hidden.shape[:2], dtype=torch.bool)
            for (group, span), log_probs in zip(self.parts, self._score(everywhere, None), strict=True):
                means = group.meant(log_probs / group.lengths[span])
                group.di_weights[:, span] = reward_aligned_weights(means, group.advantages()[span])

    def backward(self, reference: Tensor | None, scale: float) -> Counter[str]:
        """Adds `scale` times this micro-batch's gradient, and returns its part of each term, as scaled."""
        totals, slopes = self._on_responses(scale)
        shares = [scale * (group.token_shares() / group.lengths)[span] for group, span in self.parts]
        tokens = Tokens(
            self.ids,
            self._spread(shares),
            self._spread(
                [own * (not group.positional) for own, (group, _) in zip(shares, self.parts, strict=True)]
            ),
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
        outputs, gradients = [self.batch.hidden], [gradient]
        terms = self.objective.terms
        inside = [
            (_merged(t.on_attention(own) for t in terms), scale / len(self.hidden))
            for own in self.batch.masses
        ]
        inside += [(_merged(t.on_states(*own) for t in terms), scale) for own in self.batch.inner]
        for readings, share in inside:
            outputs.append(self.objective.total(readings))
            gradients.append(torch.full_like(outputs[-1], share))
            totals.update({name: share * reading.item() for name, reading in readings.items()})
        torch.autograd.backward(outputs, gradients)
        return totals

    def _on_responses(self, scale: float) -> tuple[Counter[str], list[Tensor]]:
        totals: Counter[str] = Counter()
        slopes: list[Tensor] = []
        for (group, span), scores in zip(self.parts, self.log_probs, strict=True):
            log_probs = scores.clone().requires_grad_()
            meant = group.meant(log_probs)
            terms = _merged(term.on_responses(group, span, meant) for term in self.objective.terms)
            loss = scale * self.objective.total(terms)
            slopes += torch.autograd.grad(loss, log_probs)
            totals.update({name: scale * term.item() for name, term in terms.items()})
        return totals, slopes

    def _score(self, wanted: Tensor, temperatures: Tensor | None) -> Sequence[Tensor]:
        """Each part's posterior log-probs of whole responses, [N, responses]; zero where unwanted."""
        variants = len(self.hidden)
        rows = wanted.flatten().nonzero().squeeze(1)
        log_probs = torch.zeros(wanted.numel(), dtype=torch.float64)
        log_probs[rows.cpu()] = (
            self.head.log_probs(
                self.hidden.flatten(0, 1),
                rows,
                self.ids.repeat(variants)[rows],
                None if temperatures is None else temperatures.repeat(variants),
            )
            .cpu()
            .double()
        )
        sums = sum_by_response(log_probs.view(variants, -1), self.batch.responses)
        return sums.split([span.stop - span.start for _, span in self.parts], -1)

    def _spread(self, by_part: Sequence[Tensor]) -> Tensor:
        """From a value for each response to a value for each of its tokens."""
        return torch.cat(list(by_part), -1).repeat_interleave(self.lengths, -1).to(precise(self.hidden[:0]))


def backward_through_head(
    head: Head, hidden: Tensor, reference: Tensor | None, tokens: Tokens, objective: Objective
) -> dict[str, float]:
    """Leaves the gradient on `hidden`, [N, T, H], and on the value head. Returns each term's sum."""
    totals: Counter[str] = Counter()
    products = [precise(head.unembedding(hidden))]
    if (value := head.value) is not None:
        activations = value.activations(hidden)
        products.append(activations @ value.up.T)
        readings = _merged(term.on_value_head(activations, value.up, tokens) for term in objective.terms)
        objective.total(readings).backward(retain_graph=True)
        totals.update({name: reading.detach() for name, reading in readings.items()})
    base = None if reference is None else head.prior(reference)
    # A slice of each product is overwritten by its own gradient, so no second copy exists.
    buffers = [product.detach() for product in products]
    for span in head.slices(len(tokens.ids), len(hidden)):
        leaves = [buffer[:, span].contiguous().requires_grad_() for buffer in buffers]
        prior = head.transform(leaves[0])
        posterior = prior if value is None else head.transform(leaves[0] + leaves[1])
        views = Views(prior, posterior, None if base is None else base[:, span], {})
        totals.update(_backward_to_logits(views, tokens.at(span), objective))
        for buffer, leaf in zip(buffers, leaves, strict=True):
            assert leaf.grad is not None
            buffer[:, span] = leaf.grad
    torch.autograd.backward(products, buffers)
    return {name: float(total) for name, total in totals.items()}


def _backward_to_logits(views: Views, tokens: Tokens, objective: Objective) -> Readings:
    readings = _merged(term.on_tokens(views, tokens) for term in objective.terms)
    if "posterior" not in views.gradients:
        views.add_gradient("posterior", torch.zeros_like(views.posterior))
    logits = views.posterior.detach()
    add_log_prob_gradient(
        views.gradients["posterior"], logits, tokens.ids, tokens.temperatures, tokens.slopes
    )
    outputs, gradients = [getattr(views, view) for view in views.gradients], list(views.gradients.values())
    if attached := {name: reading for name, reading in readings.items() if reading.requires_grad}:
        outputs.append(objective.total(attached))
        gradients.append(torch.ones_like(outputs[-1]))
    torch.autograd.backward(outputs, gradients)
    return {name: reading.detach() for name, reading in readings.items()}


def _merged(readings: Iterable[Readings]) -> Readings:
    return {name: reading for own in readings for name, reading in own.items()}
