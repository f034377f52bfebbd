"""Sorting unlabelled rows into their classes, which also says how the classes are mixed.

A small model's vote is weak, and a few examples are too. But rows of a class lie together, in a sentence
encoder's space and in the model's own states. So the two hints start a Gaussian mixture, and stay on as a
prior while EM fits it, class shares included. docs/method.md has the steps.
"""

import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_softmax, softmax

from sio.inference.calibration import centred, matching, spread
from sio.prompts.question import Question

# Tuned on AG News, SST-2 and CLINC, each even and skewed.
_ROUNDS, _DIMENSIONS = 25, 32
_STATES = 0.8
"""The scale of the model's states, where the encoder's is 1."""
_SHRINKAGE, _TEMPERATURE = 0.3, 2.2
_LIKENESS, _VOTE, _KEPT = 2.0, 0.7, 0.35
"""The two hints' weights at the start, and the share of that which stays."""
_NAME = 3.0
"""How many examples a label's name is worth, if the examples bear it out."""
_OUTLIERS = 0.03
"""The share of rows whose place says nothing. So no cluster overrules a model that is sure."""


class Embeddings(NamedTuple):
    """By a sentence encoder."""

    rows: np.ndarray
    names: np.ndarray  # of the labels
    examples: np.ndarray
    classes: np.ndarray  # of the examples

    @classmethod
    def of(
        cls,
        encoder: str,
        rows: Sequence[str],
        labels: Sequence[str],
        examples: Sequence[Question],
        device: str,
    ) -> Self | None:
        from sio.model.sentence_encoder import embed  # which imports torch

        # A template's opening says nothing, and may fill all that the encoder reads.
        opening = commonprefix(list(rows)).rpartition(" ")[0]  # noqa: RUF071
        texts = [text.removeprefix(opening) for text in (*rows, *(own.text for own in examples))]
        names = [re.sub(r"[_-]+", " ", label) for label in labels]
        if (vectors := embed(encoder, [*texts[: len(rows)], *names, *texts[len(rows) :]], device)) is None:
            return None
        found = np.split(vectors, [len(rows), len(rows) + len(names)])
        return cls(
            found[0], found[1], found[2], np.array([labels.index(own.target) for own in examples], int)
        )


def pseudo_label(
    log_probs: np.ndarray,
    embedded: Embeddings | None = None,
    states: np.ndarray | None = None,
    known: Mapping[int, int] | None = None,
    mix: np.ndarray | None = None,
) -> np.ndarray:
    """Each row's probability of each class, from the model's `log_probs`, [rows, classes].

    `known` is the class of some of the rows, by number. `mix` is estimated unless it is given.
    """
    count, classes = log_probs.shape
    vote = centred(log_probs)
    hints = _VOTE * vote + (0 if embedded is None else _LIKENESS * _likeness(embedded))
    # A model whose log-probs spread widely has understood the task, and keeps more of its say.
    prior = _KEPT * hints + 0.5 * min(1, vote.var() / 4) * vote
    size = max(1, min(max(_DIMENSIONS, classes), count // 8))
    views = [] if embedded is None else [_principal(embedded.rows, size)]
    views += [] if states is None else [_STATES * _principal(states, size)]

    def settled(logits: np.ndarray) -> np.ndarray:
        shares = softmax(logits if mix is None else logits + matching(logits, mix, 30), 1)
        for row, own in (known or {}).items():
            shares[row] = np.arange(classes) == own
        return shares

    shares = settled(hints)
    if not views:
        return shares
    places = np.hstack(views)
    for _ in range(_ROUNDS):
        # What the hints give every class alike is bias. Their mean over rows would hold the skew too.
        bias = _means(shares, prior).mean(0)
        shares = settled(_by_place(places, shares) + prior - bias)
    return shares


def estimated_proportions(shares: np.ndarray) -> np.ndarray:
    """Half a row is added to each class, so that none is ruled out."""
    counts = np.bincount(shares.argmax(1), minlength=shares.shape[1]) + 0.5
    return counts / counts.sum()


def _likeness(embedded: Embeddings) -> np.ndarray:
    """Of each row to each class's examples and name, in standard deviations."""
    rows, names, examples = (_unit(own - embedded.rows.mean(0)) for own in embedded[:3])
    names, members = _unit(names - names.mean(0)), np.eye(len(names))[embedded.classes]
    weight = _NAME
    if len(examples):  # a name such as "B" or "ENTY" may say nothing
        by_name = examples @ names.T
        lead = (members * (by_name - by_name.mean(1, keepdims=True))).sum(1).mean()
        weight *= np.clip(2 * lead / spread(rows @ names.T), 0.05, 1)
    sizes = members.sum(0) + weight
    prototypes = (members.T @ examples + weight * names) / sizes[:, None]
    scores = rows @ prototypes.T
    usual = scores.mean(0)
    if members.any(0).all():  # unlike the rows, the examples can be weighed class by class
        usual = (usual + _means(members, examples @ prototypes.T - members / sizes).mean(0)) / 2
    return (scores - usual) / spread(scores)


def _by_place(places: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """One round of EM, with one covariance for all classes. Returns log-probs."""
    count, classes = shares.shape
    sizes, means = shares.sum(0), _means(shares, places)
    within = (places.T @ places - (sizes[:, None] * means).T @ means) / count
    within = (1 - _SHRINKAGE) * within + (_SHRINKAGE * within.diagonal().mean() + 1e-9) * np.eye(len(within))
    means *= (sizes / (sizes + 1))[:, None]
    directions = np.linalg.solve(within, means.T)
    closeness = places @ directions - (means * directions.T).sum(1) / 2
    fitted = log_softmax(closeness / _TEMPERATURE + np.log(sizes + 0.03 * count / classes), 1)
    return np.logaddexp(fitted, np.log(_OUTLIERS * (sizes + 1e-9) / count))


def _principal(vectors: np.ndarray, size: int) -> np.ndarray:
    """Their first components, with a total variance of 1."""
    vectors = _unit(vectors - vectors.mean(0))
    left, strengths, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    components = left[:, :size] * strengths[:size]
    return components / max(np.sqrt(components.var(0).sum()), 1e-9)


def _means(shares: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Of each class."""
    return shares.T @ values / (shares.sum(0)[:, None] + 1e-9)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
