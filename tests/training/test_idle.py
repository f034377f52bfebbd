import logging

import pytest

import sio
from sio.training.resolve import resolve


@pytest.fixture
def said(caplog, reviews):
    def messages(name, settings, **task):
        with caplog.at_level(logging.INFO, "sio"):
            resolve(name, None, sio.Task(data=reviews, **task), {"model": "any"}, settings)
        return caplog.text

    return messages


def test_a_setting_that_switches_the_recipe_says_so(said):
    text = said(None, {"objective.di": 0})
    assert "Setting di selects the recipe sio" in text and "in place of labelled" in text
    assert "Objective: 1 gspo + 3 si + 5e-06 l2 + 0.1 off_label." in text


def test_a_reward_recipe_without_labels_says_what_it_trains_on(said):
    assert "the recipe gspo trains on 0.1 off_label + 2 calibrated_di" in said("gspo", {"use_labels": False})


@pytest.mark.parametrize(
    ("name", "settings", "task"),
    [
        ("labelled", {"objective.clip_low": 0.1, "objective.weights": "reward_aligned"}, {}),
        ("labelled", {"rollout.gold_share": 0.5, "objective.off_label": 1, "rollout.accuracy_reward": 2}, {}),
        ("sio", {"rollout.samples": 3, "validation.temperature": 1, "objective.clip_high": 0.1}, {}),
        ("sio", {"rollout.field_reward": 1}, {"kind": "generation"}),
        ("sio", {"objective.calibrated_di": 1, "objective.extra": 2}, {"kind": "generation"}),
        ("unlabelled", {"objective.gspo": 2, "objective.l2": 1, "adapter.value_head": True}, {}),
    ],
)
def test_each_setting_with_no_effect_is_named(said, name, settings, task):
    text = said(name, settings | {"objective.si": 2, "optimizer.learning_rate": 0.1}, **task)
    assert text.count("has no effect") == len(settings) and all(
        f"{key} has no effect" in text for key in settings
    )


@pytest.mark.parametrize("name", [None, "sio", "sft", "gspo", "labelled", "unlabelled"])
def test_a_shipped_recipe_draws_no_warning(said, name):
    assert "WARNING" not in said(name, {})
