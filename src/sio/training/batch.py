"""A batch holds the groups of one optimiser step. They stay together in every epoch over a rollout."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sio.model.hardware import reduced_precision_matmul
from sio.model.packed.scoring import MicroBatch, teacher_force
from sio.model.policy import Policy
from sio.model.settings import MemoryConfig
from sio.training.backward import MicroBatchObjective
from sio.training.groups import TrainingGroup
from sio.training.terms import Objective


class Batch:
    def __init__(
        self, policy: Policy, groups: Sequence[TrainingGroup], objective: Objective, memory: MemoryConfig
    ) -> None:
        self.policy = policy
        self.groups = groups
        self.objective = objective
        self.memory = memory
        self.keep_reference = False
        """Whether the reference's hidden states are kept for later epochs."""
        self.has_old_log_probs = False
        self._kept_reference: list[Tensor] | None = None

    def reference_bytes(self) -> int:
        """The memory that keeping the reference's hidden states would take."""
        tokens = sum(len(group.prompts) * int(group.lengths.sum()) for group in self.groups)
        return tokens * self.policy.head.hidden_size * self.policy.model.dtype.itemsize

    def compute_old_log_probs(self) -> None:
        """Scores the responses in the same shapes as the update, so that an unchanged policy has ratio 1.

        The batch that steps first can skip this, since its first backward pass still sees the old policy.
        """
        with torch.no_grad(), reduced_precision_matmul(self.policy.model):
            for micro_batch in self._micro_batches():
                objective = MicroBatchObjective(self.policy.head, self.groups, micro_batch, self.objective)
                objective.compute_old_log_probs()
        self.has_old_log_probs = True

    def backward(self, scale: float) -> Counter[str]:
        """Accumulates `scale` times the gradient of the groups' summed loss. Returns each term, scaled."""
        totals: Counter[str] = Counter()
        references = self._reference_states()
        with reduced_precision_matmul(self.policy.model):
            # The reference runs ahead, while no activations of the policy are in memory.
            reference = next(references, None)
            for micro_batch in self._micro_batches():
                objective = MicroBatchObjective(self.policy.head, self.groups, micro_batch, self.objective)
                if not self.has_old_log_probs:
                    objective.compute_old_log_probs()
                totals.update(objective.backward(reference, scale))
                reference = next(references, None)
        self.has_old_log_probs = True
        return totals

    def _micro_batches(self) -> Iterator[MicroBatch]:
        if not self.groups:
            return iter(())
        return teacher_force(self.policy.backbone, self.groups, self.memory.batch_tokens)

    def _reference_states(self) -> Iterator[Tensor]:
        """Yields the reference's hidden states for each micro-batch, or nothing if no term reads them."""
        if not self.objective.needs("reference"):
            return
        if self._kept_reference is not None:
            yield from (hidden.to(self.policy.device) for hidden in self._kept_reference)
            return
        kept = []
        micro_batches = self._micro_batches()
        while True:
            with self.policy.reference():  # exited before each yield, since the policy runs in between
                micro_batch = next(micro_batches, None)
            if micro_batch is None:
                break
            if self.keep_reference:
                kept.append(micro_batch.hidden.cpu())
            yield micro_batch.hidden
        self._kept_reference = kept or None
