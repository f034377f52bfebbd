"""Measure how much a language model's answers depend on the order of its prompt, and train that away."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sio.support.errors import UserError

if TYPE_CHECKING:
    from sio import losses
    from sio.commands.compare import compare
    from sio.commands.demo import demo
    from sio.commands.evaluate import evaluate
    from sio.commands.export import export
    from sio.commands.grade import grade
    from sio.commands.predict import predict
    from sio.commands.predictor import Predictor
    from sio.commands.reproduce import reproduce
    from sio.commands.serve import serve
    from sio.commands.train import train
    from sio.data.task import Task
    from sio.live.client import wrap

__all__ = [
    "Predictor",
    "Task",
    "UserError",
    "compare",
    "demo",
    "evaluate",
    "export",
    "grade",
    "losses",
    "predict",
    "reproduce",
    "serve",
    "train",
    "wrap",
]

# Imported on first use: torch takes seconds, and `sio --help` needs none of it.
_MODULES = {
    "Predictor": "sio.commands.predictor",
    "Task": "sio.data.task",
    "compare": "sio.commands.compare",
    "demo": "sio.commands.demo",
    "evaluate": "sio.commands.evaluate",
    "export": "sio.commands.export",
    "grade": "sio.commands.grade",
    "predict": "sio.commands.predict",
    "reproduce": "sio.commands.reproduce",
    "serve": "sio.commands.serve",
    "train": "sio.commands.train",
    "wrap": "sio.live.client",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module("sio.losses")
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'sio' has no attribute {name!r}")
