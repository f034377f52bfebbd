"""Measure how much a language model's answers depend on the order of its examples, and train that away."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sio.errors import UserError

if TYPE_CHECKING:
    from sio import losses
    from sio.evaluation.compare import compare
    from sio.evaluation.evaluate import evaluate
    from sio.model.export import export
    from sio.reproduction import reproduce
    from sio.tasks.grade import grade
    from sio.tasks.spec import Task
    from sio.tour import demo
    from sio.training.train import train

__all__ = [
    "Task",
    "UserError",
    "compare",
    "demo",
    "evaluate",
    "export",
    "grade",
    "losses",
    "reproduce",
    "train",
]

# Imported on first use: torch takes seconds, and `sio --help` needs none of it.
_HOMES = {
    "Task": "sio.tasks.spec",
    "compare": "sio.evaluation.compare",
    "demo": "sio.tour",
    "evaluate": "sio.evaluation.evaluate",
    "export": "sio.model.export",
    "grade": "sio.tasks.grade",
    "reproduce": "sio.reproduction",
    "train": "sio.training.train",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("sio.losses")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'sio' has no attribute {name!r}")
