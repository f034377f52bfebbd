"""An order-sensitivity audit of an Inspect task, with the task's own solver and scorer."""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from string import ascii_uppercase
from typing import Any

try:
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.log import EvalSample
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


def audit(
    task: inspect_ai.Task,
    model: Any,
    *,
    variants: int = 4,
    limit: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Evaluation:
    """Puts each of the first `limit` samples in up to `variants` orders: of its choices, or if it has none,
    of the user and assistant pairs in its input. `options` go to `inspect_ai.eval`. `task` is not changed.
    """
    protocol = EvalConfig.of(variants=variants, samples=1, temperature=options.get("temperature") or 0)
    if limit is not None and limit < 1:
        raise UserError("`limit` must be at least 1.")
    if not task.scorer:
        raise UserError("The task needs a scorer, to read each answer.")
    samples = list(task.dataset)[:limit]
    found = [(own, _variants(own, n, variants, seed)) for n, own in enumerate(samples, 1)]
    if not (cases := [(own, orders) for own, orders in found if len(orders) > 1]):
        raise UserError(
            "No sample has a list to reorder: 2 to 26 `choices` with letters as the target, or two or more "
            "user and assistant pairs in its `input`. What a solver adds to the prompt cannot be reordered."
        )
    dataset = [
        _arranged(own, variant).model_copy(update={"id": f"{n}-{index}"})
        for n, (own, orders) in enumerate(cases)
        for index, variant in enumerate(orders)
    ]
    asked = inspect_ai.task_with(copy(task), dataset=dataset, epochs=1)
    (log,) = inspect_ai.eval(asked, model=model, **{"temperature": 0} | options)
    if log.status != "success" or not log.samples:
        raise UserError(
            f"Inspect did not finish: {log.error.message if log.error else log.status}. See {log.location}."
        )
    scored = {own.id: own for own in log.samples if own.scores and not own.error}
    results = [[scored.get(f"{n}-{index}") for index in range(len(own))] for n, (_, own) in enumerate(cases)]
    records = [
        _record(own, orders, list(filter(None, seen)))
        for (own, orders), seen in zip(cases, results, strict=True)
        if all(seen)
    ]
    if not records:
        raise UserError(f"No sample was scored in all of its orders. See {log.location}.")
    left_out = {"have no list to reorder": len(samples) - len(cases), "failed": len(cases) - len(records)}
    warnings = [f"Left out {count} samples that {cause}." for cause, count in left_out.items() if count]
    warnings += ["Above temperature 0, answers also differ by sampling alone."] * bool(protocol.temperature)
    noise = sorted({"items" if orders[0].question.item_order else "order" for _, orders in cases})
    identity = EvaluationIdentity(
        model=log.eval.model,
        dtype=None,
        task=Task.of(name=log.eval.task, kind="generation", noise=noise, shots=len(cases[0][1][0].order)),
        protocol=protocol,
        limit=limit,
        seed=seed,
        data_fingerprint=digest([record.key for record in records]),
    )
    return Evaluation.of(identity, records, warnings)


def _variants(sample: Sample, number: int, count: int, seed: int) -> list[Variant]:
    turns, choices = [] if isinstance(sample.input, str) else sample.input, tuple(sample.choices or ())
    text = sample.input if isinstance(sample.input, str) else turns[-1].text
    letters = tuple(ascii_uppercase[: len(choices)])
    if choices and not (len(letters) == len(choices) and set(_letters(sample.target)) <= set(letters)):
        return []
    # A sample's number tells it from another with the same words and other demonstrations or images.
    question = Question(text, items=choices, positions=letters, system=str(sample.id or number))
    pairs = () if choices else _pairs(turns)
    shown = [Question(turns[n].text, solution=turns[n + 1].text) for n in pairs]
    first = Variant.of(Task().frame, shown, question)
    noise = ["items"] if choices else ["order", "items"]  # with items among them, orders may run out

    def as_seen(variant: Variant) -> tuple[object, ...]:
        pairs = tuple((own.text, own.response) for own in variant.demonstrations)
        return pairs, tuple(choices[index] for index in variant.question.item_order)

    return list(distinct_variants(first, noise, count, (seed, number), as_seen).values())


def _pairs(turns: Sequence[Any]) -> list[int]:
    roles = ["tool" if getattr(turn, "tool_calls", None) else turn.role for turn in turns]
    return [n for n in range(len(roles) - 2) if roles[n : n + 2] == ["user", "assistant"]]


def _letters(said: str | Sequence[str]) -> Iterator[str]:
    return iter(re.sub(r"[\s,]", "", "".join(said)).upper())


def _arranged(sample: Sample, variant: Variant) -> Sample:
    sample, shown = sample.model_copy(deep=True), variant.question
    if sample.choices:
        sample.choices = [sample.choices[index] for index in shown.item_order]
        letters = sorted(map(shown.to_shown, _letters(sample.target)))
        sample.target = "".join(letters) if isinstance(sample.target, str) else letters
    elif isinstance(sample.input, list):
        turns, places = list(sample.input), _pairs(sample.input)
        for place, index in zip(places, variant.order, strict=True):
            sample.input[place : place + 2] = turns[places[index] : places[index] + 2]
    return sample


def _record(sample: Sample, variants: Sequence[Variant], results: Sequence[EvalSample]) -> Record:
    question = variants[0].question.source
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    target = (", ".join(sorted(_letters(targets))) if question.items else " | ".join(targets)) or None
    return Record(
        question=question.text,
        target=target,
        variants=[_seen(*pair, target) for pair in zip(variants, results, strict=True)],
        key=question.key,
        right_item=question.positions.index(target) if target in question.positions else None,
    )


def _seen(variant: Variant, result: EvalSample, target: str | None) -> VariantRecord:
    """The first scorer says whether it is right. Wrong answers differ if their texts do."""
    score, shown = next(iter((result.scores or {}).values())), variant.question
    positions, completion = shown.source.positions, result.output.completion
    said = " ".join((completion if score.answer is None else score.answer).split())
    answer = said.casefold() or None
    if positions:
        letters = list(_letters(said))
        meant = sorted(
            positions[shown.item_order[positions.index(own)]] for own in letters if own in positions
        )
        answer = ", ".join(meant) if letters and len(meant) == len(letters) else None
    if not isinstance(score.value, str | int | float):
        raise UserError("The task's first scorer must give one value, which says if an answer is right.")
    if target is not None and value_to_float()(score.value) >= 1:
        answer = target
    elif answer is not None and answer == target:  # the scorer has the last word
        answer = f"{answer} (marked wrong)"
    return VariantRecord(
        prompt="\n\n".join(own.text for own in result.messages[:-1]),
        answers=[answer],
        order=list(variant.order),
        item_order=list(shown.item_order),
        raw_answers=[answer and said.upper()] if positions else None,
        picked=positions.index(said.upper()) if said.upper() in positions else None,
        responses=[completion],
    )
