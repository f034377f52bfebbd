"""The groups of one optimiser step. They stay together in every epoch of a rollout."""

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
        self.policy, self.groups, self.objective, self.memory = policy, groups, objective, memory
        self.keep_reference = False
        """Whether the reference's hidden states are kept for later epochs."""
        self._reference: list[Tensor] | None = None
        self.has_old = False
        """Whether the groups hold the old policy's log-probs."""

    def reference_bytes(self) -> int:
        tokens = sum(len(group.prompts) * int(group.lengths.sum()) for group in self.groups)
        return tokens * self.policy.head.hidden_size * self.policy.model.dtype.itemsize

    def compute_old_log_probs(self) -> None:
        """Scores the responses in the very shapes of the update, so that an unchanged policy has ratio 1.

        The batch that steps first can skip this: its own first pass is the old policy's.
        """
        with torch.no_grad(), reduced_precision_matmul(self.policy.model):
            for micro_batch in self._micro_batches():
                MicroBatchObjective(
                    self.policy.head, self.groups, micro_batch, self.objective
                ).compute_old_log_probs()
        self.has_old = True

    def backward(self, scale: float) -> Counter[str]:
        """Adds `scale` times the gradient of the sum of the groups' losses. Returns each term, as scaled."""
        totals: Counter[str] = Counter()
        references = self._references()
        with reduced_precision_matmul(self.policy.model):
            reference = next(references, None)
            for micro_batch in self._micro_batches():
                objective = MicroBatchObjective(self.policy.head, self.groups, micro_batch, self.objective)
                if not self.has_old:
                    objective.compute_old_log_probs()
                totals.update(objective.backward(reference, scale))
                reference = next(references, None)
        self.has_old = True
        return totals

    def _micro_batches(self) -> Iterator[MicroBatch]:
        return (
            teacher_force(self.policy.backbone, self.groups, self.memory.batch_tokens)
            if self.groups
            else iter(())
        )

    def _references(self) -> Iterator[Tensor]:
        """The reference's hidden states for each micro-batch; none if no term reads them."""
        if not self.objective.needs("reference"):
            return
        if self._reference is not None:
            yield from (hidden.to(self.policy.device) for hidden in self._reference)
            return
        kept = []
        micro_batches = self._micro_batches()
        while True:
            with self.policy.reference():  # left before each yield, since the policy runs in between
                micro_batch = next(micro_batches, None)
            if micro_batch is None:
                break
            if self.keep_reference:
                kept.append(micro_batch.hidden.cpu())
            yield micro_batch.hidden
        self._reference = kept or None
