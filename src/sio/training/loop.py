"""The training loop rolls out, takes a few epochs of steps, validates and saves.

Every random choice is seeded by where it falls in the run, and the weights and the state change together or
not at all. So a run that is stopped anywhere resumes to the weights of an unbroken one.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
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
from sio.training.checkpoints import RunWriter, gather_groups, scatter_groups
from sio.training.groups import TrainingGroup
from sio.training.rollout import Replay, RolloutCollector
from sio.training.schedule import Schedule, learning_rate
from sio.training.trackers import Track
from sio.training.validation import Validator

SECONDS_BETWEEN_SAVES = 300
"""This applies within an iteration. The end of one is always saved."""

_MAX_EMPTY_ITERATIONS = 3
"""A run stops if this many iterations from its start have no response to train on."""
_BYTES_PER_GB = 2**30


class Trainer:
    def __init__(
        self, model: LocalModel, schedule: Schedule, validator: Validator, writer: RunWriter, track: Track
    ) -> None:
        self.policy = model.policy
        self.sampler = model.sampler
        self.recipe = schedule.recipe
        self.schedule = schedule
        self.validator = validator
        self.writer = writer
        self.track = track
        self.parameters = list(self.policy.trainable().values())
        self.optimizer = torch.optim.AdamW(self.parameters, weight_decay=self.recipe.optimizer.weight_decay)
        self.state = writer.load_state(self.policy, self.optimizer)
        self.steps_per_iteration = len(schedule.batches(0)) * self.recipe.optimizer.epochs
        self.total_steps = self.steps_per_iteration * self.recipe.rollout.iterations
        self.interrupts = Interrupts()
        self.saved_at = time.monotonic()

    def run(self) -> None:
        """Trains to the end of the run. Ctrl-C or SIGTERM saves every step taken, and then stops."""
        processes.on_main(lambda: self.writer.rewind_log(self.state))
        if self.state.validations:
            log.info("Resuming after step %d.", self.state.steps)
        with self.interrupts.caught():
            try:
                self._validate_base_again_if_needed()
                self._validate_if_due()
                with bar("Training", self.total_steps, self.state.steps) as advance:
                    while self.state.iteration < self.recipe.rollout.iterations:
                        self._iterate(advance)
                        self._save()
                        self._validate_if_due()
            except KeyboardInterrupt:
                if processes.is_main():
                    self.writer.save_state(self.policy, self.optimizer, self.state)
                    log.info("Stopped, and saved after step %d. The same command resumes.", self.state.steps)
                raise

    def _iterate(self, advance: Callable[[int], object]) -> None:
        started = time.monotonic()
        rollout = self.state.underway or self._roll_out()
        groups = scatter_groups(rollout.groups)
        for batch in self._remaining_batches(groups, rollout.steps_taken):
            self._save(only_if_due=True)
            line = self._backward(batch)
            # The first step settles the old log-probs, which could not be worked out again after it.
            stored_groups = gather_groups(groups) if rollout.steps_taken == 0 else rollout.groups
            with self.interrupts.held():
                self.optimizer.step()
                self.optimizer.zero_grad()
                rollout.groups = stored_groups
                rollout.steps_taken += 1
                self.state.steps += 1
                if line is not None:
                    self._log("step", **line)
            advance(1)
        self._stop_if_nothing_trains()
        with self.interrupts.held():
            self._log("iteration", **rollout.statistics, seconds=time.monotonic() - started)
            self.state.iteration += 1
            self.state.underway = None

    def _roll_out(self) -> RolloutState:
        replay = Replay(self.recipe.rollout.replay, dict(self.state.replay))
        collector = RolloutCollector(self.recipe, self.policy, self.sampler, replay, self.state.iteration)
        groups = collector.roll_out(self.schedule.batches(self.state.iteration))
        rollout = RolloutState(groups=gather_groups(groups), statistics=collector.statistics())
        with self.interrupts.held():
            self.state.replay = replay.correct
            self.state.underway = rollout
        return rollout

    def _remaining_batches(self, groups: Sequence[Sequence[TrainingGroup]], steps_taken: int) -> list[Batch]:
        """The batches of every epoch that have yet to step, in order."""
        recipe = self.recipe
        batches = [Batch(self.policy, members, recipe.objective, recipe.memory) for members in groups]
        free_bytes = recipe.memory.reference_gb * _BYTES_PER_GB
        for batch in batches:
            free_bytes -= batch.reference_bytes()
            batch.keep_reference = free_bytes >= 0 and recipe.optimizer.epochs > 1
            batch.has_old_log_probs = steps_taken > 0
        rng = rng_of("epochs", recipe.seed, self.state.iteration)
        order: list[Batch] = []
        for _ in range(recipe.optimizer.epochs):
            order += rng.sample(batches, len(batches))
        if steps_taken == 0:  # the first batch records its old log-probs as it steps
            for batch in order[1 : len(batches)]:
                batch.compute_old_log_probs()
        return order[steps_taken:]

    def _backward(self, batch: Batch) -> dict[str, Any] | None:
        """Leaves the optimiser ready to step, and returns the step's line of the log. None if it is empty."""
        group_count = sum(processes.gather([len(batch.groups)]))
        if group_count == 0:
            log.warning("Skipped a step, as all its responses are longer than rollout.max_new_tokens.")
            return None
        local_terms = batch.backward(scale=1 / group_count)
        if not self.recipe.objective.needs("gold"):
            local_terms.update({"reward": sum(group.mean_reward() for group in batch.groups) / group_count})
        terms: Counter[str] = Counter()
        for process_terms in processes.gather([local_terms]):
            terms.update(process_terms)
        processes.sum_gradients(self.parameters)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.recipe.optimizer.max_grad_norm).item()
        loss = self.recipe.objective.total(terms)
        if not math.isfinite(loss + norm):
            raise UserError(
                f"The loss or its gradient is not finite in iteration {self.state.iteration}. "
                "The weights were not touched. Lower optimizer.learning_rate, or use --dtype float32."
            )
        period = self.total_steps if self.recipe.optimizer.schedule == "run" else self.steps_per_iteration
        rate = learning_rate(self.recipe.optimizer, self.state.steps % period, period)
        self.optimizer.param_groups[0]["lr"] = rate
        return {"loss": loss, **terms, "grad_norm": norm, "learning_rate": rate, "groups": group_count}

    def _stop_if_nothing_trains(self) -> None:
        """Such a run would end by handing back the base model as if it had been trained."""
        rollout = self.recipe.rollout
        is_last_chance = self.state.iteration + 1 == min(_MAX_EMPTY_ITERATIONS, rollout.iterations)
        if is_last_chance and not any(line["event"] == "step" for line in self.state.log):
            raise UserError(
                f"No response has ended within {rollout.max_new_tokens} tokens, so there is nothing to train "
                "on. Raise rollout.max_new_tokens, and choose another --out."
            )

    def _validate_if_due(self) -> None:
        state = self.state
        iterations = self.recipe.rollout.iterations
        is_due = state.iteration % self.recipe.validation.every == 0 or state.iteration == iterations
        if not is_due or any(result["iteration"] == state.iteration for result in state.validations):
            return
        result = self.validator.validate(state.iteration, state.validation_texts)
        log.info("Validation after %d iterations: %s", state.iteration, describe(result))
        validations = [*state.validations, result]
        processes.on_main(lambda: self.writer.save_checkpoint(self.policy, validations, iterations))
        with self.interrupts.held():
            self._log(**result)
        self._save()

    def _validate_base_again_if_needed(self) -> None:
        """Checkpoints are compared with the base model on the same questions, even if these are read anew."""
        state = self.state
        if not state.validations or state.validation_texts.keys() == self.validator.keys:
            return
        base_responses: dict[str, list[tuple[int, ...]]] = {}
        trained = {name: tensor.detach().clone() for name, tensor in self.policy.trainable().items()}
        try:
            self.policy.load({name: torch.zeros_like(tensor) for name, tensor in trained.items()})
            result = self.validator.validate(0, base_responses)
        finally:
            with self.interrupts.held():
                self.policy.load(trained)
        with self.interrupts.held():
            state.validations[0].update(result)
            state.validation_texts = base_responses
        processes.on_main(lambda: self.writer.rewind_log(state))

    def _save(self, only_if_due: bool = False) -> None:
        def save() -> None:
            if not only_if_due or time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES:
                self.writer.save_state(self.policy, self.optimizer, self.state)
                self.saved_at = time.monotonic()

        processes.on_main(save)

    def _log(self, event: str, **values: Any) -> None:
        line = {"event": event, "iteration": self.state.iteration, **values}
        self.state.log.append(line)
        if processes.is_main():
            self.writer.log(line)
            self.track(line, self.state.steps)
