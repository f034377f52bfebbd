"""Writing a run folder, and picking a run up from one."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sio.folders.evaluation import REPORT
from sio.folders.run import MANIFEST, SUMMARY, Run, checkpoint_path, read_tensors, write_tensors
from sio.model.policy import Policy
from sio.support.errors import UserError
from sio.support.files import append_jsonl, claim_folder, write_jsonl, write_stored
from sio.support.settings import differences
from sio.training.recipe import Recipe
from sio.training.state import State
from sio.training.validation import Result, best, regressions

STATE = "state.safetensors"
METRICS = "metrics.jsonl"
DEFAULTS = 2
"""The edition of the default recipes. A run resumes under the one that it began with."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def predates_default_recipes(self) -> bool:
        return Run.exists(self.path) and "defaults" not in Run(self.path).manifest

    def check(self, manifest: Mapping[str, Any]) -> None:
        """Refuses a folder that holds anything but this very run."""
        if not Run.exists(self.path):
            claim_folder(self.path)
            return
        if changed := differences(_identity(Run(self.path).manifest), _identity(manifest)):
            raise UserError(f"{self.path} holds another run: {changed}. Choose another --out.")

    def begin(self, manifest: Mapping[str, Any]) -> None:
        if not Run.exists(self.path):
            write_stored(self.path / MANIFEST, manifest)

    def finished(self) -> bool:
        """The report is written last."""
        return (self.path / REPORT).exists()

    def log(self, line: Mapping[str, Any]) -> None:
        append_jsonl(self.path / METRICS, [line])

    def rewind_log(self, state: State) -> None:
        """Drops the lines written since the last save, as their steps will run again."""
        write_jsonl(self.path / METRICS, state.log)

    def save_checkpoint(self, policy: Policy, validations: Sequence[Result], iterations: int) -> None:
        base, chosen, completed = validations[0], best(validations), validations[-1]["iteration"]
        write_tensors(checkpoint_path(self.path, completed), _weights(policy))
        summary = {"iterations": iterations, "completed": completed, "best": chosen["iteration"]}
        write_stored(
            self.path / SUMMARY,
            summary | {"before": base, "after": chosen, "warnings": regressions(base, chosen)},
        )

    def save_state(self, policy: Policy, optimizer: torch.optim.Optimizer, state: State) -> None:
        """One file, replaced atomically, so its parts always belong together."""
        tensors = {f"weights/{name}": tensor for name, tensor in _weights(policy).items()}
        for name, parameter in policy.trainable().items():
            tensors |= {
                f"{moment}/{name}": value for moment, value in optimizer.state.get(parameter, {}).items()
            }
        tensors["state"] = torch.frombuffer(
            bytearray(json.dumps(state.model_dump()).encode()), dtype=torch.uint8
        )
        write_tensors(self.path / STATE, tensors)

    def load_state(self, policy: Policy, optimizer: torch.optim.Optimizer) -> State:
        if not (self.path / STATE).exists():
            return State()
        advice = (
            " The files in checkpoints/ still evaluate and export. Restore it, or train into another --out."
        )
        tensors = read_tensors(self.path / STATE, advice)
        state = State(**json.loads(tensors.pop("state").numpy().tobytes()))
        by_name: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            by_name.setdefault(name, {})[kind] = tensor
        policy.load({name: kinds.pop("weights") for name, kinds in by_name.items()})
        moments = {index: by_name[name] for index, name in enumerate(policy.trainable()) if by_name[name]}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return state


def _weights(policy: Policy) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in policy.trainable().items()}


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    # Parsed, so that settings added since the run began take their defaults.
    recipe = Recipe.parse(manifest["recipe"]).model_dump(
        mode="json", exclude={"memory", "sampler", "log_with"}
    )
    return recipe | {key: manifest.get(key) for key in ("data_fingerprints", "model_revision", "functions")}
