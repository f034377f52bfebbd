"""Timing one contender, with its peak memory."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from benchmarks.sizes import Size
from sio.model.packed.operators import frozen_linear
from sio.support.heap import keep_freed_memory

_ENOUGH_SECONDS, _MOST_RUNS = 30, 3


class Job(NamedTuple):
    """Work that is ready to run. Getting ready is not timed."""

    run: Callable[[], Any]
    """Returns what the contenders must agree on, if anything."""
    flops: float = 0
    """In the products with weights that the work cannot do without. Attention is left out."""
    returned_bytes: int = 0
    once: ExitStack | None = None
    """If given, the job runs a single time, and this is then closed."""


Contenders = dict[str, Callable[[Size], Job]]


class Timing(NamedTuple):
    seconds: float
    peak: int
    working: int
    """Bytes of the peak that are neither what the job starts with nor what it returns."""
    flops: float
    result: Any


def measure(contender: Callable[[Size], Job], size: Size) -> Timing:
    """The best of up to three runs. A long job runs once."""
    disable_progress_bar()
    keep_freed_memory()  # as the command does, and for the peers too
    job = contender(size)
    _reset_peak(size)
    before, times = _peak(size), list[float]()
    with job.once or nullcontext():
        while sum(times) < _ENOUGH_SECONDS and len(times) < (1 if job.once else _MOST_RUNS):
            started = now(size)
            result = job.run()
            times.append(now(size) - started)
    return Timing(min(times), _peak(size), _peak(size) - before - job.returned_bytes, job.flops, result)


def matrix_product(size: Size) -> Job:
    """The machine's own rate, to hold the others against."""
    side = 2048 if size.device == "cpu" else 16_384
    square = torch.randn(side, side, dtype=size.dtype, device=size.device)
    return Job(lambda: sum(len(frozen_linear(square, None, square)) for _ in range(5)), 5 * 2 * side**3)


def flops_a_token(model: PreTrainedModel) -> tuple[int, int]:
    """Of one forward pass: in the layers, and in the head."""
    layers = model.get_decoder().layers.parameters()
    return 2 * sum(w.numel() for w in layers if w.ndim == 2), 2 * model.get_output_embeddings().weight.numel()


def now(size: Size) -> float:
    if size.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _reset_peak(size: Size) -> None:
    if size.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _peak(size: Size) -> int:
    if size.device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
