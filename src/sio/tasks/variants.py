"""A question's variants: the same demonstrations in other orders, with or without noise (Section 3.2)."""

import math
import random
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import TypeVar

from sio import functions
from sio.errors import UserError
from sio.seeds import rng_of
from sio.tasks.dataset import TaskData
from sio.tasks.noise import add_noise
from sio.tasks.options import listing
from sio.tasks.prompts import Prompt
from sio.tasks.questions import Question
from sio.tasks.spec import Task

Seen = TypeVar("Seen", bound=Hashable)


def check_variants(task: Task, variants: int) -> None:
    if set(task.noise) == {"order"} and variants > math.factorial(task.shots):
        raise UserError(
            f"{task.shots} demonstrations have {math.factorial(task.shots)} order(s), fewer than the "
            f"{variants} variants asked for. Lower --variants or raise --shots."
        )


def distinct_variants(
    data: TaskData, question: Question, count: int, draw: object, as_seen: Callable[[Prompt], Seen]
) -> dict[Seen, tuple[tuple[int, ...], Prompt]]:
    """`count` variants that differ in what the model gets, by what it gets."""
    found: dict[Seen, tuple[tuple[int, ...], Prompt]] = {}
    for order, prompt in islice(draw_variants(data, question, count, draw), 20 * count + 100):
        found.setdefault(as_seen(prompt), (order, prompt))
        if len(found) == count:
            return found
    raise UserError(
        f"{question.place} has only {len(found)} distinct variants, not {count}. "
        "Lower --variants, raise --shots, or add another kind of --noise."
    )


def draw_variants(
    data: TaskData, question: Question, variants: int, draw: object
) -> Iterator[tuple[tuple[int, ...], Prompt]]:
    """Endless orders and their prompts. The first is the demonstrations as drawn, without noise."""
    task = data.task
    check_variants(task, variants)
    chosen = data.demonstration if task.demos else _draw_demonstrations(data, rng_of("demonstrations", draw))

    def text(shown: Question, index: int) -> str:
        return _perturbed(shown, task, rng_of("noise", draw, index, shown.text)) if index else shown.text

    for index, order in enumerate(_orders(len(chosen), "order" in task.noise, rng_of("orders", draw))):
        sources = [chosen[i] for i in order]
        shown = [(text(source, index), source.solution or "") for source in sources]
        yield order, Prompt(task, shown, text(question, index), sources)


def relabelled(prompt: Prompt) -> Prompt | None:
    """The prompt with wrong demonstrations: each takes the next label, or else its neighbour's response."""
    texts, responses = ([pair[side] for pair in prompt.demonstrations] for side in (0, 1))
    wrong = responses[1:] + responses[:1]
    for index, source in enumerate(prompt.sources):
        if source.target in (labels := source.options or prompt.task.labels or ()):
            wrong[index] = labels[(labels.index(source.target) + 1) % len(labels)]
    return (
        None if wrong == responses else prompt._replace(demonstrations=list(zip(texts, wrong, strict=True)))
    )


def _perturbed(question: Question, task: Task, rng: random.Random) -> str:
    options = list(question.options)
    text = add_noise(question.text.removesuffix(listing(options)), task.noise, task.labels or (), rng)
    for name in filter(functions.is_function, task.noise):
        if not isinstance(text := functions.load(name)(text, rng), str):
            raise UserError(f"The perturbation {name} must return text, not {text!r}.")
    if "options" in task.noise:
        rng.shuffle(options)
    return text + listing(options)


def _draw_demonstrations(data: TaskData, rng: random.Random) -> list[Question]:
    """Labels take turns, as in a prompt that someone chose. The question has no say, so nothing leaks."""
    shots = data.task.shots
    strata = [
        rng.sample(stratum, min(shots, len(stratum))) for stratum in rng.sample(data.strata, len(data.strata))
    ]
    chosen = [stratum[turn] for turn in range(shots) for stratum in strata if turn < len(stratum)][:shots]
    rng.shuffle(chosen)
    return chosen


def _orders(shots: int, shuffle: bool, rng: random.Random) -> Iterator[tuple[int, ...]]:
    """No order recurs until all have come. They are drawn, never listed: 64 shots have 10^89."""
    order = list(range(shots))
    total = math.factorial(shots) if shuffle else 1
    seen: set[tuple[int, ...]] = set()
    while True:
        if len(seen) == total:
            seen.clear()
        while tuple(order) in seen:
            rng.shuffle(order)
        seen.add(tuple(order))
        yield tuple(order)
