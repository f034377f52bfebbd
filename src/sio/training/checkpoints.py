"""This module saves a run as it goes, and loads it again to resume."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from sio.data.in_memory import is_in_memory
from sio.data.task import IN_PROMPT
from sio.model.policy import Policy
from sio.model.source import ModelSource
from sio.storage import REPORT, claim_folder
from sio.storage.run import (
    LOG,
    MANIFEST,
    STATE,
    SUMMARY,
    TEACHER_OUTPUTS,
    Manifest,
    Run,
    StoredGroup,
    TrainerState,
    read_state,
    write_state,
    write_tensors,
)
from sio.storage.validations import ValidationResult
from sio.support import processes
from sio.support.files import append_jsonl, write_jsonl
from sio.training.groups import TrainingGroup, restore_group
from sio.training.recipe import RecipeFields
from sio.training.resume import MACHINE_SETTINGS, refuse_differences
from sio.training.selection import summarise_run


class RunWriter(Run):
    """A run's folder, opened for training."""

    def check(self, manifest: Manifest, source: ModelSource) -> None:
        """Refuses a folder that holds anything but this run. Its base model may have moved."""
        if not self.exists():
            claim_folder(self.folder)
            return
        stored = _identity(self.manifest)
        requested = _identity(manifest)
        if self.manifest.weights and not source.revision:  # a local model is known by its weights
            stored |= {key: requested[key] for key in ("model", "model_revision")}
        if self._has_same_sources(manifest):  # whatever differs in the questions is how they are read
            stored["data_fingerprints"] = requested["data_fingerprints"]
            for stored_task, task in zip(stored["tasks"], requested["tasks"], strict=True):
                stored_task["target"] = stored_task["target"] or task["target"]
        refuse_differences(self, stored, requested)
        self.check_base(source)
        if self.manifest.data_fingerprints != manifest.data_fingerprints and not self.finished():
            self._add_reading(manifest)
        if self.recipe.model != source.base:
            self.recipe.model = source.base
            self.manifest.model_revision = None
            self.manifest.write(self.folder / MANIFEST)

    def rows_no_longer_in(self, manifest: Manifest) -> set[str]:
        """The rows that the run has trained on, and that its data now puts in another split."""
        if not self.exists():
            return set()
        return set(chain(*self.manifest.rows or ())) - set(chain(*manifest.rows or ()))

    def _has_same_sources(self, manifest: Manifest) -> bool:
        """Whether all that the questions are made from is known to be unchanged.

        Where the run recorded no digest, a file must be older than the run.
        """
        stored = self.manifest
        files = manifest.files or {}
        tasks = manifest.recipe.tasks
        # Rows from Python are named by their digest. Nothing vouches for a download.
        sources = {name for task in tasks for name in task.sources} - {IN_PROMPT}
        if not all(name in files or is_in_memory(name) for name in sources):
            return False
        if stored.files not in (None, files) or stored.task_functions not in (None, manifest.task_functions):
            return False
        undigested = [file for name in files for file in Path(name).glob("*/**/*")]
        if stored.files is None:
            undigested += [file for name in files for file in (Path(name), *Path(name).glob("*"))]
        if stored.task_functions is None:
            undigested += [Path(name.rpartition(":")[0]) for task in tasks for name in task.functions]
        return all(file.exists() for file in undigested) and not self.modified_since_start(undigested)

    def _add_reading(self, manifest: Manifest) -> None:
        """Records the questions as they are read now. What was trained on before stays out of every test."""
        stored = self.manifest
        stored.data_fingerprints = manifest.data_fingerprints
        stored.files = manifest.files
        stored.task_functions = manifest.task_functions
        stored.trained_on = sorted({*stored.trained_on, *manifest.trained_on})
        stored.labelled = tuple(sorted({*stored.labelled, *manifest.labelled}))
        if stored.rows is not None and manifest.rows is not None:
            stored.rows = [sorted({*old, *new}) for old, new in zip(stored.rows, manifest.rows, strict=True)]
        stored.write(self.folder / MANIFEST)

    def begin(self, manifest: Manifest, source: ModelSource) -> None:
        """Ties the folder to this run. The weights must have been loaded, so that their files are at hand."""
        base_model = {"weights": source.weights, "quantised": source.quantised}
        manifest.model_copy(update=base_model).write(self.folder / MANIFEST)

    def release(self) -> None:
        """Undoes `begin` if nothing has been trained, so that another run can have the folder."""
        if not (self.folder / STATE).exists():
            (self.folder / TEACHER_OUTPUTS).unlink(missing_ok=True)
            (self.folder / MANIFEST).unlink()

    def finished(self) -> bool:
        """The report is written last."""
        return (self.folder / REPORT).exists()

    def log(self, line: dict[str, object]) -> None:
        append_jsonl(self.folder / LOG, [line])

    def rewind_log(self, state: TrainerState) -> None:
        """Drops the lines written since the last save, as their steps will run again."""
        write_jsonl(self.folder / LOG, state.log)

    def save_checkpoint(
        self, policy: Policy, validations: Sequence[ValidationResult], iterations: int
    ) -> None:
        """Saves the weights of the latest validation, and records which checkpoint is the best so far."""
        completed = validations[-1]["iteration"]
        if completed > 0:
            write_tensors(self.checkpoint(completed), _weights(policy))
            summarise_run(validations, iterations).write(self.folder / SUMMARY)

    def save_state(self, policy: Policy, optimizer: torch.optim.Optimizer, state: TrainerState) -> None:
        tensors = {f"weights/{name}": tensor for name, tensor in _weights(policy).items()}
        for name, parameter in policy.trainable().items():
            for moment, value in optimizer.state.get(parameter, {}).items():
                tensors[f"{moment}/{name}"] = value
        write_state(self.folder / STATE, state, tensors)

    def load_state(self, policy: Policy, optimizer: torch.optim.Optimizer) -> TrainerState:
        """Restores the policy and the optimiser in place, if the run has been saved before."""
        if not (self.folder / STATE).exists():
            return TrainerState()
        state, tensors = read_state(self.folder / STATE)
        weights: dict[str, torch.Tensor] = {}
        moments: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "weights":
                weights[name] = tensor
            else:
                moments.setdefault(name, {})[kind] = tensor
        policy.load(weights)
        by_index = {index: moments[name] for index, name in enumerate(policy.trainable()) if name in moments}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})
        return state


def gather_groups(batches: Sequence[Sequence[TrainingGroup]]) -> list[list[list[StoredGroup]]]:
    """Every process's batches, in the form that is saved."""
    stored = [[group.stored() for group in batch] for batch in batches]
    return processes.gather([stored])


def scatter_groups(by_process: Sequence[Sequence[Sequence[StoredGroup]]]) -> list[list[TrainingGroup]]:
    """This process's batches. They are shared out again if the number of processes has changed."""
    if len(by_process) == processes.count():
        (batches,) = processes.shard(by_process)
    else:
        batches = [processes.shard(list(chain(*parts))) for parts in zip(*by_process, strict=True)]
    return [list(map(restore_group, batch)) for batch in batches]


def _weights(policy: Policy) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in policy.trainable().items()}


def _identity(manifest: Manifest) -> dict[str, Any]:
    """All that makes two runs the same run. Parsing the recipe fills in any setting that it does not list."""
    recipe = RecipeFields.parse(manifest.recipe.model_dump())
    settings = recipe.model_dump(mode="json", exclude=MACHINE_SETTINGS)
    return settings | manifest.model_dump(include={"data_fingerprints", "model_revision", "functions"})
