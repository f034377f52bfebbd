"""This module estimates a run's memory before any weights load, and says which flag would make it fit."""

import torch

from sio.backends.local import LocalModel
from sio.model import hardware
from sio.model.footprint import shard_count, training_gigabytes
from sio.support import processes
from sio.support.errors import UserError
from sio.support.progress import log
from sio.training.recipe import Recipe

_GIB = 2**30
_ALWAYS_HELD = ("weights", "adapters and optimiser")
"""These parts are counted exactly, and only they can have a run refused. The others are rough."""
_SAMPLING = "sampling (between updates)"
_LOGITS = "logit chunks"


class MemoryEstimate:
    """What one process needs on its device, and what it has there, in GiB."""

    def __init__(self, recipe: Recipe, model: LocalModel, longest_prompt: int, longest_response: int) -> None:
        self.model = model
        self.available = hardware.memory_per_process(model.device) / _GIB
        self.parts = training_gigabytes(
            model.source.config,
            recipe.adapter,
            model.memory,
            longest_prompt,
            longest_response,
            recipe.rollout.variants,
            model.dtype,
            model.source.trust_remote_code,
        )
        if model.device.type == "cpu":  # its chunks are too small to count
            del self.parts[_LOGITS]
        if not recipe.has_task("generation"):
            del self.parts[_SAMPLING]

    @property
    def always_held(self) -> float:
        return sum(self.parts[name] for name in _ALWAYS_HELD)

    @property
    def peak(self) -> float:
        """Sampling takes turns with the updates, and takes fewer responses at once where room is short."""
        return sum(size for name, size in self.parts.items() if name != _SAMPLING)

    def announce(self) -> None:
        """Logs each part, and what a run on this device would be told."""
        dtype = str(self.model.dtype).removeprefix("torch.")
        shards = shard_count(self.model.memory)
        sharded = f", sharded over {shards} processes" if shards > 1 else ""
        lines = [f"Memory for each process, estimated in {dtype}{sharded}:"]
        lines += [f"  {name}: {size:.1f} GiB" for name, size in self.parts.items()]
        lines.append(f"  peak: {self.peak:.1f} GiB, of {self.available:.1f} GiB on {self.model.device}")
        log.info("\n".join(lines))
        if problem := self._refusal() or self._warning():
            log.warning(problem)

    def check(self) -> None:
        """Refuses, on every process, a model that one of them cannot hold."""
        for refusal in processes.gather([self._refusal()]):
            if refusal:
                raise UserError(refusal)
        if warning := self._warning():
            log.warning(warning)

    def _refusal(self) -> str | None:
        # A quantised model may stay packed, and then be much smaller than its config says.
        if self.always_held <= self.available or self.model.source.quantised:
            return None
        return (
            f"The model cannot fit: its weights and adapters take {self.always_held:.1f} GiB in each "
            f"process, which has {self.available:.1f} GiB on {self.model.device}. {self._smaller_weights()}"
        )

    def _warning(self) -> str | None:
        if self.peak <= self.available or self.model.source.quantised:
            return None
        memory = self.model.memory
        advice = "Try --set memory.checkpointing=true."
        if memory.checkpointing or memory.shard:
            advice = f"Try --set memory.batch_tokens={memory.batch_tokens // 2}. {self._smaller_weights()}"
        return (
            f"An update may take {self.peak:.1f} GiB in each process, which has {self.available:.1f} GiB on "
            f"{self.model.device}. {advice}"
        )

    def _smaller_weights(self) -> str:
        remedies = []
        if self.model.dtype == torch.float32:
            remedies.append("--dtype bfloat16 halves the weights.")
        if self.model.memory.shard:
            remedies.append("With more GPUs, --shard leaves less on each.")
        else:
            remedies.append(
                "--shard splits the weights over GPUs: torchrun --nproc-per-node N -m sio train --shard."
            )
        return " ".join(remedies)
