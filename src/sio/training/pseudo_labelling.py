"""Labels for a choice task's unlabelled rows, and which of those rows are trained on."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from sio.backends.local import LocalModel
from sio.data.class_proportions import describe_proportions
from sio.data.dataset import TaskData
from sio.data.invalid_rows import first_few
from sio.inference.pseudo_labels import Embeddings, estimated_proportions, pseudo_label
from sio.model.packed.prefix_tree import TokenIds, shared_length
from sio.model.packed.scoring import score_with_states
from sio.model.prompt_encoder import PromptEncoder
from sio.prompts.question import Question, sample
from sio.storage.run import PseudoLabels
from sio.support import processes
from sio.support.errors import InvalidRow
from sio.support.progress import bar, log
from sio.training.recipe import Recipe

_TAUGHT, _MOST_OF_A_CLASS = 0.65, 0.9
"""The share of the rows that is trained on, the surest of each class first."""
_SPARE_EXAMPLES = 128


def pool_of(data: TaskData, recipe: Recipe) -> list[Question]:
    """The training rows that are sorted. Those with a target come first."""
    return sorted(data.train, key=lambda question: question.target is None)[: recipe.teacher.rows]


def sort(prompt_encoder: PromptEncoder, recipe: Recipe, model: LocalModel) -> PseudoLabels:
    """Validation rows are sorted too, to check the model by, and their targets are not read."""
    data, labels = prompt_encoder.data, prompt_encoder.data.task.labels or ()
    shown = data.shown(("teacher", recipe.seed))
    spare = sample((own for own in data.demonstration if own not in shown), _SPARE_EXAMPLES, recipe.seed)
    rows = [*pool_of(data, recipe), *spare, *(replace(own, target=None) for own in data.validation)]
    rows, log_probs, states = _read(prompt_encoder, rows, recipe, model)
    known = {number: labels.index(own.target) for number, own in enumerate(rows) if own.target is not None}
    found: list[PseudoLabels] = []

    def work_out() -> None:
        texts, examples = [own.text for own in rows], [*shown, *(rows[number] for number in known)]
        embedded = Embeddings.of(recipe.teacher.encoder, texts, labels, examples, str(model.device))
        mix = None if data.task.shares is None else np.array(data.task.shares)
        shares = pseudo_label(log_probs, embedded, states, known, mix)
        by_key = {row.key: (labels[own.argmax()], own.max()) for row, own in zip(rows, shares, strict=True)}
        found.append(
            PseudoLabels(rows=by_key, mix=(estimated_proportions(shares) if mix is None else mix).tolist())
        )

    processes.on_main(work_out)
    return processes.gather(found)[0]


def with_labels(data: TaskData, recipe: Recipe, found: PseudoLabels) -> TaskData:
    """A class gets rows by the root of its share, so that a rare one is still learnt."""
    labels, pool = data.task.labels or (), [own for own in pool_of(data, recipe) if own.key in found.rows]
    mix = describe_proportions(labels, found.mix)
    log.info("Class mix, as given: %s." if data.task.shares else "Class mix, estimated: %s.", mix)
    by_label: dict[str, list[Question]] = {label: [] for label in labels}
    for question in sorted(pool, key=lambda own: (own.target is None, -found.rows[own.key][1])):
        by_label[found.rows[question.key][0]].append(question)
    if empty := [label for label, own in by_label.items() if not own]:
        log.warning(
            f"No row was taken to be {first_few(empty, ', ')}. If some are, give --class-mix, or label a few."
        )
    roots, train = sum(len(own) ** 0.5 for own in by_label.values()), []
    for label, own in by_label.items():
        share = min(_TAUGHT * len(pool) * len(own) ** 0.5 / roots, _MOST_OF_A_CLASS * len(own))
        count = max(math.ceil(share), sum(question.target is not None for question in own))
        solution = data.answer_kind.response(label)
        train += [replace(question, target=label, solution=solution) for question in own[:count]]
    log.info("Training on the surest %d of %d rows.", len(train), len(pool))
    return replace(data, train=train)


def _read(
    prompt_encoder: PromptEncoder, questions: Sequence[Question], recipe: Recipe, model: LocalModel
) -> tuple[list[Question], np.ndarray, np.ndarray]:
    """Those that fit the context, with their labels' log-probs and last hidden states, under one prompt."""
    prompts: dict[Question, TokenIds] = {}
    for question in questions:
        with suppress(InvalidRow):
            prompts[question] = prompt_encoder.tokenize_question(question, 1, 0, "teacher", recipe.seed).ids[
                0
            ]
    starts, read = _starts(prompt_encoder.labels), []
    own = processes.shard(sorted(set(prompts.values())))
    with bar("Reading rows", len(own)) as advance:
        cases = [(prompt, starts) for prompt in own]
        for (prompt, _), scores, state in (
            score_with_states(model.policy, cases, recipe.memory.batch_tokens) if own else ()
        ):
            read.append((prompt, (scores.double().numpy(), state.float().cpu().double().numpy())))
            advance(1)
    by_prompt = dict(processes.gather(read))
    log_probs, states = map(np.stack, zip(*(by_prompt[prompt] for prompt in prompts.values()), strict=True))
    return list(prompts), log_softmax(log_probs, 1), states


def _starts(labels: Sequence[TokenIds]) -> tuple[TokenIds, ...]:
    """Each label up to the token that tells it from all the others. The rest costs much and says little."""
    return tuple(
        own[: 1 + max(shared_length(own, other) for other in labels if other != own)] for own in labels
    )
