"""Pseudo-labels and class proportions, on simulated rows whose classes are known."""

import numpy as np
import pytest
from scipy.special import log_softmax

from sio import Task, UserError
from sio.inference.calibration import batch_shift, shift_to
from sio.inference.pseudo_labels import Embeddings, estimated_proportions, pseudo_label

MIXES = [(0.25, 0.25, 0.25, 0.25), (0.1, 0.7, 0.1, 0.1), (0.88, 0.12)]


def simulate(mix, skill=1.0, separation=0.7):
    """A biased model that is right somewhat often, and an encoder in whose space classes lie apart."""
    rng, size = np.random.default_rng(0), len(mix)
    truth, shown = rng.choice(size, 800, p=mix), np.repeat(np.arange(size), 8 // size)
    centres = separation * rng.normal(size=(size, 48))
    rows, names, examples = (
        centres[classes] + rng.normal(size=(len(classes), 48)) for classes in (truth, range(size), shown)
    )
    logits = skill * np.eye(size)[truth] + rng.normal(size=(800, size)) * 0.7 + np.linspace(0, 2, size)
    return truth, log_softmax(logits, 1), Embeddings(rows, names, examples, shown)


@pytest.mark.parametrize("mix", MIXES)
def test_the_mix_and_the_classes_are_found_under_any_skew(mix):
    truth, log_probs, embedded = simulate(mix)
    shares = pseudo_label(log_probs, embedded)
    assert (shares.argmax(1) == truth).mean() > 0.97
    assert estimated_proportions(shares) == pytest.approx(np.bincount(truth) / 800, abs=0.02)


@pytest.mark.parametrize("mix", MIXES)
def test_clusters_of_something_else_do_not_overrule_a_sure_model(mix):
    truth, log_probs, _ = simulate(mix, skill=7)
    _, _, embedded = simulate(mix)
    unrelated = embedded._replace(rows=np.random.default_rng(1).permutation(embedded.rows))
    assert (pseudo_label(log_probs, unrelated).argmax(1) == truth).mean() > 0.95


def test_what_is_known_is_kept():
    truth, log_probs, embedded = simulate((0.5, 0.5), separation=0.2)
    shares = pseudo_label(log_probs, embedded, known={0: 1 - truth[0]}, mix=np.array([0.8, 0.2]))
    assert shares[0, 1 - truth[0]] == 1 and shares.mean(0) == pytest.approx([0.8, 0.2], abs=0.01)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_rows_that_are_all_alike_give_numbers(rows):
    same = np.ones((rows, 8))
    embedded = Embeddings(same, np.ones((3, 8)), same[:0], np.zeros(0, int))
    assert pseudo_label(np.zeros((rows, 3)), embedded, same).sum(1) == pytest.approx(1)


@pytest.mark.parametrize("mix", MIXES[1:])
@pytest.mark.parametrize("confidence", [0.1, 1, 10])
def test_a_shift_gives_the_mix_however_sure_the_model_is(mix, confidence):
    truth, log_probs, _ = simulate(mix, skill=2)
    log_probs, mix = confidence * log_probs, np.array(mix)
    ours, batch = ((log_probs + shift(log_probs, mix)).argmax(1) for shift in (shift_to, batch_shift))
    assert np.bincount(ours) / 800 == pytest.approx(mix, abs=0.01)
    assert (ours == truth).mean() > max(0.93, (batch == truth).mean() - 0.015)


@pytest.mark.parametrize(
    ("typed", "shares"),
    [
        ("even", [1 / 3] * 3),
        ("Spam=70%", [0.15, 0.7, 0.15]),
        (" ham = 0.5 , spam=0.25; a, b=0.25,", [0.5, 0.25, 0.25]),
        ({"ham": 6, "spam": 3, "a, b": 1}, [0.6, 0.3, 0.1]),
        ("ham=100%", [1, 0, 0]),
    ],
)
def test_a_mix_as_it_is_typed(typed, shares):
    task = Task.of(labels=["ham", "spam", "a, b"], class_mix=typed)
    assert task.replace(shots=1).shares == task.shares == pytest.approx(shares, abs=1e-3)
    assert min(task.shares) > 0


@pytest.mark.parametrize(
    "typed",
    ["", "0.7,0.3", "ham", "ham=-1", "ham=nan", "ham=70", "ham=0,spam=0", "ham=1,HAM=2", "ham=0,5", [1, 2]],
)
def test_a_mix_that_cannot_be_meant(typed):
    with pytest.raises(UserError, match=r"class.mix"):
        _ = Task.of(labels=["ham", "spam"], class_mix=typed).shares
