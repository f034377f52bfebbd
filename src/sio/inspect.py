"""An order-sensitivity audit of an Inspect task, with the task's own solver and scorer."""

import re
from collections.abc import Sequence
from copy import copy
from string import ascii_uppercase
from typing import Any, NamedTuple

try:
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.log import EvalLog, EvalSample
    from inspect_ai.scorer import value_to_float
except ImportError as error:
    raise ImportError("sio.inspect needs Inspect: install sio with its `inspect` extra.") from error

from sio.data.task import Task
from sio.evaluation.results import Evaluation
from sio.prompts.drawing import distinct_variants
from sio.prompts.question import Question
from sio.prompts.variant import Variant
from sio.storage.evaluation import EvalConfig, EvaluationIdentity
from sio.storage.records import Record, VariantRecord
from sio.support.errors import UserError
from sio.support.seeds import digest

__all__ = ["audit"]


class _Case(NamedTuple):
    """A sample, with each order that it is asked in."""

    sample: Sample
    variants: list[Variant]


def audit(
    task: inspect_ai.Task,
    model: Any,
    *,
    variants: int = 4,
    limit: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Evaluation:
    """Run an Inspect task's samples in several orders, with the task's own solver and scorer.

    A sample's choices are reordered. If it has none, the user and assistant pairs in its input are.

    Args:
        task: The Inspect task, which is not changed.
        model: Any model that Inspect can reach.
        variants: The most orders that a sample is asked in.
        limit: Use only this many of the first samples.
        seed: Seeds the orders.
        **options: Keywords for `inspect_ai.eval`. The temperature is 0 unless it is given.

    Returns:
        The `Evaluation`, which `sio.compare` takes.

    Example:
        >>> audit(my_task(), "openai/NAME", limit=200).metrics["flip_rate"]
    """
    config = EvalConfig.of(variants=variants, samples=1, temperature=options.get("temperature") or 0)
    if limit is not None and limit < 1:
        raise UserError("`limit` must be at least 1.")
    if not task.scorer:
        raise UserError("The task needs a scorer, to read each answer.")
    samples = list(task.dataset)[:limit]
    cases = _cases(samples, variants, seed)
    log = _run(task, cases, model, {"temperature": 0} | options)
    records = _records(cases, log)

    left_out = {"have no list to reorder": len(samples) - len(cases), "failed": len(cases) - len(records)}
    warnings = [f"Left out {count} samples that {cause}." for cause, count in left_out.items() if count]
    if config.temperature:
        warnings.append("Above temperature 0, answers also differ by sampling alone.")
    noise = sorted({"items" if case.sample.choices else "order" for case in cases})
    shots = len(cases[0].variants[0].order)
    identity = EvaluationIdentity(
        model=log.eval.model,
        dtype=None,
        task=Task.of(name=log.eval.task, kind="generation", noise=noise, shots=shots),
        protocol=config,
        limit=limit,
        seed=seed,
        data_fingerprint=digest([record.key for record in records]),
    )
    return Evaluation.of(identity, records, warnings)


def _cases(samples: Sequence[Sample], count: int, seed: int) -> list[_Case]:
    cases = [
        _Case(sample, _variants(sample, number, count, seed)) for number, sample in enumerate(samples, 1)
    ]
    cases = [case for case in cases if len(case.variants) > 1]
    if not cases:
        raise UserError(
            "No sample has a list to reorder: 2 to 26 `choices` with letters as the target, or two or more "
            "user and assistant pairs in its `input`. What a solver adds to the prompt cannot be reordered."
        )
    return cases


def _run(task: inspect_ai.Task, cases: Sequence[_Case], model: Any, options: dict[str, Any]) -> EvalLog:
    """Has Inspect run a copy of the task, with a sample for each variant."""
    dataset = []
    for case_index, case in enumerate(cases):
        for variant_index, variant in enumerate(case.variants):
            sample = _reordered(case.sample, variant)
            sample.id = f"{case_index}-{variant_index}"
            dataset.append(sample)
    (log,) = inspect_ai.eval(
        inspect_ai.task_with(copy(task), dataset=dataset, epochs=1), model=model, **options
    )
    if log.status != "success" or not log.samples:
        cause = log.error.message if log.error else log.status
        raise UserError(f"Inspect did not finish: {cause}. See {log.location}.")
    return log


def _records(cases: Sequence[_Case], log: EvalLog) -> list[Record]:
    """Returns a record of each case that was scored in all of its orders."""
    scored = {result.id: result for result in log.samples or () if result.scores and not result.error}
    records = []
    for case_index, case in enumerate(cases):
        ids = [f"{case_index}-{variant_index}" for variant_index in range(len(case.variants))]
        if all(sample_id in scored for sample_id in ids):
            records.append(_record(case, [scored[sample_id] for sample_id in ids]))
    if not records:
        raise UserError(f"No sample was scored in all of its orders. See {log.location}.")
    return records


def _variants(sample: Sample, number: int, count: int, seed: int) -> list[Variant]:
    turns = [] if isinstance(sample.input, str) else sample.input
    text = sample.input if isinstance(sample.input, str) else turns[-1].text
    choices = tuple(sample.choices or ())
    letters = tuple(ascii_uppercase[: len(choices)])
    if choices and not (len(letters) == len(choices) and set(_letters(sample.target)) <= set(letters)):
        return []

    # A sample's number tells it from another with the same words, but other demonstrations or images.
    question = Question(text, items=choices, positions=letters, system=str(sample.id or number))
    starts = [] if choices else _demonstration_starts(turns)
    demonstrations = [Question(turns[start].text, solution=turns[start + 1].text) for start in starts]
    first = Variant.of(Task().frame, demonstrations, question)
    noise = ["items"] if choices else ["order", "items"]  # with `items`, having few orders is no error

    def as_seen(variant: Variant) -> tuple[object, ...]:
        pairs = tuple((shown.text, shown.response) for shown in variant.demonstrations)
        return pairs, tuple(choices[index] for index in variant.question.item_order)

    return list(distinct_variants(first, noise, count, (seed, number), as_seen).values())


def _demonstration_starts(turns: Sequence[Any]) -> list[int]:
    """Returns the index of each user turn that the assistant answers, before the question."""
    roles = ["tool" if getattr(turn, "tool_calls", None) else turn.role for turn in turns]
    return [index for index in range(len(roles) - 2) if roles[index : index + 2] == ["user", "assistant"]]


def _letters(answer: str | Sequence[str]) -> list[str]:
    return list(re.sub(r"[\s,]", "", "".join(answer)).upper())


def _reordered(sample: Sample, variant: Variant) -> Sample:
    sample = sample.model_copy(deep=True)
    if sample.choices:
        sample.choices = [sample.choices[index] for index in variant.question.item_order]
        letters = sorted(map(variant.question.to_shown, _letters(sample.target)))
        sample.target = "".join(letters) if isinstance(sample.target, str) else letters
    elif isinstance(sample.input, list):
        turns = list(sample.input)
        starts = _demonstration_starts(turns)
        for start, index in zip(starts, variant.order, strict=True):
            sample.input[start : start + 2] = turns[starts[index] : starts[index] + 2]
    return sample


def _record(case: _Case, results: Sequence[EvalSample]) -> Record:
    question = case.variants[0].question.source
    targets = [case.sample.target] if isinstance(case.sample.target, str) else case.sample.target
    target = (", ".join(sorted(_letters(targets))) if question.items else " | ".join(targets)) or None
    return Record(
        question=question.text,
        target=target,
        variants=[_variant_record(*pair, target) for pair in zip(case.variants, results, strict=True)],
        key=question.key,
        right_item=question.positions.index(target) if target in question.positions else None,
    )


def _variant_record(variant: Variant, result: EvalSample, target: str | None) -> VariantRecord:
    """The first scorer says whether an answer is right. Wrong answers differ if their texts do."""
    score = next(iter((result.scores or {}).values()))
    if not isinstance(score.value, str | int | float):
        raise UserError("The task's first scorer must give one value, which says if an answer is right.")
    positions = variant.question.source.positions
    completion = result.output.completion
    raw_answer = " ".join((completion if score.answer is None else score.answer).split())

    answer = _in_given_order(raw_answer, variant) if positions else raw_answer.casefold() or None
    if target is not None and value_to_float()(score.value) >= 1:
        answer = target
    elif answer is not None and answer == target:  # the scorer has the last word
        answer = f"{answer} (marked wrong)"
    return VariantRecord(
        prompt="\n\n".join(message.text for message in result.messages[:-1]),
        answers=[answer],
        order=list(variant.order),
        item_order=list(variant.question.item_order),
        raw_answers=[answer and raw_answer.upper()] if positions else None,
        picked=positions.index(raw_answer.upper()) if raw_answer.upper() in positions else None,
        responses=[completion],
    )


def _in_given_order(raw_answer: str, variant: Variant) -> str | None:
    """Returns the letters that the chosen options have in the sample as given, or None if one names none."""
    positions = variant.question.source.positions
    letters = _letters(raw_answer)
    if not letters or not set(letters) <= set(positions):
        return None
    items = [variant.question.item_order[positions.index(letter)] for letter in letters]
    return ", ".join(sorted(positions[item] for item in items))
