"""A question's variants: the same demonstrations in other orders, with case or space noise (Section 3.2)."""

import math
import random
from collections.abc import Iterator

from sio.errors import UserError
from sio.seeds import rng_of
from sio.tasks.dataset import TaskData
from sio.tasks.noise import add_noise
from sio.tasks.prompts import Prompt
from sio.tasks.questions import Question
from sio.tasks.spec import Task


def check_variants(task: Task, variants: int) -> None:
    if set(task.noise) == {"order"} and variants > math.factorial(task.shots):
        raise UserError(
            f"{task.shots} demonstrations have {math.factorial(task.shots)} order(s), fewer than the "
            f"{variants} variants asked for. Lower --variants or raise --shots."
        )


def draw_variants(
    data: TaskData, question: Question, variants: int, draw: object
) -> Iterator[tuple[tuple[int, ...], Prompt]]:
    """Endless orders and their prompts. The first is the demonstrations as drawn, without noise."""
    task = data.task
    check_variants(task, variants)
    chosen = data.demonstration if task.demos else _draw_demonstrations(data, rng_of("demonstrations", draw))

    def noisy(text: str, index: int) -> str:
        return (
            add_noise(text, task.noise, task.labels or (), rng_of("noise", draw, index, text))
            if index
            else text
        )

    for index, order in enumerate(_orders(len(chosen), "order" in task.noise, rng_of("orders", draw))):
        shown = [(noisy(chosen[i].text, index), chosen[i].solution or "") for i in order]
        yield order, Prompt(task, shown, noisy(question.text, index))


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
