"""This module computes the objective (Section 3.4 of the paper) and its gradient, a few logits at a time.

1. A pass without gradient gives each response's log-prob, since GSPO's clip needs the whole response.
2. The terms on responses depend only on those few numbers, and give the gradient of each log-prob.
3. The head runs again, a chunk of tokens at a time. Those gradients and the token terms go back through it.
4. The hidden states' gradient goes back through the backbone once, with that of the terms on its activations.

In shapes, N counts variants, T response tokens and H hidden units. A share is the weight that a token or a
prompt has in the mean over the whole batch. The paper's value head is no critic: it is a low-rank correction
to the logits, which makes the posterior of the prior.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sio.losses.divergences import reward_aligned_weights
from sio.losses.gradients import add_log_prob_gradient
from sio.losses.precision import upcast
from sio.model.head import Head
from sio.model.packed.scoring import MicroBatch, flatten, sum_by_response
from sio.training.groups import TrainingGroup
from sio.training.terms import DistributionalInconsistency, Objective
from sio.training.terms.term import LossDict, TokenInputs, ViewLogits


class MicroBatchObjective:
    """The objective on one micro-batch.

    A group's responses may be spread over several micro-batches. A part is a group with the span of its
    responses that this one holds.
    """

    def __init__(
        self, head: Head, groups: Sequence[TrainingGroup], batch: MicroBatch, objective: Objective
    ) -> None:
        self.head = head
        self.batch = batch
        self.objective = objective
        self.parts = [(groups[index], span) for index, span in batch.parts]
        self.hidden = batch.hidden.detach()  # [N, T, H]
        self.ids = flatten(batch.responses, self.hidden.device)
        self.lengths = torch.tensor([len(response) for response in batch.responses])
        self.temperatures = self._per_token([group.temperatures[span] for group, span in self.parts])
        # A sampled response is scored only under the variant that it was drawn from.
        scored = self._per_token([group.scored[:, span] for group, span in self.parts]).bool()
        self.log_probs = self._response_log_probs(scored, self.temperatures)

    def compute_old_log_probs(self) -> None:
        """Records the present policy in the groups as their old one.

        `by_answer` lines up a judge's labels, so that a column means the same item under every variant. The
        weights of reward-aligned DI come from the old policy too, so they are fixed here.
        """
        for (group, span), log_probs in zip(self.parts, self.log_probs, strict=True):
            group.old[:, span] = group.by_answer(log_probs)
        if self.objective[DistributionalInconsistency].weights == "reward_aligned":
            everywhere = self.hidden.new_ones(self.hidden.shape[:2], dtype=torch.bool)
            under_every_variant = self._response_log_probs(everywhere, temperatures=None)
            for (group, span), log_probs in zip(self.parts, under_every_variant, strict=True):
                per_token = group.by_answer(log_probs / group.lengths[span])
                group.di_weights[:, span] = reward_aligned_weights(per_token, group.advantages()[span])

    def backward(self, reference: Tensor | None, scale: float) -> Counter[str]:
        """Accumulates `scale` times this micro-batch's gradient, and returns its scaled part of each term.

        `reference` holds the base model's hidden states, if a term reads its logits.
        """
        totals, logprob_grads = self._response_losses(scale)
        tokens = self._token_inputs(logprob_grads, scale)
        hidden_grad = torch.empty_like(self.hidden)
        # A chunk bounds the logits that are held, and a slice of it bounds the losses' own tensors.
        for chunk in self.head.chunks(len(self.ids), len(self.hidden)):
            hidden = self.hidden[:, chunk].contiguous().requires_grad_()
            frozen = None if reference is None else reference[:, chunk].contiguous()
            totals.update(_backward_through_head(self.head, hidden, frozen, tokens.at(chunk), self.objective))
            assert hidden.grad is not None
            hidden_grad[:, chunk] = hidden.grad

        outputs = [self.batch.hidden]
        gradients = [hidden_grad]
        for losses, share in self._activation_losses(scale):
            loss = self.objective.total(losses)
            outputs.append(loss)
            gradients.append(torch.full_like(loss, share))
            totals.update({name: share * value.item() for name, value in losses.items()})
        torch.autograd.backward(outputs, gradients)
        return totals

    def _response_losses(self, scale: float) -> tuple[Counter[str], list[Tensor]]:
        """Returns the terms on whole responses, and their gradient for each part's log-probs."""
        totals: Counter[str] = Counter()
        logprob_grads: list[Tensor] = []
        for (group, span), scores in zip(self.parts, self.log_probs, strict=True):
            log_probs = scores.clone().requires_grad_()
            by_answer = group.by_answer(log_probs)
            losses = _merge(term.on_responses(group, span, by_answer) for term in self.objective.terms)
            logprob_grads += torch.autograd.grad(scale * self.objective.total(losses), log_probs)
            totals.update({name: scale * value.item() for name, value in losses.items()})
        return totals, logprob_grads

    def _token_inputs(self, logprob_grads: Sequence[Tensor], scale: float) -> TokenInputs:
        shares = []
        consistency_shares = []
        for group, span in self.parts:
            share = scale * (group.token_shares() / group.lengths)[span]
            shares.append(share)
            # Where answers name positions, their tokens ought to differ between variants.
            consistency_shares.append(torch.zeros_like(share) if group.positional else share)
        return TokenInputs(
            ids=self.ids,
            shares=self._per_token(shares),
            consistency_shares=self._per_token(consistency_shares),
            temperatures=self.temperatures,
            logprob_grads=self._per_token(logprob_grads),
            di_weights=self._per_token([group.di_weights[:, span] for group, span in self.parts]),
        )

    def _activation_losses(self, scale: float) -> list[tuple[LossDict, float]]:
        """Returns the terms on each prompt's attention and each group's states, with their shares."""
        terms = self.objective.terms
        variants = len(self.hidden)
        losses = []
        for masses in self.batch.masses:
            losses.append((_merge(term.on_attention(masses) for term in terms), scale / variants))
        for states, prompt_tokens in self.batch.inner:
            losses.append((_merge(term.on_states(states, prompt_tokens) for term in terms), scale))
        return losses

    def _response_log_probs(self, wanted: Tensor, temperatures: Tensor | None) -> Sequence[Tensor]:
        """Each part's posterior log-probs of whole responses, [N, responses]. Unwanted ones are zero."""
        variants = len(self.hidden)
        rows = wanted.flatten().nonzero().squeeze(1)
        if temperatures is not None:
            temperatures = temperatures.repeat(variants)
        ids = self.ids.repeat(variants)[rows]
        computed = self.head.log_probs(self.hidden.flatten(0, 1), rows, ids, temperatures)
        by_token = torch.zeros(wanted.numel(), dtype=torch.float64)
        by_token[rows.cpu()] = computed.cpu().double()
        by_response = sum_by_response(by_token.view(variants, -1), self.batch.responses)
        return by_response.split([span.stop - span.start for _, span in self.parts], -1)

    def _per_token(self, by_part: Sequence[Tensor]) -> Tensor:
        """Repeats each response's value for each of its tokens, on the device and in float32 or better."""
        return torch.cat(list(by_part), -1).repeat_interleave(self.lengths, -1).to(upcast(self.hidden[:0]))


