"""From hidden states to logits: the frozen unembedding, and the value head beside it (Section 3.4)."""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sio.losses.precision import precise
from sio.model.hardware import where_float64_works
from sio.model.packed.operators import frozen_linear


class ValueHead(nn.Module):
    """z_v = B a, with a = scale * A h: an rsLoRA on the unembedding that shares no tensor with it."""

    def __init__(self, hidden_size: int, vocabulary: int, rank: int, alpha: float) -> None:
        super().__init__()
        self.scale = alpha / math.sqrt(rank)
        self.down = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, hidden_size), a=math.sqrt(5)))
        self.up = nn.Parameter(torch.zeros(vocabulary, rank))

    def activations(self, hidden: Tensor) -> Tensor:
        return self.scale * hidden.to(self.down.dtype) @ self.down.T

    def forward(self, hidden: Tensor) -> Tensor:
        return self.activations(hidden) @ self.up.T


class Head:
    def __init__(self, model: PreTrainedModel) -> None:
        self.unembedding: nn.Linear = model.get_output_embeddings()
        self.vocabulary, self.hidden_size = self.unembedding.weight.shape
        self.value: ValueHead | None = None
        self.scale, self.cap = _measure_transform(model)
        on_cpu = model.device.type == "cpu"
        self.chunk_logits = min(2**25, max(2**21, self.unembedding.weight.numel() // 4)) if on_cpu else 2**27
        """The most logits that one tensor may hold: enough rows to repay reading the unembedding."""
        self.slice_logits = 2**19 if on_cpu else 2**26
        """The most that elementwise work takes at once: on a CPU, what its cache holds."""

    def prior(self, hidden: Tensor) -> Tensor:
        """z_p; on the reference's hidden states, the reference's logits."""
        return self.transform(precise(self.unembedding(hidden)))

    def posterior(self, hidden: Tensor) -> Tensor:
        """z_c = z_p + z_v. z_v joins before any scale or cap, as it does once merged."""
        raw = precise(self.unembedding(hidden))
        return self.transform(raw if self.value is None else raw.add_(self.value(hidden)))

    def chunks(self, tokens: int, variants: int = 1) -> list[slice]:
        return _runs(tokens, self.chunk_logits // (variants * self.vocabulary))

    def slices(self, tokens: int, variants: int) -> list[slice]:
        return _runs(tokens, self.slice_logits // (variants * self.vocabulary))

    @torch.no_grad()
    def log_probs(
        self, states: Tensor, rows: Tensor, tokens: Tensor, temperatures: Tensor | None = None
    ) -> Tensor:
        """The posterior's log-prob of each token after its row of `states`. A row is unembedded once.

        [R, H], [T], [T], [R] -> [T].
        """
        needed, place = rows.unique(return_inverse=True)
        result = precise(states.new_empty(len(rows)))
        for chunk in _runs(len(needed), math.isqrt(self._tile_logits)):
            inside = (place >= chunk.start) & (place < chunk.stop)
            own = None if temperatures is None else temperatures[needed[chunk], None]
            result[inside] = self._tiled_log_probs(
                states[needed[chunk]], place[inside] - chunk.start, tokens[inside], own
            )
        return result

    @property
    def _tile_logits(self) -> int:
        return min(self.slice_logits, self.chunk_logits)

    def _tiled_log_probs(
        self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperatures: Tensor | None
    ) -> Tensor:
        """A tile of the vocabulary at a time, so that logits are made and used up inside the cache."""
        weight, bias, value = self.unembedding.weight, self.unembedding.bias, self.value
        activations = hidden if value is None else value.activations(hidden)
        chosen, tops, sums = precise(hidden.new_zeros(len(rows))), [], []
        for tile in _runs(self.vocabulary, self._tile_logits // len(hidden)):
            raw = precise(frozen_linear(weight[tile], None if bias is None else bias[tile], hidden))
            logits = self.transform(raw if value is None else raw.add_(activations @ value.up[tile].T))
            if temperatures is not None:
                logits /= temperatures
            # A token's own tile is the last that starts at or before it.
            columns = (tokens - tile.start).clamp(0, logits.shape[1] - 1)
            chosen = torch.where(tokens >= tile.start, logits[rows, columns], chosen)
            tops.append(logits.amax(-1))
            sums.append(logits.sub_(tops[-1][:, None]).exp_().sum(-1))
        top = torch.stack(tops).amax(0)
        total = (torch.stack(sums) * (torch.stack(tops) - top).exp()).sum(0)
        return chosen - top[rows] - total.log()[rows]

    def transform(self, logits: Tensor) -> Tensor:
        """The model's own scale and cap."""
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()


def _runs(count: int, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(start, start + size) for start in range(0, count, size)]


@torch.no_grad()
def _measure_transform(model: PreTrainedModel) -> tuple[float, float | None]:
    """The scale and cap that the model puts on its logits. Each family names them differently, so ask it."""
    small, huge = 2.0**-20, 2.0**40

    def inject(_: nn.Module, __: object, logits: Tensor) -> Tensor:
        known = torch.full_like(where_float64_works(logits), small, dtype=torch.float64)
        known[..., 1] = huge
        return known

    with model.get_output_embeddings().register_forward_hook(inject):
        logits = model(input_ids=torch.tensor([[5, 6]], device=model.device), use_cache=False).logits[0, -1]
    scale, top = float(f"{logits[0].item() / small:.9g}"), logits[1].item()
    return scale, top if top < scale * huge / 2 else None
