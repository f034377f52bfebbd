"""Splits a frozen model's layers over the processes with PyTorch's FSDP2, and gathers one at a time.

Gathering a layer takes every process. But they do unequal work: one samples for longer, has more
micro-batches, or has nothing to train on. So FSDP's own hooks, which would then hang, are not used. Before
each gather the processes agree on the layer, and one that needs no layer takes part until none does.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.module_tracker import ModuleTracker
from transformers import PreTrainedModel

from sio.model.packed.backbone import CheckpointedForward, decoder_of, layers_of
from sio.support import processes
from sio.support.errors import UserError


def shardable_weights(model: PreTrainedModel) -> list[list[nn.Parameter]]:
    """Returns each layer's matrices. Norms, the embeddings, the head and any tied weight stay whole."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    by_layer = []
    for layer in layers_of(decoder_of(model)):
        by_layer.append([weight for weight in layer.parameters() if weight.ndim > 1 and uses[weight] == 1])
    return by_layer


class ShardedLayers:
    """Moves a model from the CPU to `device`, where each process keeps its share of every layer's matrices.

    The model's modules keep plain tensors of the full shape, which have storage only while their layer is
    gathered. So nothing but the layer's forward may read them. Each layer is recomputed in the backward
    pass, and that is what gathers it again.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        model.requires_grad_(False)
        mesh = processes.device_mesh(device)
        self._agreeing = processes.cpu_group()  # so that agreeing never waits for a GPU
        self._gathered: int | None = None
        self._shards: list[Any] = []
        layers = layers_of(decoder_of(model))
        if not layers:
            raise UserError(f"--shard cannot find the layers of {type(model).__name__}.")
        by_layer = shardable_weights(model)
        for index, layer in enumerate(layers):
            # Popping frees each layer's whole weights as soon as it is sharded.
            self._shards.append(_shard(layer, by_layer.pop(0), mesh))
            layer.forward = CheckpointedForward(partial(self._forward, index, layer.forward))
        model.to(device)

    def serve_others(self) -> None:
        """Takes part in the other processes' gathers, and returns once all of them have called this too."""
        self._gather_until(turn=2 * len(self._shards))

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._gathered != index:
            is_backward = ModuleTracker().is_bw
            self._gather_until(turn=2 * len(self._shards) - 1 - index if is_backward else index)
        return forward(*args, **kwargs)

    def _gather_until(self, turn: int) -> None:
        """Gathers the layer of the earliest turn that any process waits for, until this one's has come.

        The turns count up through the layers, back down through them, and end with one that needs no layer.
        Processes that have drifted apart thus fall into step again, and share each gather.
        """
        layer_by_turn = [*range(len(self._shards)), *reversed(range(len(self._shards))), None]
        while True:
            if self._gathered is not None:
                self._shards[self._gathered].reshard()
            earliest = torch.tensor(turn)
            dist.all_reduce(earliest, dist.ReduceOp.MIN, group=self._agreeing)
            self._gathered = layer_by_turn[int(earliest)]
            if self._gathered is not None:
                self._shards[self._gathered].unshard()
            if earliest == turn:
                return


class _LayerWeights(nn.Module):
    """Holds one layer's matrices for FSDP. It is never called, so FSDP's hooks never run."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        for number, weight in enumerate(weights):
            self.register_parameter(str(number), weight)


def _shard(layer: nn.Module, weights: Sequence[nn.Parameter], mesh: DeviceMesh) -> Any:
    """Gives the layer the tensors that FSDP gathers into, and returns the module that holds the shards."""
    shards: Any = fully_shard(_LayerWeights(weights), mesh=mesh)
    shards.unshard()
    gathered = dict(zip(weights, shards.parameters(), strict=True))
    for module in layer.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in gathered:
                module.register_parameter(name, gathered[weight])
    shards.reshard()
    return shards
