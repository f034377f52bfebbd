"""Each command hands its flags, by name, to the Python function that does the work."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer, echo

import sio
from sio.cli import options as o
from sio.cli.output import show
from sio.support.errors import UserError
from sio.support.progress import log, printable

app = Typer(
    help="Measure how much a model's answers depend on the order of its prompt's lists, and train that away.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(out: Annotated[Path, Option(help="The folder to write.", metavar="DIR")] = Path("demo")) -> None:
    """Measure, train and compare on a built-in task, in a few minutes on a CPU."""
    show(sio.demo(out), out / "comparison")


@app.command("eval")
@o.with_groups
def evaluate(
    model: Annotated[str, Option(help="A hub id, a model folder or a run folder.", metavar="NAME")],
    out: o.Out = None,
    samples: Annotated[int | None, Option(help="Responses for each variant (8; with --reorder, 1).")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy (0.5; with --reorder, 0).")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest response (default 512).")] = None,
    responses_from: Annotated[
        Path | None, Option(help="Take Self-Inconsistency on this evaluation's responses.", metavar="DIR")
    ] = None,
    controls: Annotated[
        bool, Option(help="Also measure sampling noise, rounding noise and reliance on the demonstrations.")
    ] = True,
    base: o.Base = None,
    base_url: Annotated[
        str | None, Option(help="Audit --model on this OpenAI-compatible server.", metavar="URL")
    ] = None,
    concurrency: Annotated[int, Option(help="Requests to the server at once.")] = 8,
    timeout: Annotated[float, Option(help="Seconds to wait for each of the server's replies.")] = 120,
    require: o.Require = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another evaluation in --out.")] = False,
    dry_run: o.DryRun = False,
    batch_tokens: Annotated[int | None, o.machine("Tokens in one pass.")] = None,
    *,
    data: o.Data,
    machine: o.Machine,
) -> None:
    """Measure how often the answer changes between variants of a prompt."""
    if out is None and not dry_run:
        raise UserError("Say where the evaluation goes: --out DIR.")
    result = sio.evaluate(
        model,
        out=out,
        samples=samples,
        temperature=temperature,
        max_new_tokens=max_new_tokens,
        responses_from=responses_from,
        controls=controls,
        base=base,
        base_url=base_url,
        concurrency=concurrency,
        timeout=timeout,
        require=require or (),
        overwrite=overwrite,
        dry_run=dry_run,
        batch_tokens=batch_tokens,
        **o.keywords(data, machine),
    )
    show(result, out)


@app.command()
@o.with_groups
def predict(
    model: Annotated[str, Option(help="A hub id, a model folder, a run or an export.", metavar="NAME")],
    out: Annotated[
        Path | None, Option(help="The file to write: .csv, .jsonl, .parquet or .xlsx.", metavar="FILE")
    ] = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Take out label bias, as measured on the rows.")
    ] = False,
    encoder: Annotated[
        str | None, Option(help="The sentence encoder that estimates the class mix, or none.", metavar="NAME")
    ] = None,
    review: Annotated[float, Option(help="The share of rows to mark as doubtful.", metavar="SHARE")] = 0.2,
    max_new_tokens: Annotated[int | None, Option(help="The longest response (default 512).")] = None,
    base: o.Base = None,
    base_url: Annotated[
        str | None, Option(help="Ask --model on this OpenAI-compatible server.", metavar="URL")
    ] = None,
    concurrency: Annotated[int, Option(help="Requests to the server at once.")] = 8,
    timeout: Annotated[float, Option(help="Seconds to wait for each of the server's replies.")] = 120,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another file at --out.")] = False,
    dry_run: o.DryRun = False,
    batch_tokens: Annotated[int | None, o.machine("Tokens in one pass.")] = None,
    *,
    data: o.Data,
    machine: o.Machine,
) -> None:
    """Answer every row, pooled over 4 orders; with a trained model, in one. The same command resumes."""
    if out is None and not dry_run:
        raise UserError("Say where the answers go: --out FILE.")
    result = sio.predict(
        model,
        out=out,
        calibrate=calibrate,
        encoder=encoder,
        review=review,
        max_new_tokens=max_new_tokens,
        base=base,
        base_url=base_url,
        concurrency=concurrency,
        timeout=timeout,
        overwrite=overwrite,
        dry_run=dry_run,
        batch_tokens=batch_tokens,
        **o.keywords(data, machine),
    )
    if dry_run:
        return show(result, out)
    echo(printable(str(result)))
    for warning in getattr(result, "warnings", ()):
        log.warning(warning)


@app.command()
@o.with_groups
def train(
    recipe: Annotated[
        str | None, Argument(help="A TOML file, or a shipped recipe's name. Left out, it suits the task.")
    ] = None,
    model: Annotated[str | None, Option(help="A hub id or a model folder.", metavar="NAME")] = None,
    out: o.Out = None,
    no_labels: Annotated[
        bool, Option("--no-labels", help="Learn from the demonstrations and rows without targets.")
    ] = False,
    settings: o.Settings = None,
    log_with: Annotated[
        str | None, Option(help="Also log to these trackers.", metavar="tensorboard,wandb")
    ] = None,
    dry_run: o.DryRun = False,
    *,
    data: o.Data,
    machine: o.Machine,
) -> None:
    """Train the sensitivity away. The same command again resumes."""
    result = sio.train(
        model,
        recipe=recipe,
        out=out,
        no_labels=no_labels,
        settings=_assignments(settings),
        log_with=log_with,
        dry_run=dry_run,
        **o.keywords(data, machine),
    )
    show(result, out)


@app.command()
def compare(
    before: Annotated[Path, Argument(help="An evaluation's folder. The rest are compared with it.")],
    after: Annotated[list[Path], Argument(help="One more, or several.")],
    require: o.Require = None,
    out: o.Out = None,
) -> None:
    """Show each metric's change on the questions that evaluations share, with an interval and a verdict."""
    show(sio.compare(before, *after, require=require or (), out=out), out)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="The folder to write.", metavar="DIR")],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], Option(help="Of the merged weights.")
    ] = "float32",
    adapter: Annotated[bool, Option("--adapter", help="Write a PEFT adapter, not merged weights.")] = False,
    base: o.Base = None,
    trust_remote_code: o.TrustRemoteCode = False,
) -> None:
    """Write a run as an ordinary Hugging Face model, and check it against the trained policy."""
    show(
        sio.export(
            run, out=out, dtype=dtype, adapter=adapter, base=base, trust_remote_code=trust_remote_code
        ),
        out,
    )


