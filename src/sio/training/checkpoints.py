"""Saving a run as it goes, and picking it up again."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from sio.model.policy import Policy
from sio.model.source import ModelSource
from sio.storage import REPORT, claim_folder
from sio.storage.run import (
    LOG,
    MANIFEST,
    STATE,
    SUMMARY,
    Manifest,
    Run,
    StoredGroup,
    Summary,
    TrainerState,
    ValidationResult,
    read_tensors,
    write_tensors,
)
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import append_jsonl, write_jsonl
from sio.support.progress import log
from sio.support.settings import differences
from sio.training.groups import TrainingGroup, restore_group
from sio.training.recipe import Recipe
from sio.training.validation import best, regressions


class RunWriter(Run):
    def check(self, manifest: Manifest, source: ModelSource) -> None:
        """Refuses a folder that holds anything but this very run. Its base model may have moved."""
        if not self.exists():
            claim_folder(self.folder)
            return
        stored, asked = _identity(self.manifest), _identity(manifest)
        if self.manifest.weights and not source.revision:
            stored |= {key: asked[key] for key in ("model", "model_revision")}
        reread = self._is_read_anew(manifest)
        if reread:
            stored["data_fingerprints"] = asked["data_fingerprints"]
        if changed := differences(stored, asked):
            raise UserError(f"{self.folder} holds another run: {changed}. Choose another --out.")
        self.check_base(source)
        if reread:
            log.warning("The release that began this run read some rows otherwise. They are now read anew.")
            self.manifest.data_fingerprints, self.manifest.files = manifest.data_fingerprints, manifest.files
            self.manifest.trained_on = sorted({*self.manifest.trained_on, *manifest.trained_on})
        if moved := self.recipe.model != source.base:
            self.recipe.model, self.manifest.model_revision = source.base, None
        if reread or moved:
            self.manifest.write(self.folder / MANIFEST)

    def _is_read_anew(self, manifest: Manifest) -> bool:
        """Whether an earlier release's run has other questions now, from files that have not changed."""
        if self.manifest.files is not None or self.manifest.data_fingerprints == manifest.data_fingerprints:
            return False
        began = (self.folder / MANIFEST).stat().st_mtime
        files = (file for name in manifest.files or () for file in (Path(name), *Path(name).glob("*")))
        own_code = any(task.functions for task in self.recipe.tasks)
        return bool(manifest.files) and not own_code and all(file.stat().st_mtime <= began for file in files)

    def begin(self, manifest: Manifest, source: ModelSource) -> None:
        """Once the weights are loaded, and so at hand."""
        if not self.exists():
            manifest.model_copy(update={"weights": source.weights, "quantised": source.quantised}).write(
                self.folder / MANIFEST
            )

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
        """The base model's is written only where it may be the one to keep."""
        base, completed = validations[0], validations[-1]["iteration"]
        if completed or "teacher_agreement" in base:
            write_tensors(self.checkpoint(completed), _weights(policy))
        if not completed:
            return
        chosen = best(validations)
        Summary(
            iterations=iterations,
            completed=completed,
            best=chosen["iteration"],
            before=base,
            after=chosen,
            warnings=regressions(base, chosen, validations[-1]),
        ).write(self.folder / SUMMARY)

    def save_state(self, policy: Policy, optimizer: torch.optim.Optimizer, state: TrainerState) -> None:
        """One file, replaced atomically, so its parts always belong together."""
        tensors = {f"weights/{name}": tensor for name, tensor in _weights(policy).items()}
        for name, parameter in policy.trainable().items():
            tensors |= {
                f"{moment}/{name}": value for moment, value in optimizer.state.get(parameter, {}).items()
            }
        tensors["state"] = torch.frombuffer(
            bytearray(json.dumps(state.model_dump()).encode()), dtype=torch.uint8
        )
        write_tensors(self.folder / STATE, tensors)

    def load_state(self, policy: Policy, optimizer: torch.optim.Optimizer) -> TrainerState:
        if not (self.folder / STATE).exists():
            return TrainerState()
        advice = (
            " The files in checkpoints/ still evaluate and export. Restore it, or train into another --out."
        )
        tensors = read_tensors(self.folder / STATE, advice)
        state = TrainerState(**json.loads(tensors.pop("state").numpy().tobytes()))
        by_name: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            by_name.setdefault(name, {})[kind] = tensor
        policy.load({name: kinds.pop("weights") for name, kinds in by_name.items()})
        moments = {index: by_name[name] for index, name in enumerate(policy.trainable()) if by_name.get(name)}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return state


def _weights(policy: Policy) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in policy.trainable().items()}


def _identity(manifest: Manifest) -> dict[str, object]:
    # Parsed, so that settings added since the run began take their defaults.
    recipe = Recipe.parse(manifest.recipe.model_dump()).model_dump(
        mode="json", exclude={"memory", "sampler", "log_with"}
    )
    return recipe | manifest.model_dump(include={"data_fingerprints", "model_revision", "functions"})


def gather_groups(batches: Sequence[Sequence[TrainingGroup]]) -> list[list[list[StoredGroup]]]:
    return processes.gather([[[group.stored() for group in batch] for batch in batches]])


def own_groups(stored: Sequence[Sequence[Sequence[StoredGroup]]]) -> list[list[TrainingGroup]]:
    """This process's batches, as they were shared out; or anew, if the number of processes has changed."""
    if len(stored) == processes.count():
        (batches,) = processes.shard(stored)
    else:
        batches = [
            processes.shard([group for own in batch for group in own]) for batch in zip(*stored, strict=True)
        ]
    return [list(map(restore_group, batch)) for batch in batches]
