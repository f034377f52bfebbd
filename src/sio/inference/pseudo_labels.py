"""Assigns pseudo-labels to unlabelled rows, which also estimates the class proportions.

There are two weak hints about a row's class: the model's prediction, and the row's similarity to a few
examples and to the labels' names. But rows of one class also lie close together, both in a sentence encoder's
space and in the model's hidden states. So the hints initialise a Gaussian mixture, and remain as a prior
while expectation-maximisation (EM) fits it, class proportions included. docs/method.md has the steps.

A row's *responsibilities* are its probabilities of belonging to each class.
"""

import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import NamedTuple, Self

import numpy as np
import scipy  # it loads each submodule on first use, which keeps the start quick

from sio.inference.calibration import centred, matching, spread
from sio.prompts.question import Question

# These were tuned on AG News, SST-2 and CLINC, each with even and with skewed classes.
_EM_ROUNDS = 25
_SINKHORN_ROUNDS = 30
_DIMENSIONS = 32
_MIN_ROWS_PER_DIMENSION = 8
_HIDDEN_STATE_SCALE = 0.8
"""The scale of the model's hidden states among the features, where the encoder's vectors have 1."""
_COVARIANCE_SHRINKAGE = 0.3
_CLUSTER_TEMPERATURE = 2.2
_CLASS_SIZE_SMOOTHING = 0.03
"""This share of the rows is spread evenly over the classes, so that none dies out."""
_OUTLIER_SHARE = 0.03
"""The share of rows whose features say nothing. It keeps clustering from overriding a confident model."""
_SIMILARITY_WEIGHT = 2.0
_PREDICTION_WEIGHT = 0.7
_HINT_SHARE_IN_PRIOR = 0.35
_CONFIDENT_PREDICTION_WEIGHT = 0.5
"""The extra weight in the prior of a model whose log-probs vary by `_CONFIDENT_VARIANCE` or more."""
_CONFIDENT_VARIANCE = 4
_NAME_WEIGHT = 3.0
"""How many examples a label's name is worth, if the examples bear it out."""
_MIN_NAME_TRUST = 0.05
_EPSILON = 1e-9


class Embeddings(NamedTuple):
    """A sentence encoder's vectors for the rows, the labels' names and the labelled examples."""

    rows: np.ndarray  # [rows, dimensions]
    names: np.ndarray  # [classes, dimensions]
    examples: np.ndarray  # [examples, dimensions]
    example_classes: np.ndarray  # [examples]

    @classmethod
    def of(
        cls,
        encoder: str,
        rows: Sequence[str],
        labels: Sequence[str],
        examples: Sequence[Question],
        device: str,
    ) -> Self | None:
        """Embeds them with the encoder of this name. Returns None if the name is "none"."""
        from sio.model.sentence_encoder import embed  # which imports torch

        # What all rows open with says nothing about their class, and may fill all that the encoder reads.
        opening = commonprefix(list(rows)).rpartition(" ")[0]  # noqa: RUF071
        row_texts = [text.removeprefix(opening) for text in rows]
        names = [re.sub(r"[_-]+", " ", label) for label in labels]
        example_texts = [example.text.removeprefix(opening) for example in examples]
        vectors = embed(encoder, [*row_texts, *names, *example_texts], device)
        if vectors is None:
            return None
        row_vectors, name_vectors, example_vectors = np.split(vectors, [len(rows), len(rows) + len(names)])
        example_classes = np.array([labels.index(example.target) for example in examples], int)
        return cls(row_vectors, name_vectors, example_vectors, example_classes)


