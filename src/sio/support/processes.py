"""This module shares work among the processes that `torchrun` or `accelerate launch` start.

Every function also works in a single process, so callers need no special case for one.
"""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from sio.support.errors import UserError

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

# One process may sample for far longer than another, well past torch's default of minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


_while_waiting: list[Callable[[], None]] = []


def launched_count() -> int:
    """Returns how many processes the launcher started, whether or not this one has joined them."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def count_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def join(device: "torch.device") -> "torch.device":
    """Joins the launcher's process group, if there is one, and returns this process's device."""
    import torch
    import torch.distributed as dist

    if launched_count() == 1:
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        if device.type != "cuda":  # leaving NCCL may wait for the others, and so hide this process's failure
            atexit.register(_leave)
    return device


def _leave() -> None:
    """Gloo's threads may abort the process if they are still there when the interpreter shuts down.

    They end only when nothing refers to their group any more.
    """
    dist = _distributed()
    if dist:
        dist.destroy_process_group()
        gc.collect()


def _distributed() -> Any:
    """Returns `torch.distributed` once a group is joined, and else None. It never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_initialized() else None


def count() -> int:
    """Returns the number of processes, which torch calls the world size."""
    dist = _distributed()
    return dist.get_world_size() if dist else 1


def _rank() -> int:
    dist = _distributed()
    return dist.get_rank() if dist else 0


def is_main() -> bool:
    return _rank() == 0


def cpu_group() -> Any:
    """Returns a new group of all the processes, for tensors on the CPU."""
    return _distributed().new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)


def device_mesh(device: "torch.device") -> "DeviceMesh":
    """Returns all the processes' devices, in the form that FSDP takes."""
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device.type, (count(),))
    # torch's caches never let go of a mesh, so the mesh must let go of its group for `_leave` to end it.
    atexit.register(mesh._pg_registry.clear)
    return mesh


@contextmanager
def while_waiting(serve_others: Callable[[], None]) -> Iterator[None]:
    """Inside the block, a process calls this before it waits for the others, who may need it to go on."""
    _while_waiting.append(serve_others)
    try:
        yield
    finally:
        _while_waiting.remove(serve_others)


def _serve_others() -> None:
    for serve_others in _while_waiting:
        serve_others()


def shard(items: Sequence[T]) -> Sequence[T]:
    """Returns this process's contiguous slice of the items. `gather` puts the slices back in order."""
    if count() == 1:
        return items
    start = len(items) * _rank() // count()
    stop = len(items) * (_rank() + 1) // count()
    return items[start:stop]


def gather(items: Iterable[T]) -> list[T]:
    """Returns the items of all processes, in the order of their ranks, to every process."""
    if count() == 1:
        return list(items)
    _serve_others()
    items_by_rank: list[list[T]] = [[] for _ in range(count())]
    _distributed().all_gather_object(items_by_rank, list(items))
    return list(chain.from_iterable(items_by_rank))


def on_main(action: Callable[[], object]) -> None:
    """Runs `action` on the main process while the others wait.

    A `UserError` is raised on all of them, so that none hangs.
    """
    errors = []
    if is_main():
        try:
            action()
        except UserError as error:
            errors.append(error)
    errors = gather(errors)
    if errors:
        raise errors[0]


def sum_gradients(parameters: Sequence["torch.Tensor"]) -> None:
    """Sums each gradient over the processes, in one all-reduce.

    A missing gradient counts as zero, so a process that had nothing to train on still takes part.
    """
    import torch

    grads = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
    ]
    if count() > 1:
        _serve_others()
        flat = torch.cat([grad.flatten() for grad in grads])
        _distributed().all_reduce(flat)
        grads = list(flat.split([parameter.numel() for parameter in parameters]))
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad.view_as(parameter)
