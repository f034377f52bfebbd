import json
import sys

import pytest

import sio
from sio.storage.run import Run
from sio.support.settings import merge
from sio.training.recipe import read_recipe, shipped
from sio.training.resolve import resolve

from conftest import QUICK, log, write_rows


def resolved(name, data, settings=(), **task):
    return resolve(name, None, sio.Task(data=data, **task), {"model": "any"}, dict(settings))[0]


@pytest.mark.parametrize("name", sorted(path.stem for path in shipped("sio").parent.glob("*.toml")))
def test_every_shipped_recipe_keeps_its_own_settings(name, sums, reviews, tmp_path):
    task, data = (None, reviews) if name in ("unlabelled", "sorted") else ("gsm8k", sums)
    if name == "self-taught":
        rows = ({"question": f"{n}?", "passages": ["a b", "c d"], "answer": "b"} for n in range(60))
        task, data = sio.Task(reorder="passages", answer="span"), write_rows(tmp_path / "rows.jsonl", rows)
    recipe, _ = resolve(name, task, sio.Task(data=data), {"model": "any"})
    fields = recipe.model_dump(mode="json")
    own = {
        key: value for key, value in read_recipe(name).items() if key not in ("model", "tasks", "reproduce")
    }
    assert merge(fields, own) == fields


@pytest.mark.parametrize(
    ("settings", "task", "wanted"),
    [
        ({}, {}, "labelled"),
        ({"objective.si": 5, "optimizer.epochs": 2}, {}, "labelled"),
        ({"use_labels": False}, {}, "sorted"),
        ({"use_labels": False, "objective.calibrated_di": 1}, {}, "unlabelled"),
        ({}, {"kind": "generation"}, "sio"),
        ({"objective.di": 0, "objective.si": 0}, {}, "sio"),
        ({"objective.calibrated_di": 1}, {}, "sio"),
        ({"rollout.gold_share": 0.5}, {}, "sio"),
        ({"use_labels": False, "objective.di": 1}, {}, "sio"),
    ],
)
def test_the_default_recipe_suits_the_task_and_the_settings(reviews, settings, task, wanted):
    assert resolved(None, reviews, settings, **task) == resolved(wanted, reviews, settings, **task)


@pytest.mark.parametrize(
    ("name", "settings", "task", "option"),
    [
        ("sio", {"objective.worst_order": True}, {}, "worst_order"),
        (None, {"objective.sharpen": 2}, {}, "sharpen"),
        ("sft", {"objective.forward_kl": True}, {}, "forward_kl"),
        ("unlabelled", {}, {"kind": "generation"}, "moving_reference"),
    ],
)
def test_an_option_of_a_term_that_is_off_is_refused(reviews, name, settings, task, option):
    with pytest.raises(sio.UserError, match=f"objective.{option} would have no effect"):
        resolved(name, reviews, settings, **task)


def test_a_default_recipes_own_options_do_not_stop_its_term_being_turned_off(reviews):
    recipe = resolved(None, reviews, {"use_labels": False, "objective.calibrated_di": 0})
    assert recipe.objective.model_dump()["calibrated_di"] == 0


def test_questions_with_options_of_their_own_get_the_papers_objective(tmp_path):
    rows = [{"question": f"{n}?", "choices": [f"{n}", f"{n + 1}"], "answer": "A"} for n in range(100)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    assert resolved(None, data, shots=2) == resolved("sio", data, shots=2)


def test_a_users_recipe_builds_on_the_papers_objective_unless_it_extends_another(reviews, tmp_path):
    for text, wanted in {"": "sio", 'extends = "labelled"': "labelled"}.items():
        (tmp_path / "mine.toml").write_text(text)
        assert resolved(tmp_path / "mine.toml", reviews) == resolved(wanted, reviews)


def test_a_file_that_shares_a_recipes_name_is_not_taken_for_it(reviews, tmp_path, monkeypatch):
    wanted = resolved(None, reviews), read_recipe("paper-qwen3-4b")
    monkeypatch.chdir(tmp_path)
    for name in ("labelled", "sft-si", "paper"):
        (tmp_path / name).write_text("text,label")
    assert (resolved(None, reviews), read_recipe("paper-qwen3-4b")) == wanted


def test_a_run_from_before_the_default_recipes_resumes_under_the_papers_objective(base, reviews, tmp_path):
    options = {"data": reviews, "shots": 3, "settings": QUICK, "out": tmp_path}
    run = sio.train(base, recipe="sio", **options)
    with pytest.raises(sio.UserError, match="holds another run"):
        sio.train(base, **options)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["defaults"]
    for added in ("sft", "worst_order", "forward_kl", "sharpen", "moving_reference"):
        del manifest["recipe"]["objective"][added]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    (tmp_path / "report.html").unlink()
    assert sio.train(base, **options) == run


@pytest.fixture
def slots(tmp_path):
    rows = ({"text": f"to {n}", "stops": ["a", "b"], "slots": f'{{"city": "{n}"}}'} for n in range(100))
    return {"data": write_rows(tmp_path / "rows.jsonl", rows), "input": "text", "target": "slots"}


@pytest.mark.parametrize(
    ("settings", "task", "wanted"),
    [
        ({}, {}, "extraction"),
        ({}, {"reorder": "stops"}, "focused"),
        ({"rollout.temperatures": [0.5, 1]}, {"reorder": "stops"}, "focused"),
        ({"rollout.temperatures": [0.5, 1]}, {}, "sio"),
        ({}, {"thinking": True}, "sio"),
        ({}, {"thinking": True, "reorder": "stops"}, "sio"),
        ({"use_labels": False}, {}, "sio"),
        ({"rollout.samples": 2}, {}, "sio"),
        ({"rollout.field_reward": 1}, {}, "sio"),
    ],
)
def test_json_is_fine_tuned_unless_the_model_thinks_or_must_sample(slots, settings, task, wanted):
    options = slots | task | {"settings": settings}
    assert resolved(None, **options) == resolved(wanted, **options)


@pytest.mark.parametrize(
    ("name", "thinking", "warns"), [("sft", True, True), ("sft", False, False), (None, True, False)]
)
def test_fine_tuning_a_model_that_thinks_warns(slots, caplog, name, thinking, warns):
    resolved(name, **slots, thinking=thinking)
    assert ("may stop thinking" in caplog.text) == warns


def test_gold_responses_with_a_thought_draw_no_such_warning(tmp_path, caplog):
    rows = ({"question": f"{n} + 1?", "answer": f"<think>One more.</think>#### {n + 1}"} for n in range(60))
    assert resolved("sft", write_rows(tmp_path / "rows.jsonl", rows), thinking=True).objective.needs("gold")
    assert "may stop thinking" not in caplog.text


def test_a_half_done_json_run_of_the_release_resumes_under_the_papers_objective(
    base, slots, tmp_path, interrupt, monkeypatch
):
    settings = {"rollout.iterations": 2, "rollout.questions": 2, "validation.questions": 2}
    options = slots | {"shots": 2, "settings": settings, "out": tmp_path / "run"}
    with monkeypatch.context() as released, pytest.raises(KeyboardInterrupt):
        released.setattr(sys.modules["sio.commands.train"], "EDITION", 2)
        interrupt(2)
        sio.train(base, **options)
    run = Run(sio.train(base, **options).folder)
    assert (run.summary().completed, run.manifest.defaults) == (2, 2)
    assert all("gspo" in line for line in log(run.folder, "step"))