def pseudo_label(
    log_probs: np.ndarray,
    embedded: Embeddings | None = None,
    states: np.ndarray | None = None,
    known: Mapping[int, int] | None = None,
    mix: np.ndarray | None = None,
) -> np.ndarray:
    """Returns each row's probability of each class, [rows, classes].

    Args:
        log_probs: [rows, classes], the model's log-probability of each label.
        embedded: The sentence encoder's vectors, if there is an encoder.
        states: [rows, H], the model's hidden state at the end of each row's prompt, if it is local.
        known: The class of each row that has a label, by the row's index.
        mix: [classes], the class proportions. They are estimated unless they are given.
    """
    row_count, class_count = log_probs.shape
    predictions = centred(log_probs)
    hints = _PREDICTION_WEIGHT * predictions
    if embedded is not None:
        hints = hints + _SIMILARITY_WEIGHT * _class_similarities(embedded)
    # A model whose log-probs vary widely has understood the task, so its predictions count for more.
    confidence = min(1, predictions.var() / _CONFIDENT_VARIANCE)
    prior = _HINT_SHARE_IN_PRIOR * hints + _CONFIDENT_PREDICTION_WEIGHT * confidence * predictions

    dimensions = max(1, min(max(_DIMENSIONS, class_count), row_count // _MIN_ROWS_PER_DIMENSION))
    feature_sets = []
    if embedded is not None:
        feature_sets.append(_principal_components(embedded.rows, dimensions))
    if states is not None:
        feature_sets.append(_HIDDEN_STATE_SCALE * _principal_components(states, dimensions))

    responsibilities = _constrained_softmax(hints, known or {}, mix)
    if not feature_sets:
        return responsibilities
    features = np.hstack(feature_sets)
    for _ in range(_EM_ROUNDS):
        # What the prior gives a label in every class alike is bias. A mean over rows would hold the skew too.
        bias = _class_means(responsibilities, prior).mean(0)
        logits = _cluster_log_probs(features, responsibilities) + prior - bias
        responsibilities = _constrained_softmax(logits, known or {}, mix)
    return responsibilities


def estimated_proportions(responsibilities: np.ndarray) -> np.ndarray:
    """Returns the share of rows in each class. Half a row is added to each, so that none is ruled out."""
    counts = np.bincount(responsibilities.argmax(1), minlength=responsibilities.shape[1]) + 0.5
    return counts / counts.sum()


def _constrained_softmax(logits: np.ndarray, known: Mapping[int, int], mix: np.ndarray | None) -> np.ndarray:
    """Turns logits into responsibilities that respect the known labels and any given class proportions."""
    if mix is not None:
        logits = logits + matching(logits, mix, _SINKHORN_ROUNDS)
    responsibilities = scipy.special.softmax(logits, 1)
    for row, known_class in known.items():
        responsibilities[row] = 0
        responsibilities[row, known_class] = 1
    return responsibilities


def _class_similarities(embedded: Embeddings) -> np.ndarray:
    """Returns each row's similarity to each class's prototype, [rows, classes], in standard deviations.

    A prototype is the weighted mean of the class's examples and of its name.
    """
    centre = embedded.rows.mean(0)
    rows = _normalise(embedded.rows - centre)
    examples = _normalise(embedded.examples - centre)
    names = _normalise(embedded.names - centre)
    names = _normalise(names - names.mean(0))
    membership = np.eye(len(names))[embedded.example_classes]  # [examples, classes]

    name_weight = _NAME_WEIGHT
    if len(examples):
        # A name such as "B" says nothing. Names are trusted as far as examples lie nearer their own class's.
        to_names = examples @ names.T
        margin = (membership * (to_names - to_names.mean(1, keepdims=True))).sum(1).mean()
        name_weight *= np.clip(2 * margin / spread(rows @ names.T), _MIN_NAME_TRUST, 1)
    total_weights = membership.sum(0) + name_weight
    prototypes = (membership.T @ examples + name_weight * names) / total_weights[:, None]

    similarities = rows @ prototypes.T
    baseline = similarities.mean(0)
    if membership.any(0).all():
        # The rows' mean is skewed with their classes, but examples can be averaged class by class. Each
        # example's similarity to itself, as a part of its prototype, is taken out.
        example_similarities = examples @ prototypes.T - membership / total_weights
        baseline = (baseline + _class_means(membership, example_similarities).mean(0)) / 2
    return (similarities - baseline) / spread(similarities)


def _cluster_log_probs(features: np.ndarray, responsibilities: np.ndarray) -> np.ndarray:
    """Runs one round of EM, with one covariance for all classes. Returns log-probs, [rows, classes]."""
    row_count, class_count = responsibilities.shape
    class_sizes = responsibilities.sum(0)
    means = _class_means(responsibilities, features)
    covariance = (features.T @ features - (class_sizes[:, None] * means).T @ means) / row_count
    ridge = _COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + _EPSILON
    covariance = (1 - _COVARIANCE_SHRINKAGE) * covariance + ridge * np.eye(len(covariance))
    means *= (class_sizes / (class_sizes + 1))[:, None]  # a small class's mean is drawn towards the centre

    # With a shared covariance, the log-likelihood is linear in the features, as in discriminant analysis.
    directions = np.linalg.solve(covariance, means.T)
    log_likelihoods = features @ directions - (means * directions.T).sum(1) / 2
    log_sizes = np.log(class_sizes + _CLASS_SIZE_SMOOTHING * row_count / class_count)
    log_probs = scipy.special.log_softmax(log_likelihoods / _CLUSTER_TEMPERATURE + log_sizes, 1)
    return np.logaddexp(log_probs, np.log(_OUTLIER_SHARE * (class_sizes + _EPSILON) / row_count))


def _principal_components(vectors: np.ndarray, dimensions: int) -> np.ndarray:
    """Projects the vectors on their first principal components, scaled to a total variance of 1."""
    vectors = _normalise(vectors - vectors.mean(0))
    left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    components = left_vectors[:, :dimensions] * singular_values[:dimensions]
    return components / max(np.sqrt(components.var(0).sum()), _EPSILON)


def _class_means(responsibilities: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Maps [rows, classes] and [rows, columns] to each class's weighted mean, [classes, columns]."""
    return responsibilities.T @ values / (responsibilities.sum(0)[:, None] + _EPSILON)


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(_EPSILON)
