"""`sio demo`: measure, train and compare, on a task that needs no download."""

from itertools import product
from pathlib import Path
from typing import Any

from sio.commands.compare import compare
from sio.commands.evaluate import evaluate
from sio.commands.train import train
from sio.evaluation.results import Comparison
from sio.support.files import claim_folder, write_jsonl
from sio.support.progress import log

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


_ITEMS = {
    "train": ["lamp", "kettle", "desk", "printer", "jacket", "monitor", "blender", "tent", "camera", "rug"],
    "test": ["toaster", "bicycle", "speaker", "mirror", "heater"],
}
_WORDINGS = {
    "train": {
        "billing": [
            "I was charged twice for the {}.",
            "The invoice for my {} is wrong.",
            "Why did the {} cost more than listed?",
            "Please refund the fee on my {}.",
            "My card payment for the {} failed.",
            "I need a receipt for the {}.",
            "The discount on the {} was not applied.",
            "Can I pay for the {} monthly?",
            "There is extra tax on my {}.",
            "Where is my money for the {}?",
        ],
        "shipping": [
            "My {} has not arrived yet.",
            "When will the {} be delivered?",
            "The {} went to the wrong address.",
            "Tracking for my {} shows nothing.",
            "The courier lost my {}.",
            "Can you send the {} sooner?",
            "The parcel with my {} is late.",
            "Has the {} left your warehouse?",
            "Nobody brought the {} today.",
            "Please mail the {} to my office.",
        ],
        "repair": [
            "My {} stopped working.",
            "The {} is broken on one side.",
            "Can you fix my {}?",
            "There is a crack in the {}.",
            "A part fell off my {}.",
            "Why does the {} smell burnt?",
            "The {} is damaged and needs mending.",
            "Something is loose inside the {}.",
            "My {} seems faulty.",
            "Please replace the worn piece of my {}.",
        ],
    },
    "test": {
        "billing": [
            "You overcharged me for this {}.",
            "My bank shows two debits for one {}.",
            "The price of the {} jumped at checkout.",
            "Is a coupon valid for the {}?",
            "I never got the bill for that {}.",
        ],
        "shipping": [
            "Still waiting for the {} I ordered.",
            "Is the {} on its way?",
            "The driver left our {} next door.",
            "That {} is stuck in transit.",
            "Which day does the {} get here?",
        ],
        "repair": [
            "Our {} makes a rattling noise.",
            "This {} is defective.",
            "Could a technician look at the {}?",
            "The {} snapped in half.",
            "A screw came out of that {}.",
        ],
    },
}


def write_tickets(folder: Path) -> None:
    """Writes train.jsonl and test.jsonl."""
    for split, by_label in _WORDINGS.items():
        rows = [
            {"text": wording.format(item), "label": label}
            for label, wordings in by_label.items()
            for wording, item in product(wordings, _ITEMS[split])
        ]
        write_jsonl(folder / f"{split}.jsonl", rows)
