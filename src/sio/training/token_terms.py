"""The terms of L_SIO that are sums over tokens, and their gradient, for one chunk of hidden states."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from sio import functions
from sio.errors import UserError
from sio.losses.gradients import add_log_prob_gradient, di_and_gradient, jsd_and_gradient
from sio.losses.penalties import value_l2
from sio.losses.precision import precise
from sio.model.head import Head
from sio.training.recipe import Objective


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
