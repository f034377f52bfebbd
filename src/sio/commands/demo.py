"""`sio demo` measures, trains and compares, on a task whose data needs no download."""

from itertools import product
from pathlib import Path

from sio.commands.compare import compare
from sio.commands.evaluate import evaluate
from sio.commands.train import train
from sio.data.task import Task
from sio.evaluation.results import Comparison
from sio.storage import claim_folder
from sio.support.errors import UserError
from sio.support.files import read_jsonl, user_path, write_jsonl
from sio.support.progress import log
from sio.support.settings import read_toml

_SHORT_RUN = {"rollout.iterations": 40, "validation.questions": 24}


def demo(
    out: str | Path = "demo", *, model: str | Path = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> Comparison:
    """Measure, train and compare on a built-in task. The same call again resumes.

    Args:
        out: The folder to write. It gets `tickets`, `before`, `run`, `after` and `comparison`.
        model: A hub id or a model folder.

    Returns:
        The comparison of the base model with the trained one.

    Example:
        >>> sio.demo("demo").metrics["flip_rate"]
    """
    out = user_path(out)
    if not (out / "tickets").is_dir():
        claim_folder(out)
    _write_tickets(out / "tickets")
    task = Task.of(data=out / "tickets", shots=3)
    log.info("1/3: measuring the base model")
    evaluate(model, out=out / "before", task=task)
    log.info("2/3: training")
    train(model, out=out / "run", settings=_SHORT_RUN, task=task)
    log.info("3/3: measuring the trained model, on wording that it has never seen")
    evaluate(out / "run", out=out / "after")
    return compare(out / "before", out / "after", out=out / "comparison")


def _write_tickets(folder: Path) -> None:
    """Writes train.jsonl and test.jsonl, with each wording filled in for each product."""
    for split, parts in read_toml(Path(__file__).with_name("tickets.toml")).items():
        rows = [
            {"text": wording.format(item), "label": label}
            for label, wordings in parts["wordings"].items()
            for wording, item in product(wordings, parts["products"])
        ]
        path = folder / f"{split}.jsonl"
        if path.exists() and [row for _, row in read_jsonl(path)] != rows:
            raise UserError(f"{path} was not written by the demo. Choose another --out.")
        write_jsonl(path, rows)
