"""This module gives a choice task's unlabelled rows pseudo-labels, and picks the rows to train on."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from sio.backends.local import LocalModel
from sio.data.class_proportions import describe_proportions
from sio.data.invalid_rows import first_few
from sio.data.task_data import TaskData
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

_TRAINED_SHARE = 0.65
"""The share of the pool that is trained on."""
_MAX_SHARE_OF_CLASS = 0.9
_MAX_SPARE_EXAMPLES = 128
"""Demonstrations that are not in the prompt still serve as labelled examples, up to this many."""


def pool_of(data: TaskData, recipe: Recipe) -> list[Question]:
    """The training rows that get a pseudo-label. Those with a target come first."""
    return sorted(data.train, key=lambda question: question.target is None)[: recipe.teacher.rows]


def assign_pseudo_labels(prompt_encoder: PromptEncoder, recipe: Recipe, model: LocalModel) -> PseudoLabels:
    """Validation rows get pseudo-labels too, to check the model against. Their targets are not read."""
    data = prompt_encoder.data
    labels = data.task.labels or ()
    in_prompt = data.shown(("teacher", recipe.seed))
    not_in_prompt = (question for question in data.demonstration if question not in in_prompt)
    candidates = [
        *pool_of(data, recipe),
        *sample(not_in_prompt, _MAX_SPARE_EXAMPLES, recipe.seed),
        *(replace(question, target=None) for question in data.validation),
    ]
    rows, log_probs, states = _score_rows(prompt_encoder, candidates, recipe, model)
    known = {index: labels.index(row.target) for index, row in enumerate(rows) if row.target is not None}
    result: list[PseudoLabels] = []

    def cluster() -> None:
        texts = [row.text for row in rows]
        examples = [*in_prompt, *(rows[index] for index in known)]
        embeddings = Embeddings.of(recipe.teacher.encoder, texts, labels, examples, str(model.device))
        proportions = None if data.task.shares is None else np.array(data.task.shares)
        probabilities = pseudo_label(log_probs, embeddings, states, known, proportions)
        if proportions is None:
            proportions = estimated_proportions(probabilities)
        by_key = {
            row.key: (labels[by_label.argmax()], by_label.max())
            for row, by_label in zip(rows, probabilities, strict=True)
        }
        result.append(PseudoLabels(rows=by_key, mix=proportions.tolist()))

    processes.on_main(cluster)
    return processes.gather(result)[0]


def with_pseudo_labels(data: TaskData, recipe: Recipe, pseudo_labels: PseudoLabels) -> TaskData:
    """The task, with the most confident rows of each class as its training split.

    A class gets rows in proportion to the square root of its size, so that a rare one is still learnt.
    """
    labels = data.task.labels or ()
    origin = "as given" if data.task.shares else "estimated"
    log.info("Class proportions, %s: %s.", origin, describe_proportions(labels, pseudo_labels.mix))

    def rank(question: Question) -> tuple[bool, float]:
        _, confidence = pseudo_labels.rows[question.key]
        return question.target is None, -confidence

    pool = [question for question in pool_of(data, recipe) if question.key in pseudo_labels.rows]
    by_label: dict[str, list[Question]] = {label: [] for label in labels}
    for question in sorted(pool, key=rank):
        label, _ = pseudo_labels.rows[question.key]
        by_label[label].append(question)
    if empty := [label for label, members in by_label.items() if not members]:
        log.warning(
            f"No row got the pseudo-label {first_few(empty, ', ')}. If some rows should have, "
            "give --class-mix, or label a few."
        )

    sum_of_roots = sum(len(members) ** 0.5 for members in by_label.values())
    train = []
    for label, members in by_label.items():
        quota = _TRAINED_SHARE * len(pool) * len(members) ** 0.5 / sum_of_roots
        quota = min(quota, _MAX_SHARE_OF_CLASS * len(members))
        labelled = sum(question.target is not None for question in members)
        solution = data.answer_kind.response(label)
        for question in members[: max(math.ceil(quota), labelled)]:
            train.append(replace(question, target=label, solution=solution))
    log.info("Training on the %d most confident of %d rows.", len(train), len(pool))
    return replace(data, train=train)


def _score_rows(
    prompt_encoder: PromptEncoder, questions: Sequence[Question], recipe: Recipe, model: LocalModel
) -> tuple[list[Question], np.ndarray, np.ndarray]:
    """Returns the questions that fit the context, their labels' log-probs and their last hidden states."""
    prompts: dict[Question, TokenIds] = {}
    for question in questions:
        with suppress(InvalidRow):
            tokenized = prompt_encoder.tokenize_question(question, 1, 0, "teacher", recipe.seed)
            prompts[question] = tokenized.ids[0]
    prefixes = _distinguishing_prefixes(prompt_encoder.labels)
    cases = [(prompt, prefixes) for prompt in processes.shard(sorted(set(prompts.values())))]
    scored = []
    with bar("Scoring rows", len(cases)) as advance:
        if cases:
            for (prompt, _), scores, state in score_with_states(
                model.policy, cases, recipe.memory.batch_tokens
            ):
                scored.append((prompt, (scores.double().numpy(), state.float().cpu().double().numpy())))
                advance(1)
    by_prompt = dict(processes.gather(scored))
    log_probs, states = zip(*(by_prompt[prompt] for prompt in prompts.values()), strict=True)
    return list(prompts), log_softmax(np.stack(log_probs), 1), np.stack(states)


def _distinguishing_prefixes(labels: Sequence[TokenIds]) -> tuple[TokenIds, ...]:
    """Each label up to the token that tells it from all the others. The rest costs much and says little."""
    prefixes = []
    for label in labels:
        longest_shared = max(shared_length(label, other) for other in labels if other != label)
        prefixes.append(label[: longest_shared + 1])
    return tuple(prefixes)