def _backward_through_head(
    head: Head, hidden: Tensor, reference: Tensor | None, tokens: TokenInputs, objective: Objective
) -> dict[str, float]:
    """Leaves the gradient on `hidden`, [N, T, H], and on the value head. Returns each term's sum."""
    totals: Counter[str] = Counter()
    value_head = head.value
    raw_logits = [upcast(head.unembedding(hidden))]
    if value_head is not None:
        activations = value_head.activations(hidden)
        raw_logits.append(activations @ value_head.up.T)
        losses = _merge(term.on_value_head(activations, value_head.up, tokens) for term in objective.terms)
        objective.total(losses).backward(retain_graph=True)
        totals.update({name: loss.detach() for name, loss in losses.items()})
    # The reference has hidden states of its own, and like the prior it has no value head.
    reference_logits = None if reference is None else head.prior(reference)
    # Each slice of the logits is overwritten by its gradient, so that no second copy is needed.
    buffers = [logits.detach() for logits in raw_logits]
    for span in head.slices(len(tokens.ids), len(hidden)):
        leaves = [buffer[:, span].contiguous().requires_grad_() for buffer in buffers]
        prior = head.transform(leaves[0])
        logits = ViewLogits(
            prior=prior,
            posterior=prior if value_head is None else head.transform(leaves[0] + leaves[1]),
            reference=None if reference_logits is None else reference_logits[:, span],
            gradients={},
        )
        totals.update(_backward_to_logits(logits, tokens.at(span), objective))
        for buffer, leaf in zip(buffers, leaves, strict=True):
            assert leaf.grad is not None
            buffer[:, span] = leaf.grad
    torch.autograd.backward(raw_logits, buffers)
    return {name: float(total) for name, total in totals.items()}


def _backward_to_logits(logits: ViewLogits, tokens: TokenInputs, objective: Objective) -> LossDict:
    """A term either adds its own weighted gradient to `logits`, or returns a loss for autograd to follow."""
    losses = _merge(term.on_tokens(logits, tokens) for term in objective.terms)
    if "posterior" not in logits.gradients:
        logits.add_gradient("posterior", torch.zeros_like(logits.posterior))
    add_log_prob_gradient(
        logits.gradients["posterior"],
        logits.posterior.detach(),
        tokens.ids,
        tokens.temperatures,
        tokens.logprob_grads,
    )
    outputs = [getattr(logits, view) for view in logits.gradients]
    gradients = list(logits.gradients.values())
    by_autograd = {name: loss for name, loss in losses.items() if loss.requires_grad}
    if by_autograd:
        outputs.append(objective.total(by_autograd))
        gradients.append(torch.ones_like(outputs[-1]))
    torch.autograd.backward(outputs, gradients)
    return {name: loss.detach() for name, loss in losses.items()}


def _merge(by_term: Iterable[LossDict]) -> LossDict:
    merged: LossDict = {}
    for losses in by_term:
        merged |= losses
    return merged
