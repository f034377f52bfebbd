"""The commands. Each hands its flags, by name, to the Python function that does the work."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from typer import Typer

import sio
from sio.cli.flags import Flag, field_flags, function_flags, given_values
from sio.cli.output import show
from sio.support.errors import UserError


class Command(NamedTuple):
    function: str
    """Its name in the package `sio`."""
    summary: str
    positional: tuple[str, ...] = ()
    needs_out: bool = False
    """Whether --out is required, as a result that is not written would be lost."""


COMMANDS = {
    "demo": Command("demo", "Measure, train and compare on a built-in task, in a few minutes on a CPU."),
    "eval": Command(
        "evaluate", "Measure how often the answer changes when a list is reordered.", needs_out=True
    ),
    "predict": Command("predict", "Answer every row of a file, and mark the doubtful ones.", needs_out=True),
    "serve": Command("serve", "Apply a remedy to live requests, as an OpenAI-compatible proxy."),
    "train": Command("train", "Train the order sensitivity away. The same command resumes.", ("recipe",)),
    "compare": Command(
        "compare", "Show how each metric changed between evaluations.", ("before", "after", "others")
    ),
    "export": Command("export", "Write a run as an ordinary Hugging Face model.", ("run",)),
    "grade": Command("grade", "Grade responses from anywhere, as evaluations and rewards do.", ("file",)),
    "reproduce": Command("reproduce", "Run a recipe's experiments, and print their tables.", ("recipe",)),
}


def app(arguments: Sequence[str] | None = None, **typer_options: Any) -> Any:
    """Runs the command line. Only the command that is asked for is imported, since some need torch."""
    arguments = sys.argv[1:] if arguments is None else arguments
    typer = Typer(
        help="Measure how much a model's answers depend on the order of a list, and train that away.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )
    for name, command in COMMANDS.items():
        callback = _callback(command) if name in arguments[:1] else lambda: None
        typer.command(name, help=command.summary)(callback)
    return typer(list(arguments), **typer_options)


def flags_of(command: Command) -> list[Flag]:
    """Returns the function's own flags, and those that it takes through its `**options`."""
    function = getattr(sio, command.function)
    flags = list(function_flags(function))
    if inspect.getfullargspec(function).varkw:
        names = {flag.name for flag in flags}
        flags += [
            flag for flag in _shared_flags(serves=command.function != "train") if flag.name not in names
        ]
    return flags


def _shared_flags(serves: bool) -> list[Flag]:
    from sio.commands.options import TASK_FLAGS
    from sio.data.task import Task
    from sio.inference.models import MachineConfig, ModelConfig

    model_settings = ModelConfig if serves else MachineConfig
    return [
        *field_flags(Task, TASK_FLAGS, "Data"),
        Flag("raw", bool, False, "Send plain-text prompts, with no chat template.", "Data"),
        *field_flags(
            model_settings, [name for name in model_settings.model_fields if name != "tokenizer"], "Model"
        ),
    ]


def _callback(command: Command) -> Callable[..., None]:
    """Returns the function that Typer calls, with a parameter for each flag."""
    flags = flags_of(command)

    def callback(**values: Any) -> None:
        keywords = given_values(flags, values)
        if command.needs_out and not (keywords.get("out") or keywords.get("dry_run")):
            raise UserError("Say where the result goes, with --out.")
        positional = []
        if "others" in command.positional:
            positional = [keywords.pop("before"), keywords.pop("after"), *keywords.pop("others", ())]
        result = getattr(sio, command.function)(*positional, **keywords)
        if result is not None:
            show(result, Path(keywords["out"]) if "out" in keywords else None)

    parameters = [flag.as_parameter(flag.name in command.positional) for flag in flags]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return callback
