"""Sorts the keywords that several commands share into the model's settings and the task's."""

from collections.abc import Mapping
from typing import Any

from sio.data.task import Task
from sio.inference.models import ModelConfig

TASK_FLAGS = (
    *("data", "test_data", "demos", "prompt", "input", "target", "labels", "class_mix", "choices", "reorder"),
    *("positions", "right_item", "cluster", "encoding", "sheet", "kind", "answer", "shots", "noise"),
)
"""The fields of `Task` that the command line takes. The rest go in a task file."""


def split_options(model: Any, options: Mapping[str, Any]) -> tuple[ModelConfig, Task]:
    """Returns the model's settings and the task's. A keyword that is None keeps its default."""
    model_options = {name: value for name, value in options.items() if name in ModelConfig.model_fields}
    task_options = {name: value for name, value in options.items() if name not in model_options}
    return ModelConfig.of(model=model, **model_options), Task.of(**task_options)
