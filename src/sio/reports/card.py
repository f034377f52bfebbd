"""What ships beside exported weights: a model card, and the prompt format that they were trained with."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sio.data.task import Task
from sio.folders import Stored
from sio.folders.run import Run
from sio.prompts.question import Question
from sio.prompts.variant import Variant
from sio.support.files import write_text

_SHOWN = {
    "accuracy": "Accuracy",
    "flip_rate": "Flip rate",
    "self_inconsistency": "Self-Inconsistency (nats)",
    "top_answer_share": "Top answer's share",
}


class _PromptFormats(Stored):
    tasks: list[dict[str, object]]


def probe_text(run: Run) -> str:
    """Text in the task's own format, for checking an export where training changed the model most."""
    task = run.recipe.tasks[0]
    shown = [
        Question(f"This is example {n}.", solution=label)
        for n, label in enumerate((task.labels or ("4", "25"))[:8], 1)
    ]
    return Variant.of(task.frame, shown, Question("What does the last example say?")).text()


def write_card(folder: Path, run: Run, adapter: bool, gap: float, has_chat_template: bool) -> None:
    """Neither file holds the user's data, or a path of their machine."""
    formats = [_prompt_format(task, task.chat and has_chat_template) for task in run.recipe.tasks]
    _PromptFormats(tasks=formats).write(folder / "prompt_format.json")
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
        formats=json.dumps(formats, indent=2, ensure_ascii=False),
    )
    write_text(folder / "README.md", card + "\n")


def _prompt_format(task: Task, chat: bool) -> dict[str, object]:
    shown = [Question(f"{{input {n}}}", solution=f"{{output {n}}}") for n in (1, 2)]
    prompt = Variant.of(task.frame, shown, Question("{question}"))
    shape = {"messages": prompt.messages()} if chat else {"text": prompt.text()}
    return task.model_dump(include={"name", "labels", "shots", "template", "input", "thinking"}) | shape
