"""The flags that several commands share. A command takes a group of them as one typed argument."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Option


def _data(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Data", show_default=False)


def machine(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Machine")


Out = Annotated[Path | None, Option(help="The folder to write.", metavar="DIR")]
DryRun = Annotated[bool, Option("--dry-run", help="Show two variants and the job's size. Loads no weights.")]
Require = Annotated[
    list[str] | None, Option(help="Exit with 1 unless this holds: 'flip_rate.high<=0.05'.", metavar="GATE")
]
Settings = Annotated[list[str] | None, Option("--set", help="Override a setting.", metavar="KEY=VALUE")]
Base = Annotated[str | None, Option(help="Where the run's base model has moved to.", metavar="DIR")]
Encoding = Annotated[str | None, _data("Of text files (default UTF-8).", "NAME")]
Sheet = Annotated[str | None, _data("Of a workbook that has several.", "NAME")]
Device = Annotated[str, machine("cpu, cuda or cuda:N.")]
TrustRemoteCode = Annotated[
    bool, machine("Run code that the model or run folder names.", "--trust-remote-code")
]


class Data(NamedTuple):
    task: Annotated[str | None, _data("A built-in task or a task file.", "NAME|FILE")] = None
    data: Annotated[str | None, _data("A file, a folder or a hub id.", "SOURCE")] = None
    test_data: Annotated[str | None, _data("Test questions. Without it, a fifth of --data.", "FILE")] = None
    demos: Annotated[str | None, _data("Demonstrations to use for every question.", "FILE")] = None
    prompt: Annotated[str | None, _data("Your own prompt: messages or a request body.", "FILE.json")] = None
    input: Annotated[str | None, _data("The question's column, or several with commas.", "COLUMN")] = None
    target: Annotated[str | None, _data("The answer's column.", "COLUMN")] = None
    labels: Annotated[str | None, _data("The labels. They name integer targets, in order.", "A,B,...")] = None
    class_mix: Annotated[
        str | None, _data("How the rows are mixed, if you know: spam=12%,ham=88% or even.", "SHARES")
    ] = None
    choices: Annotated[str | None, _data("The column of each row's own options, or several.", "COLUMN")] = (
        None
    )
    reorder: Annotated[
        str | None, _data("A column that lists items to reorder, or several that trade places.", "COLUMN")
    ] = None
    positions: Annotated[str | None, _data("An answer names a position, by these labels.", "A,B,...")] = None
    right_item: Annotated[
        str | None, _data("The index, from 0, of the item that holds the answer.", "COLUMN")
    ] = None
    cluster: Annotated[str | None, _data("Rows that share its value are not independent.", "COLUMN")] = None
    encoding: Encoding = None
    sheet: Sheet = None
    kind: Annotated[str | None, _data("Score the labels, or sample responses.", "choice|generation")] = None
    answer: Annotated[
        str | None, _data("label, verdict, math, text, span, json, tool or file.py:function.", "RULE")
    ] = None
    shots: Annotated[int | None, _data("Demonstrations in a prompt (8; with --reorder, 0).", "N")] = None
    variants: Annotated[
        int | None, _data("Renderings of each question (4 in eval and predict, 2 in train).", "N")
    ] = None
    noise: Annotated[
        str | None,
        _data("How variants differ: order, items, options, case, space, file.py:function.", "A,B,..."),
    ] = None
    limit: Annotated[int | None, _data("Use a seeded random sample of the questions.", "N")] = None
    seed: Annotated[int | None, _data("Seeds every random choice but the splits (default 0).", "N")] = None
    raw: Annotated[
        bool, Option("--raw", help="Plain-text prompts, with no chat template.", rich_help_panel="Data")
    ] = False


class Machine(NamedTuple):
    revision: Annotated[str | None, Option(help="A commit of the model on the hub.", metavar="COMMIT")] = None
    sampler: Annotated[
        Literal["local", "vllm", "auto"] | None, machine("What draws responses (default local).")
    ] = None
    vllm: Annotated[list[str] | None, machine("An argument for vLLM, as KEY=VALUE.")] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"] | None, machine("By default, what the hardware is fast at.")
    ] = None
    device: Device = "auto"
    trust_remote_code: TrustRemoteCode = False


def keywords(*groups: Data | Machine) -> dict[str, Any]:
    """The flags that were given, as the Python functions take them."""
    from sio.support.settings import given, read_assignments

    flags = given(**{name: value for group in groups for name, value in group._asdict().items()})
    chat = False if flags.pop("raw") else None
    return flags | {"chat": chat, "vllm": read_assignments(flags.get("vllm", ()))}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each group's fields in place of the group, and hands the command the group."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if p.annotation in (Data, Machine)}

    @wraps(command)
    def flat(**flags: Any) -> None:
        built = {name: group(*map(flags.pop, group._fields)) for name, group in groups.items()}
        command(**flags, **built)

    flags = [p for name, p in own.items() if name not in groups]
    flags += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    flat.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flags])  # type: ignore[attr-defined]
    flat.__annotations__ = {p.name: p.annotation for p in flags}
    return flat
