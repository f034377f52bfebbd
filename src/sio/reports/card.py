"""An export's model card. It is published with the folder, so it holds no user's text and no local path."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.storage.validations import Metrics, ValidationResult, find_harm
from sio.support.files import write_text

_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "flip_rate": "Flip rate",
    "self_inconsistency": "Self-Inconsistency (nats)",
    "top_answer_share": "Top answer's share",
}
_GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class ModelCard:
    base: str
    """A hub id, or a path, which is not shown."""
    adapter: bool
    dtype: str
    value_head: bool
    served_tied: bool
    """Whether serving engines tie this architecture's head to its embeddings."""
    before: ValidationResult
    after: ValidationResult
    """The validation of the exported checkpoint."""
    gap: float
    prompts: Sequence[dict[str, Any]]
    """Each task's `serving.prompt_format`. Only its shape is shown."""
    include_prompt: bool

    @property
    def is_trained(self) -> bool:
        return self.after["iteration"] > 0

    @property
    def engines_lose_value_head(self) -> bool:
        return self.value_head and self.served_tied

    def write(self, folder: Path) -> None:
        environment = Environment(
            loader=PackageLoader("sio.reports", "."), undefined=StrictUndefined, trim_blocks=True
        )
        text = environment.get_template("card.md.jinja").render(
            card=self,
            hub_id=None if Path(self.base).is_absolute() else self.base,
            prompt=self.prompts[0],
            titles=_METRIC_TITLES,
            harm=find_harm(_with_tasks_numbered(self.before), _with_tasks_numbered(self.after)),
            gguf_type=_GGUF_TYPES[self.dtype],
        )
        write_text(folder / "README.md", text.rstrip() + "\n")


def _with_tasks_numbered(result: Metrics) -> Metrics:
    """A task's name is the user's text."""
    tasks = result.get("tasks", {})
    return {**result, "tasks": {f"task {n}": tasks[name] for n, name in enumerate(sorted(tasks), 1)}}
