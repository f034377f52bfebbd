"""Turns hidden states into logits, with the frozen unembedding and the trained value head (Section 3.4).

The *prior* logits, z_p, come from the unembedding alone. The *posterior* logits, z_c = z_p + z_v, add the
value head's. Logits for many tokens would fill memory, so callers work through them in chunks.
"""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sio.losses.precision import upcast
from sio.model.hardware import where_float64_works
from sio.model.packed.onednn import frozen_linear

GPU_CHUNK_LOGITS = 2**27
_GPU_SLICE_LOGITS = 2**26
_MIN_CPU_CHUNK_LOGITS = 2**21
_MAX_CPU_CHUNK_LOGITS = 2**25
_CPU_SLICE_LOGITS = 2**19


class ValueHead(nn.Module):
    """A rank-stabilised LoRA on the unembedding, which shares no tensor with it.

    It computes z_v = B a, where a = scale * A h. A is `down`, [rank, H], and B is `up`, [V, rank].
    """

    def __init__(self, hidden_size: int, vocabulary: int, rank: int, alpha: float) -> None:
        super().__init__()
        self.scale = alpha / math.sqrt(rank)
        self.down = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, hidden_size), a=math.sqrt(5)))
        self.up = nn.Parameter(torch.zeros(vocabulary, rank))

    def activations(self, hidden: Tensor) -> Tensor:
        """Maps [..., H] to a, [..., rank]."""
        return self.scale * hidden.to(self.down.dtype) @ self.down.T

    def forward(self, hidden: Tensor) -> Tensor:
        return self.activations(hidden) @ self.up.T


