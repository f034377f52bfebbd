"""The training loop: roll out, take a few epochs of steps, validate, save.

Every random choice is seeded by where it falls in the run, and the weights and the state change together or
not at all. So a run that stops anywhere goes on to the weights of an unbroken one.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from sio.backends.local import LocalModel
from sio.storage.run import RolloutState, describe
from sio.support import processes
from sio.support.errors import UserError
from sio.support.interrupts import Interrupts
from sio.support.progress import bar, log
from sio.support.seeds import rng_of
from sio.training.batch import Batch
from sio.training.checkpoints import RunWriter, gather_groups, own_groups
from sio.training.groups import TrainingGroup
from sio.training.rollout import Replay, RolloutCollector
from sio.training.schedule import Schedule, learning_rate
from sio.training.trackers import Track
from sio.training.validation import Validator

SECONDS_BETWEEN_SAVES = 300
"""Within an iteration. The end of one is always saved."""


class Trainer:
    def __init__(
        self,
        model: LocalModel,
        schedule: Schedule,
        validator: Validator,
        folder: RunWriter,
        track: Track,
    ) -> None:
        self.policy, self.sampler, self.folder, self.track = model.policy, model.sampler, folder, track
        self.recipe, self.schedule, self.validator = schedule.recipe, schedule, validator
        self.parameters = list(self.policy.trainable().values())
        self.optimizer = torch.optim.AdamW(self.parameters, weight_decay=self.recipe.optimizer.weight_decay)
        self.state = folder.load_state(self.policy, self.optimizer)
        self.steps = len(schedule.batches(0)) * self.recipe.optimizer.epochs
        """In each iteration."""
        self.state.steps = max(self.state.steps, self.state.iteration * self.steps)  # not always stored
        self.interrupts, self.saved_at = Interrupts(), time.monotonic()

    def run(self) -> None:
        processes.on_main(lambda: self.folder.rewind_log(self.state))
        if self.state.validations:
            log.info("Resuming after step %d.", self.state.steps)
        with self.interrupts.caught():
            try:
                self._train()
            except KeyboardInterrupt:
                if processes.is_main():
                    self.folder.save_state(self.policy, self.optimizer, self.state)
                    log.info("Stopped, and saved after step %d. The same command goes on.", self.state.steps)
                raise

    def _train(self) -> None:
        state, iterations = self.state, self.recipe.rollout.iterations
        self._validate_if_due()
        with bar("Training", iterations * self.steps, state.steps) as advance:
            while state.iteration < iterations:
                started = time.monotonic()
                underway = state.underway or self._roll_out()
                groups = own_groups(underway.groups)
                for batch in self._epochs(groups, underway.steps_taken):
                    self._save(if_due=True)
                    line = self._backward(batch)
                    # The first step settles the old log-probs, which later steps could not work out again.
                    stored = underway.groups if underway.steps_taken else gather_groups(groups)
                    with self.interrupts.held():
                        self.optimizer.step()
                        self.optimizer.zero_grad()
                        underway.groups, underway.steps_taken = stored, underway.steps_taken + 1
                        state.steps += 1
                        if line:
                            self._log("step", **line)
                    advance(1)
                with self.interrupts.held():
                    self._log("iteration", **underway.statistics, seconds=time.monotonic() - started)
                    state.iteration, state.underway = state.iteration + 1, None
                self._save()
                self._validate_if_due()

    def _roll_out(self) -> RolloutState:
        replay = Replay(self.recipe.rollout.replay, dict(self.state.replay))
        roller = RolloutCollector(self.recipe, self.policy, self.sampler, replay, self.state.iteration)
        groups = roller.roll_out(self.schedule.batches(self.state.iteration))
        underway = RolloutState(groups=gather_groups(groups), statistics=roller.statistics())
        with self.interrupts.held():
            self.state.replay, self.state.underway = replay.correct, underway
        return underway

    def _epochs(self, groups: Sequence[Sequence[TrainingGroup]], taken: int) -> list[Batch]:
        """The batches that have yet to step, in order, each knowing the old policy."""
        batches = [Batch(self.policy, own, self.recipe.objective, self.recipe.memory) for own in groups]
        room = self.recipe.memory.reference_gb * 2**30
        for batch in batches:
            room -= batch.reference_bytes()
            batch.keep_reference = room >= 0 and self.recipe.optimizer.epochs > 1
            batch.has_old = taken > 0
        rng = rng_of("epochs", self.recipe.seed, self.state.iteration)
        order = [
            batch for _ in range(self.recipe.optimizer.epochs) for batch in rng.sample(batches, len(batches))
        ]
        for batch in () if taken else order[1 : len(batches)]:
            batch.compute_old_log_probs()
        return order[taken:]

    def _backward(self, batch: Batch) -> dict[str, Any] | None:
        """Leaves the optimiser ready to step, and returns the step's line of the log."""
        groups = sum(processes.gather([len(batch.groups)]))
        if not groups:
            log.warning("Skipped a step: it has no response that fits. Raise rollout.max_new_tokens.")
            return None
        own = batch.backward(scale=1 / groups)
        if not self.recipe.objective.needs("gold"):
            own.update(off_label=0, calibrated_di=0)  # in the log of every such run
            own.update({"reward": sum((g.shares() @ g.rewards).item() for g in batch.groups) / groups})
        if self.schedule.variants(self.state.iteration) == 1:
            own.pop("si", None)  # zero by definition, which would read as perfect consistency
        terms: Counter[str] = Counter()
        for part in processes.gather([own]):
            terms.update(part)
        processes.sum_gradients(self.parameters)
        settings = self.recipe.optimizer
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, settings.max_grad_norm).item()
        loss = self.recipe.objective.total(terms)
        if not math.isfinite(loss + norm):
            raise UserError(
                f"The loss or its gradient is not finite in iteration {self.state.iteration}. "
                "The weights were not touched. Lower optimizer.learning_rate, or use --dtype float32."
            )
        span = self.steps * (self.recipe.rollout.iterations if settings.schedule == "run" else 1)
        rate = self.optimizer.param_groups[0]["lr"] = learning_rate(settings, self.state.steps % span, span)
        return {"loss": loss, **terms, "grad_norm": norm, "learning_rate": rate, "groups": groups}

    def _validate_if_due(self) -> None:
        state, iterations = self.state, self.recipe.rollout.iterations
        due = state.iteration % self.recipe.validation.every == 0 or state.iteration == iterations
        if not due or any(result["iteration"] == state.iteration for result in state.validations):
            return
        result = self.validator(state.iteration, state.validation_texts)
        log.info("Validation after %d iterations: %s", state.iteration, describe(result))
        results = [*state.validations, result]
        processes.on_main(lambda: self.folder.save_checkpoint(self.policy, results, iterations))
        with self.interrupts.held():
            self._log(**result)
        self._save()

    def _save(self, if_due: bool = False) -> None:
        def save() -> None:
            if not if_due or time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES:
                self.folder.save_state(self.policy, self.optimizer, self.state)
                self.saved_at = time.monotonic()

        processes.on_main(save)

    def _log(self, event: str, **values: Any) -> None:
        line = {"event": event, "iteration": self.state.iteration, **values}
        self.state.log.append(line)
        if processes.is_main():
            self.folder.log(line)
            self.track(line, self.state.steps)
