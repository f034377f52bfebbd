"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option


def _data(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Data", show_default=False)


def _machine(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Machine")


MODEL_HELP = "A hub id, a model folder or a run folder."

Task = Annotated[str | None, _data("A built-in task or a task file.", "NAME|FILE")]
Data = Annotated[str | None, _data("A file, a folder or a hub id.", "SOURCE")]
TestData = Annotated[str | None, _data("Test questions. Without it, a fifth of --data.", "FILE")]
Demos = Annotated[str | None, _data("Demonstrations to use for every question.", "FILE")]
Input = Annotated[str | None, _data("The question's column, or several with commas.", "COLUMN")]
Target = Annotated[str | None, _data("The answer's column.", "COLUMN")]
Labels = Annotated[str | None, _data("The labels. They name integer targets, in order.", "A,B,...")]
Choices = Annotated[str | None, _data("The column of each row's own options, or several.", "COLUMN")]
Answer = Annotated[str | None, _data("label, math, text, json or file.py:function.", "RULE")]
Kind = Annotated[str | None, _data("Score the labels, or sample responses.", "choice|generation")]
Shots = Annotated[int | None, _data("Demonstrations in a prompt (default 8).", "N")]
Variants = Annotated[int | None, _data("Renderings of each question (4 in eval, 2 in train).", "N")]
Noise = Annotated[
    str | None,
    _data("How variants differ: order (the default), options, case, space, file.py:function.", "A,B,..."),
]
Limit = Annotated[int | None, _data("Use a seeded random sample of the questions.", "N")]
Seed = Annotated[int | None, _data("Seeds every random choice but the splits (default 0).", "N")]
Raw = Annotated[bool, _data("Plain-text prompts, with no chat template.", "", "--raw")]

Dtype = Annotated[
    Literal["auto", "float32", "bfloat16"] | None, _machine("By default, what the hardware is fast at.")
]
Sampler = Annotated[
    Literal["local", "vllm", "auto"] | None, _machine("What draws responses (default local).")
]
Vllm = Annotated[list[str] | None, _machine("An argument for vLLM, as KEY=VALUE.")]
Device = Annotated[str, _machine("cpu, cuda or cuda:N.")]
TrustRemoteCode = Annotated[
    bool, _machine("Run code that the model or run folder names.", "--trust-remote-code")
]

Out = Annotated[Path | None, Option(help="The folder to write.", metavar="DIR")]
DryRun = Annotated[bool, Option("--dry-run", help="Show two variants and the job's size. Loads no weights.")]
Require = Annotated[
    list[str] | None, Option(help="Exit with 1 unless this holds: 'flip_rate.high<=0.05'.", metavar="GATE")
]
Settings = Annotated[list[str] | None, Option("--set", help="Override a setting.", metavar="KEY=VALUE")]
