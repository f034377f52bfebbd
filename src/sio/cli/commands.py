"""Each command hands its flags, by name, to the Python function that does the work."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option, Typer

import sio
from sio.cli import options as o
from sio.cli.output import show
from sio.support.errors import UserError

app = Typer(
    help="Measure how much a model's answers depend on the order of its examples, and train that away.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(out: Annotated[Path, Option(help="The folder to write.", metavar="DIR")] = Path("demo")) -> None:
    """Measure, train and compare on a built-in task, in a few minutes on a CPU."""
    show(sio.demo(out), out / "comparison")


@app.command("eval")
def evaluate(
    context: Context,
    model: Annotated[str, Option(help=o.MODEL_HELP, metavar="NAME")],
    out: o.Out = None,
    samples: Annotated[int | None, Option(help="Responses for each variant (default 8).")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy (default 0.5).")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest response (default 512).")] = None,
    responses_from: Annotated[
        Path | None, Option(help="Take Self-Inconsistency on this evaluation's responses.", metavar="DIR")
    ] = None,
    controls: Annotated[
        bool, Option(help="Also measure sampling noise, rounding noise and reliance on the demonstrations.")
    ] = True,
    base_url: Annotated[
        str | None, Option(help="Audit --model on this OpenAI-compatible server.", metavar="URL")
    ] = None,
    concurrency: Annotated[int, Option(help="Requests to the server at once.")] = 8,
    require: o.Require = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another evaluation in --out.")] = False,
    dry_run: o.DryRun = False,
    task: o.Task = None,
    data: o.Data = None,
    test_data: o.TestData = None,
    demos: o.Demos = None,
    input: o.Input = None,
    target: o.Target = None,
    labels: o.Labels = None,
    choices: o.Choices = None,
    kind: o.Kind = None,
    answer: o.Answer = None,
    shots: o.Shots = None,
    variants: o.Variants = None,
    noise: o.Noise = None,
    limit: o.Limit = None,
    seed: o.Seed = None,
    raw: o.Raw = False,
    batch_tokens: Annotated[int | None, Option(help="Tokens in one pass.", rich_help_panel="Machine")] = None,
    sampler: o.Sampler = None,
    vllm: o.Vllm = None,
    dtype: o.Dtype = None,
    device: o.Device = "auto",
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Measure how often the answer changes between variants of a prompt."""
    if out is None and not dry_run:
        raise UserError("Say where the evaluation goes: --out DIR.")
    show(sio.evaluate(**_arguments(context)), out)


@app.command()
def train(
    context: Context,
    recipe: Annotated[
        str | None, Argument(help="A TOML file, or a shipped recipe's name. Left out, it suits the task.")
    ] = None,
    model: Annotated[str | None, Option(help="A hub id or a model folder.", metavar="NAME")] = None,
    out: o.Out = None,
    no_labels: Annotated[
        bool, Option("--no-labels", help="Read no targets but the demonstrations'.")
    ] = False,
    settings: o.Settings = None,
    log_with: Annotated[
        str | None, Option(help="Also log to these trackers.", metavar="tensorboard,wandb")
    ] = None,
    dry_run: o.DryRun = False,
    task: o.Task = None,
    data: o.Data = None,
    test_data: o.TestData = None,
    demos: o.Demos = None,
    input: o.Input = None,
    target: o.Target = None,
    labels: o.Labels = None,
    choices: o.Choices = None,
    kind: o.Kind = None,
    answer: o.Answer = None,
    shots: o.Shots = None,
    variants: o.Variants = None,
    noise: o.Noise = None,
    limit: o.Limit = None,
    seed: o.Seed = None,
    raw: o.Raw = False,
    sampler: o.Sampler = None,
    vllm: o.Vllm = None,
    dtype: o.Dtype = None,
    device: o.Device = "auto",
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Train the sensitivity away. The same command again resumes."""
    show(sio.train(**_arguments(context)), out)


@app.command()
def compare(
    before: Annotated[Path, Argument(help="An evaluation's folder.")],
    after: Annotated[Path, Argument(help="Another, of the same questions.")],
    require: o.Require = None,
    out: o.Out = None,
) -> None:
    """Show each metric's change, with a paired interval and a verdict."""
    show(sio.compare(before, after, require=require or (), out=out), out)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="The folder to write.", metavar="DIR")],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], Option(help="Of the merged weights.")
    ] = "float32",
    adapter: Annotated[bool, Option("--adapter", help="Write a PEFT adapter, not merged weights.")] = False,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Write a run as an ordinary Hugging Face model, and check it against the trained policy."""
    show(sio.export(run, out=out, dtype=dtype, adapter=adapter, trust_remote_code=trust_remote_code), out)


@app.command()
def grade(
    file: Annotated[Path, Argument(help="A table of responses and targets.")],
    response: Annotated[str, Option(help="The responses' column.", metavar="COLUMN")],
    target: Annotated[str, Option(help="The targets' column.", metavar="COLUMN")],
    answer: Annotated[str, Option(help="math, text, json or file.py:function.", metavar="RULE")] = "math",
    out: Annotated[Path | None, Option(help="Write each row here, graded.", metavar="FILE")] = None,
) -> None:
    """Grade responses from anywhere with the rule that rewards and evaluations use."""
    show(sio.grade(file, response=response, target=target, answer=answer, out=out), out)


@app.command()
def reproduce(
    context: Context,
    recipe: Annotated[str, Argument(help="paper-qwen3-4b, paper-gemma-3-4b, or a TOML file.")],
    out: o.Out = None,
    model: Annotated[str | None, Option(help="In place of the recipe's.", metavar="NAME")] = None,
    data_dir: Annotated[Path | None, Option(help="Holds a folder for each task.", metavar="DIR")] = None,
    settings: o.Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, its size and its memory.")] = False,
    device: o.Device = "auto",
) -> None:
    """Run the paper's experiments, and print its tables with intervals."""
    show(sio.reproduce(**_arguments(context)), out)


def _arguments(context: Context) -> dict[str, Any]:
    from sio.support.settings import read_assignments

    arguments = {name: value for name, value in context.params.items() if value is not None}
    if arguments.pop("raw", False):
        arguments["chat"] = False
    for name in arguments.keys() & {"settings", "vllm"}:
        arguments[name] = read_assignments(arguments[name])
    return arguments