@app.command()
def grade(
    file: Annotated[Path, Argument(help="A table of responses and targets.")],
    response: Annotated[str, Option(help="The responses' column.", metavar="COLUMN")],
    target: Annotated[str, Option(help="The targets' column.", metavar="COLUMN")],
    answer: Annotated[
        str, Option(help="math, text, span, json, tool or file.py:function.", metavar="RULE")
    ] = "math",
    out: Annotated[Path | None, Option(help="Write each row here, graded.", metavar="FILE")] = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
) -> None:
    """Grade responses from anywhere with the rule that rewards and evaluations use."""
    show(
        sio.grade(
            file, response=response, target=target, answer=answer, out=out, encoding=encoding, sheet=sheet
        ),
        out,
    )


@app.command()
def reproduce(
    recipe: Annotated[str, Argument(help="paper-qwen3-4b, paper-gemma-3-4b, or a TOML file.")],
    out: o.Out = None,
    model: Annotated[str | None, Option(help="In place of the recipe's.", metavar="NAME")] = None,
    data_dir: Annotated[Path | None, Option(help="Holds a folder for each task.", metavar="DIR")] = None,
    settings: o.Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, its size and its memory.")] = False,
    device: o.Device = "auto",
) -> None:
    """Run the paper's experiments, and print its tables with intervals."""
    result = sio.reproduce(
        recipe,
        out=out,
        model=model,
        data_dir=data_dir,
        settings=_assignments(settings),
        dry_run=dry_run,
        device=device,
    )
    show(result, out)


def _assignments(texts: list[str] | None) -> dict[str, object]:
    from sio.support.settings import read_assignments

    return read_assignments(texts or ())
