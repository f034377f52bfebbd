"""An export's model card."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.prompts.question import Question
from sio.prompts.variant import Variant
from sio.storage.run import Run
from sio.support.files import write_text

_SHOWN = {
    "accuracy": "Accuracy",
    "flip_rate": "Flip rate",
    "self_inconsistency": "Self-Inconsistency (nats)",
    "top_answer_share": "Top answer's share",
}


def probe_text(run: Run) -> str:
    """Text in the task's own format, for checking an export where training changed the model most."""
    task = run.recipe.tasks[0]
    shown = [
        Question(f"This is example {n}.", solution=label)
        for n, label in enumerate((task.labels or ("4", "25"))[:8], 1)
    ]
    return Variant.of(task.frame, shown, Question("What does the last example say?")).text()


def write_card(folder: Path, run: Run, adapter: bool, gap: float, formats: Sequence[dict[str, Any]]) -> None:
    """It holds no path of the user's machine."""
    columns = formats[0]["columns"]
    row = json.dumps(dict.fromkeys(columns, "...")) if len(columns) > 1 else "Your text"
    local = Path(run.recipe.model).is_absolute()
    environment = Environment(
        loader=PackageLoader("sio.reports", "."), undefined=StrictUndefined, trim_blocks=True
    )
    card = environment.get_template("card.md.jinja").render(
        base=Path(run.recipe.model).name if local else run.recipe.model,
        local=local,
        adapter=adapter,
        value_head=run.recipe.adapter.value_head,
        summary=run.summary(),
        shown=_SHOWN,
        gap=gap,
        formats=formats,
        row=shlex.quote(row),
        own_wording=any(run.recipe.tasks[0].model_dump(include={"template", "reorder", "choices"}).values())
        and formats[0]["question"] == "{question}",
    )
    write_text(folder / "README.md", card + "\n")
