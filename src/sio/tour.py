"""`sio demo`: measure, train and compare, on a task that needs no download."""

from pathlib import Path
from typing import Any

from sio.evaluation.compare import compare
from sio.evaluation.comparison import Comparison
from sio.evaluation.evaluate import evaluate
from sio.progress import log
from sio.storage import claim_folder
from sio.tasks.tickets import write_tickets
from sio.training.train import train

_SHORT_RUN = {"rollout.iterations": 40, "validation.questions": 24}


def demo(
    out: str | Path = "demo", *, model: str | Path = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> Comparison:
    """Leaves `tickets`, `before`, `run`, `after` and `comparison` in `out`. The same call again resumes."""
    out = Path(out)
    if not (out / "tickets").is_dir():
        claim_folder(out)
    write_tickets(out / "tickets")
    task: dict[str, Any] = {"data": out / "tickets", "shots": 3}
    log.info("1/3: measuring the base model")
    evaluate(model, out=out / "before", **task)
    log.info("2/3: training")
    train(model, out=out / "run", settings=_SHORT_RUN, **task)
    log.info("3/3: measuring the trained model, on wording that it has never seen")
    evaluate(out / "run", out=out / "after")
    return compare(out / "before", out / "after", out=out / "comparison")
