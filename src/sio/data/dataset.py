"""A task's rows as questions, in four disjoint splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sio.answers.rules import LabelRule, Rule, make_rule
from sio.data.formats import READERS, read_alternating_lines, read_table
from sio.data.inference import infer
from sio.data.reading import QuestionReader
from sio.data.sources import read_source
from sio.data.task import Task
from sio.prompts.drawing import Seen, distinct_variants, draw_demonstrations
from sio.prompts.question import Question, split_of
from sio.prompts.variant import Variant
from sio.support import functions
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.seeds import digest


@dataclass(frozen=True)
class TaskData:
    task: Task
    """With nothing left to infer."""
    rule: Rule
    demonstration: list[Question]
    train: list[Question]
    validation: list[Question]
    test: list[Question]
    warnings: list[str]

    @cached_property
    def strata(self) -> list[list[Question]]:
        """The demonstrations by label, in an order that the file's own does not affect."""
        strata: dict[str | None, list[Question]] = {}
        for question in sorted(self.demonstration, key=lambda question: question.key):
            strata.setdefault(question.target if self.task.labels else None, []).append(question)
        return list(strata.values())

    def rule_for(self, question: Question) -> Rule:
        """Its labels are the question's possible answers."""
        if not question.positions:
            return LabelRule(question.options) if question.options else self.rule
        shared = [label for label in self.task.labels or () if label not in (self.task.positions or ())]
        labels = (*question.positions, *shared)
        rule = make_rule(self.task.answer or "label", labels)
        rule.labels = labels  # a user's function is made without them
        return rule

    def variants(
        self, question: Question, count: int, draw: object, as_seen: Callable[[Variant], Seen]
    ) -> dict[Seen, Variant]:
        """`draw` seeds the demonstrations and their orders: questions that share it share their prefixes."""
        task = self.task
        shown = self.demonstration if task.demos else draw_demonstrations(self.strata, task.shots, draw)
        return distinct_variants(Variant.of(task.frame, shown, question), task.noise, count, draw, as_seen)

    def fingerprint(self) -> str:
        splits = (self.demonstration, self.train, self.validation, self.test)
        rows = [sorted(map(_identity, split)) for split in splits]
        return digest(rows, *functions.fingerprint(self.task.functions))

    def announce(self) -> None:
        """Says what was inferred, so that a wrong guess is seen before any time is spent."""
        task = self.task
        labels = task.labels or ()
        shown = ", ".join(labels[:8]) + (f", ... ({len(labels)} in all)" if len(labels) > 8 else "")
        answers = f"labels {shown}" if labels else f"answers read as {task.answer}"
        answers = f"options in {', '.join(task.choices)}" if task.choices else answers
        log.info(
            f"{task.name}: {task.kind} task; input {', '.join(task.input or ['from the template'])}; "
            f"target {task.target or 'none'}; {answers}\n"
            f"Splits: {len(self.demonstration)} demonstration, {len(self.train)} train, "
            f"{len(self.validation)} validation, {len(self.test)} test"
        )
        for warning in self.warnings:
            log.warning(warning)


def load_task(task: Task) -> TaskData:
    if task.data is None and task.test_data is None:
        raise UserError("Say what to run on: --data FILE, or --task NAME.")
    if task.data is None and task.demos is None and task.shots:
        raise UserError("Say where the demonstrations come from: --data FILE or --demos FILE. Or --shots 0.")
    readers = {**READERS, ".txt": read_alternating_lines} if task.answer == "math" else READERS
    main, test = read_source(task.data, readers) if task.data else ([], [])
    if task.test_data is not None:
        held_out = read_source(task.test_data, readers)
        test = held_out.test or held_out.main
    fixed = [read_table(Path(task.demos), readers)] if task.demos else []
    tables = [*fixed, *main, *test]
    task = infer(task, tables)
    rule = make_rule(task.answer or "text", task.labels or ())
    reader = QuestionReader(task, rule, tables)

    splits = {
        "demonstration": reader.questions(fixed),
        "test": reader.questions(test),
        "train": [],
        "validation": [],
    }
    if unanswered := [question for question in splits["demonstration"] if question.target is None]:
        raise UserError(f"{unanswered[0].place} has no target, and every demonstration needs one.")
    tested = {question.cluster for question in splits["test"]} - {None}
    needless = {"test": test, "demonstration": fixed or (task.reorder and not task.shots)}
    for question in reader.questions(main):
        split = split_of(question)
        if question.cluster in tested:
            reader.left_out["of a cluster that is tested on"].append(question.place)
        elif needless.get(split) or (split == "demonstration" and question.target is None):
            splits["train"].append(question)
        else:
            splits[split].append(question)
    warnings = reader.warnings()

    pool = len(splits["demonstration"])
    if task.shots and not fixed and not any(q.target for split in splits.values() for q in split):
        raise UserError(
            f"No row of {tables[0].name} has a target (its columns: {', '.join(tables[0].columns)}), so none "
            "can be a demonstration. Name the column with --target, or give --demos FILE."
        )
    if not fixed and pool < task.shots:
        raise UserError(
            f"Too few rows for {task.shots} shots: a fifth of the rows with a target are set aside as "
            f"demonstrations, and that is {pool} here. Lower --shots, add rows, or give --demos FILE."
        )
    task = task.replace(
        name=task.name or _name(task.data or task.test_data or ""),
        shots=pool if fixed else task.shots,
    )
    if task.instruction is None:
        task = task.replace(instruction="" if reader.has_tools else task.default_instruction)
    return TaskData(task, rule, warnings=warnings, **splits)


def load_tasks(tasks: Sequence[Task]) -> list[TaskData]:
    """Several tasks, where no question that one of them holds out is used by another."""
    loaded = [load_task(task) for task in tasks]
    names = [data.task.name for data in loaded]
    if len(set(names)) < len(names):
        raise UserError(f"Two tasks share a name ({', '.join(map(str, names))}). Give each its own `name`.")
    tested = {question.key for data in loaded for question in data.test}
    return [
        replace(
            data,
            train=[q for q in data.train if q.key not in tested],
            validation=[q for q in data.validation if q.key not in tested],
            demonstration=[q for q in data.demonstration if q.key not in tested or data.task.demos],
        )
        for data in loaded
    ]


def _identity(question: Question) -> tuple[str, ...]:
    """Stored runs hold a digest of it, so what most questions lack adds nothing to theirs."""
    more = (question.tools, question.system, question.history, question.accepted, question.right_item)
    rest = [repr(more)] if question.items or any(more) else []
    return question.text, question.solution or "", *rest


def _name(source: str) -> str:
    path = Path(source)
    return path.parent.name if path.stem in ("train", "test", "validation", "data") else path.stem
