import logging

import pytest

import sio
from sio.training.resolve import resolve


@pytest.fixture
def messages(caplog, reviews):
    def resolve_and_read(name, settings, **task):
        with caplog.at_level(logging.INFO, "sio"):
            resolve(name, None, sio.Task(data=reviews, **task), {"model": "any"}, settings)
        return caplog.text

    return resolve_and_read


def test_the_recipe_and_the_terms_in_effect_are_announced(messages):
    text = messages(None, {"objective.di": 0.5})
    assert "Recipe: classification." in text and "Objective: 1 sft + 0.5 di." in text


def test_a_reward_recipe_without_labels_says_what_it_trains_on(messages):
    assert "the recipe gspo trains on 0.1 off_label + 2 calibrated_di" in messages(
        "gspo", {"use_labels": False}
    )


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
def test_each_setting_with_no_effect_is_named(messages, name, settings, task):
    text = messages(name, settings | {"objective.si": 2, "optimizer.learning_rate": 0.1}, **task)
    assert text.count("has no effect") == len(settings) and all(
        f"{key} has no effect" in text for key in settings
    )


@pytest.mark.parametrize("name", [None, "sio", "sft", "gspo", "labelled", "unlabelled"])
def test_a_shipped_recipe_draws_no_warning(messages, name):
    assert "WARNING" not in messages(name, {})
