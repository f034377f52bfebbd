"""The training loop: roll out, take a few epochs of steps, validate, save.

Every random choice is seeded by where it falls in the run, so an iteration that is cut short runs again
to the same weights.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from sio import distributed
from sio.errors import UserError
from sio.model.policy import Policy
from sio.progress import bar, log
from sio.sampling import Sampler
from sio.seeds import rng_of
from sio.training.batch import Batch
from sio.training.folder import RunFolder
from sio.training.groups import TrainingGroup
from sio.training.replay import Replay
from sio.training.rollout import Roller
from sio.training.schedule import Schedule, learning_rate
from sio.training.validation import Validator, describe


class Trainer:
    def __init__(
        self, policy: Policy, sampler: Sampler, schedule: Schedule, validator: Validator, folder: RunFolder
    ) -> None:
        self.policy, self.sampler, self.folder = policy, sampler, folder
        self.recipe, self.schedule, self.validator = schedule.recipe, schedule, validator
        self.parameters = list(policy.trainable().values())
        self.optimizer = torch.optim.AdamW(self.parameters, weight_decay=self.recipe.optimizer.weight_decay)
        self.state = folder.load_state(policy, self.optimizer)
        self.replay = Replay(self.recipe.rollout.replay, self.state.replay)

    def run(self) -> None:
        state, iterations = self.state, self.recipe.rollout.iterations
        distributed.on_main(lambda: self.folder.rewind_log(state))
        if state.validations:
            log.info("Resuming after iteration %d of %d.", state.iteration, iterations)
        else:
            self._validate()
            self._save()
        steps = len(self.schedule.batches(0)) * self.recipe.optimizer.epochs
        with bar("Training", iterations * steps, state.iteration * steps) as advance:
            while state.iteration < iterations:
                started = time.monotonic()
                roller = Roller(self.recipe, self.policy, self.sampler, self.replay, state.iteration)
                groups = roller.roll_out(self.schedule.batches(state.iteration))
                for step, batch in enumerate(self._epochs(groups)):
                    self._step(batch, step, steps)
                    advance(1)
                self._log("iteration", **roller.statistics(), seconds=time.monotonic() - started)
                state.iteration += 1
                if state.iteration % self.recipe.validation.every == 0 or state.iteration == iterations:
                    self._validate()
                    distributed.on_main(lambda: self.folder.save_checkpoint(self.policy, state, iterations))
                self._save()

    def _epochs(self, groups: Sequence[Sequence[TrainingGroup]]) -> list[Batch]:
        """The rollout's batches in the order they step, each knowing the old policy."""
        batches = [Batch(self.policy, own, self.recipe.objective, self.recipe.memory) for own in groups]
        room = self.recipe.memory.reference_gb * 2**30
        for batch in batches:
            room -= batch.reference_bytes()
            batch.keep_reference = room >= 0 and self.recipe.optimizer.epochs > 1
        rng = rng_of("epochs", self.recipe.seed, self.state.iteration)
        order = [
            batch for _ in range(self.recipe.optimizer.epochs) for batch in rng.sample(batches, len(batches))
        ]
        for batch in order[1 : len(batches)]:
            batch.record_old()
        return order

    def _step(self, batch: Batch, step: int, steps: int) -> None:
        settings = self.recipe.optimizer
        if settings.schedule == "run":
            step, steps = self.state.iteration * steps + step, self.recipe.rollout.iterations * steps
        groups = sum(distributed.gather([len(batch.groups)]))
        if not groups:
            log.warning("Skipped a step: all its responses were cut off. Raise rollout.max_new_tokens.")
            return
        own = batch.backward(scale=1 / groups)
        own.update({"reward": sum((g.shares() @ g.rewards).item() for g in batch.groups) / groups})
        terms: Counter[str] = Counter()
        for part in distributed.gather([own]):
            terms.update(part)
        distributed.sum_gradients(self.parameters)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, settings.max_grad_norm).item()
        loss = self.recipe.objective.total(terms)
        if not math.isfinite(loss + norm):
            raise UserError(
                f"The loss or its gradient is not finite in iteration {self.state.iteration}. "
                "The weights were not touched. Lower optimizer.learning_rate, or use --dtype float32."
            )
        rate = self.optimizer.param_groups[0]["lr"] = learning_rate(settings, step, steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._log("step", loss=loss, **terms, grad_norm=norm, learning_rate=rate, groups=groups)

    def _validate(self) -> None:
        result = self.validator(self.policy, self.sampler, self.state.iteration, self.state.validation_texts)
        self._log("validation", **result)
        log.info("Validation after %d iterations: %s", self.state.iteration, describe(result))

    def _save(self) -> None:
        distributed.on_main(lambda: self.folder.save_state(self.policy, self.optimizer, self.state))

    def _log(self, event: str, **values: Any) -> None:
        line = {"event": event, "iteration": self.state.iteration, **values}
        self.state.log.append(line)
        distributed.on_main(lambda: self.folder.log(line))