class Head:
    """A model's output layer.

    Attributes:
        value: The value head, once `Policy` has added one.
        scale: What the architecture multiplies its logits by, as Granite and Cohere do.
        cap: The bound that it squeezes them under with tanh, as Gemma 2 does.
        chunk_logits: The most logits in one tensor. It is enough to repay reading the unembedding.
        slice_logits: The most logits in one elementwise operation. On a CPU, they fit in its cache.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.unembedding: nn.Linear = model.get_output_embeddings()
        self.vocabulary, self.hidden_size = self.unembedding.weight.shape
        self.value: ValueHead | None = None
        self.scale, self.cap = _measure_scale_and_cap(model)
        if model.device.type == "cpu":
            quarter_of_weight = self.unembedding.weight.numel() // 4
            self.chunk_logits = min(_MAX_CPU_CHUNK_LOGITS, max(_MIN_CPU_CHUNK_LOGITS, quarter_of_weight))
            self.slice_logits = _CPU_SLICE_LOGITS
        else:
            self.chunk_logits = GPU_CHUNK_LOGITS
            self.slice_logits = _GPU_SLICE_LOGITS

    def prior(self, hidden: Tensor) -> Tensor:
        """Maps [..., H] to z_p, [..., V]. The reference's hidden states give the reference's logits."""
        return self.transform(upcast(self.unembedding(hidden)))

    def posterior(self, hidden: Tensor) -> Tensor:
        """Maps [..., H] to z_c, [..., V]. z_v is added before any scale or cap, as it is once merged."""
        logits = upcast(self.unembedding(hidden))
        if self.value is not None:
            logits.add_(self.value(hidden))
        return self.transform(logits)

    def transform(self, logits: Tensor) -> Tensor:
        """Applies the architecture's scale and cap."""
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    def chunks(self, tokens: int, variants: int = 1) -> list[slice]:
        """Splits the tokens into runs whose logits, under all variants, number at most `chunk_logits`."""
        return _split_range(tokens, self.chunk_logits // (variants * self.vocabulary))

    def slices(self, tokens: int, variants: int) -> list[slice]:
        """Splits the tokens into runs whose logits, under all variants, number at most `slice_logits`."""
        return _split_range(tokens, self.slice_logits // (variants * self.vocabulary))

    @torch.no_grad()
    def log_probs(
        self, states: Tensor, rows: Tensor, tokens: Tensor, temperatures: Tensor | None = None
    ) -> Tensor:
        """Returns the posterior's log-prob of each of the `tokens` after its row of `states`, [T].

        `states` is [R, H], `rows` and `tokens` are [T], and `temperatures` is [R]. A row that several tokens
        follow is unembedded only once.
        """
        distinct_rows, row_numbers = rows.unique(return_inverse=True)
        log_probs = upcast(states.new_empty(len(rows)))
        # A square tile of rows by vocabulary reads the least memory for its size.
        for chunk in _split_range(len(distinct_rows), math.isqrt(self._tile_logits)):
            chunk_rows = distinct_rows[chunk]
            in_chunk = (row_numbers >= chunk.start) & (row_numbers < chunk.stop)
            log_probs[in_chunk] = self._tiled_log_probs(
                states[chunk_rows],
                row_numbers[in_chunk] - chunk.start,
                tokens[in_chunk],
                None if temperatures is None else temperatures[chunk_rows, None],
            )
        return log_probs

    @property
    def _tile_logits(self) -> int:
        return min(self.slice_logits, self.chunk_logits)

    def _tiled_log_probs(
        self, hidden: Tensor, rows: Tensor, tokens: Tensor, temperatures: Tensor | None
    ) -> Tensor:
        """Works through the vocabulary a tile at a time, so that logits never leave the processor's cache.

        Each tile leaves only its maximum and its sum of exponentials, which combine into the normaliser.
        """
        weight, bias = self.unembedding.weight, self.unembedding.bias
        value_activations = None if self.value is None else self.value.activations(hidden)
        token_logits = upcast(hidden.new_zeros(len(rows)))
        tile_maxima = []
        tile_sums = []
        for tile in _split_range(self.vocabulary, self._tile_logits // len(hidden)):
            logits = upcast(frozen_linear(weight[tile], None if bias is None else bias[tile], hidden))
            if self.value is not None and value_activations is not None:
                logits.add_(value_activations @ self.value.up[tile].T)
            logits = self.transform(logits)
            if temperatures is not None:
                logits /= temperatures
            # A token's logit is overwritten until the last tile that starts at or before it, which holds it.
            columns = (tokens - tile.start).clamp(0, logits.shape[1] - 1)
            token_logits = torch.where(tokens >= tile.start, logits[rows, columns], token_logits)
            tile_maxima.append(logits.amax(-1))
            tile_sums.append(logits.sub_(tile_maxima[-1][:, None]).exp_().sum(-1))
        maxima = torch.stack(tile_maxima)
        maximum = maxima.amax(0)
        sum_of_exponentials = (torch.stack(tile_sums) * (maxima - maximum).exp()).sum(0)
        return token_logits - maximum[rows] - sum_of_exponentials.log()[rows]


def _split_range(count: int, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(start, start + size) for start in range(0, count, size)]


@torch.no_grad()
def _measure_scale_and_cap(model: PreTrainedModel) -> tuple[float, float | None]:
    """Finds what the model does to its logits by feeding it known ones, since each family names it anew.

    A tiny logit is unaffected by a cap, and shows the scale. A huge one comes out as the cap.
    """
    tiny = 2.0**-20
    huge = 2.0**40

    def replace_logits(module: nn.Module, inputs: object, logits: Tensor) -> Tensor:
        known = torch.full_like(where_float64_works(logits), tiny, dtype=torch.float64)
        known[..., 1] = huge
        return known

    with model.get_output_embeddings().register_forward_hook(replace_logits):
        logits = model(input_ids=torch.tensor([[5, 6]], device=model.device), use_cache=False).logits[0, -1]
    scale = float(f"{logits[0].item() / tiny:.9g}")
    largest = logits[1].item()
    is_capped = largest < scale * huge / 2
    return scale, largest if is_capped else None
