"""Writing a run folder, and picking a run up from one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from sio.errors import UserError
from sio.model.forest import Ids
from sio.model.policy import Policy
from sio.model.runs import MANIFEST, SUMMARY, Run, checkpoint_path, read_tensors
from sio.settings import differences
from sio.storage import FORMAT, append_jsonl, claim_folder, write_bytes, write_jsonl, write_stored
from sio.training.recipe import Recipe
from sio.training.validation import Result, best, regressions

STATE = "state.safetensors"
METRICS = "metrics.jsonl"


@dataclass
class State:
    """All that a run carries from one iteration to the next, weights and optimiser apart."""

    iteration: int = 0
    log: list[dict[str, Any]] = field(default_factory=list)
    replay: dict[str, list[Ids]] = field(default_factory=dict)
    validation_texts: dict[str, list[Ids]] = field(default_factory=dict)

    @property
    def validations(self) -> list[Result]:
        return [line for line in self.log if line["event"] == "validation"]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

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

    def log(self, line: Mapping[str, Any]) -> None:
        append_jsonl(self.path / METRICS, [line])

    def rewind_log(self, state: State) -> None:
        """Drops the lines of an iteration that was cut short, since it will run again."""
        write_jsonl(self.path / METRICS, state.log)

    def save_checkpoint(self, policy: Policy, state: State, iterations: int) -> None:
        write_bytes(
            checkpoint_path(self.path, state.iteration), save(_weights(policy), {"format": str(FORMAT)})
        )
        base, chosen = state.validations[0], best(state.validations)
        summary = {"iterations": iterations, "completed": state.iteration, "best": chosen["iteration"]}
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
        tensors["state"] = torch.frombuffer(bytearray(json.dumps(vars(state)).encode()), dtype=torch.uint8)
        write_bytes(self.path / STATE, save(tensors, {"format": str(FORMAT)}))

    def load_state(self, policy: Policy, optimizer: torch.optim.Optimizer) -> State:
        if not (self.path / STATE).exists():
            return State()
        tensors = read_tensors(self.path / STATE)
        state = State(**json.loads(tensors.pop("state").numpy().tobytes()))
        for responses in (*state.replay.values(), *state.validation_texts.values()):
            responses[:] = map(tuple, responses)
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
    recipe = Recipe.parse(manifest["recipe"]).model_dump(mode="json", exclude={"memory"})
    return recipe | {key: manifest[key] for key in ("data_fingerprints", "model_revision")}
