"""What ships beside exported weights: a model card, and the prompt format that they were trained with."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.model.runs import Run
from sio.storage import write_stored, write_text
from sio.tasks.prompts import Prompt
from sio.tasks.spec import Task

_SHOWN = {
    "accuracy": "Accuracy",
    "flip_rate": "Flip rate",
    "self_inconsistency": "Self-Inconsistency (nats)",
    "top_answer_share": "Top answer's share",
}


def probe_text(run: Run) -> str:
    """Text in the task's own format, for checking an export where training changed the model most."""
    task = run.tasks[0]
    shown = [(f"This is example {n}.", label) for n, label in enumerate((task.labels or ("4", "25"))[:8], 1)]
    return Prompt(task, shown, "What does the last example say?").text()


def write_card(folder: Path, run: Run, adapter: bool, gap: float, has_chat_template: bool) -> None:
    """Neither file holds the user's data, or a path of their machine."""
    formats = [_prompt_format(task, task.chat and has_chat_template) for task in run.tasks]
    write_stored(folder / "prompt_format.json", {"tasks": formats})
    local = Path(run.base_model).is_absolute()
    environment = Environment(
        loader=PackageLoader("sio.model", "."), undefined=StrictUndefined, trim_blocks=True
    )
    card = environment.get_template("card.md.jinja").render(
        base=Path(run.base_model).name if local else run.base_model,
        local=local,
        adapter=adapter,
        value_head=run.adapter.value_head,
        summary=run.summary(),
        shown=_SHOWN,
        gap=gap,
        formats=json.dumps(formats, indent=2, ensure_ascii=False),
    )
    write_text(folder / "README.md", card + "\n")


def _prompt_format(task: Task, chat: bool) -> dict[str, object]:
    prompt = Prompt(task, [("{input 1}", "{output 1}"), ("{input 2}", "{output 2}")], "{question}")
    shape = {"messages": prompt.messages()} if chat else {"text": prompt.text()}
    return task.model_dump(include={"name", "labels", "shots", "template", "input", "thinking"}) | shape
