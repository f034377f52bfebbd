"""Several processes, as `torchrun` or `accelerate launch` start them. Alone, each function is trivial."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from sio.support.errors import UserError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def join(device: "torch.device") -> "torch.device":
    """Joins the launcher's group, if there is one, and returns this process's device."""
    import torch
    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return device
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        # One process may sample for far longer than another, well past the default of minutes.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
        if device.type != "cuda":  # leaving NCCL may wait for the others, and so hide this process's failure
            atexit.register(_leave)
    return device


def _leave() -> None:
    """Gloo's threads may abort the process if they are still there when the interpreter shuts down."""
    if dist := _joined():
        dist.destroy_process_group()


def _joined() -> Any:
    """`torch.distributed`, once a group is joined. A command that needs no model never imports it."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_initialized() else None


def count() -> int:
    return _joined().get_world_size() if _joined() else 1


def is_main() -> bool:
    return not _joined() or _joined().get_rank() == 0


def shard(items: Sequence[T]) -> Sequence[T]:
    """This process's run of the items. `gather` puts the runs back in order."""
    if count() == 1:
        return items
    rank, size = _joined().get_rank(), count()
    return items[len(items) * rank // size : len(items) * (rank + 1) // size]


def gather(items: Iterable[T]) -> list[T]:
    if count() == 1:
        return list(items)
    gathered: list[list[T]] = [[] for _ in range(count())]
    _joined().all_gather_object(gathered, list(items))
    return list(chain.from_iterable(gathered))


def on_main(action: Callable[[], object]) -> None:
    """Runs on one process while the others wait. A user's error is raised on all, so none hangs."""
    errors = []
    if is_main():
        try:
            action()
        except UserError as error:
            errors.append(error)
    for failure in gather(errors):
        raise failure


def sum_gradients(parameters: Sequence["torch.Tensor"]) -> None:
    """One collective, whether or not this process had any group."""
    import torch

    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    if count() > 1:
        flat = torch.cat([grad.flatten() for grad in grads])
        _joined().all_reduce(flat)
        grads = list(flat.split([p.numel() for p in parameters]))
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad.view_as(parameter)
