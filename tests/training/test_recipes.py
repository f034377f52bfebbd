import pytest

import sio
from sio.support.settings import merge, unflatten_keys
from sio.training.recipe import read_recipe, shipped
from sio.training.resolve import resolve

import tiny
from conftest import write_rows


def resolved(name, data, settings=(), **task):
    return resolve(name, None, sio.Task(data=data, **task), {"model": "any"}, dict(settings))[0]


@pytest.mark.parametrize("name", sorted(path.stem for path in shipped("sio").parent.glob("*.toml")))
def test_every_shipped_recipe_keeps_its_own_settings(name, sums, reviews, tmp_path):
    task, data = (None, reviews) if name in ("unlabelled", "sorted", "judge") else ("gsm8k", sums)
    if name == "self-taught":
        rows = ({"question": f"{n}?", "passages": ["a b", "c d"], "answer": "b"} for n in range(60))
        task, data = sio.Task(reorder="passages", answer="span"), write_rows(tmp_path / "rows.jsonl", rows)
    recipe, _ = resolve(name, task, sio.Task(data=data), {"model": "any"})
    fields = recipe.model_dump(mode="json")
    listed = {
        key: value for key, value in read_recipe(name).items() if key not in ("model", "tasks", "reproduce")
    }
    assert merge(fields, listed) == fields


@pytest.mark.parametrize(
    ("settings", "task", "wanted"),
    [({}, {}, "classification"), ({"use_labels": False}, {}, "sorted"), ({}, {"kind": "generation"}, "sio")],
)
def test_the_default_recipe_suits_the_task(reviews, settings, task, wanted):
    assert resolved(None, reviews, settings, **task) == resolved(wanted, reviews, settings, **task)


@pytest.mark.parametrize(
    ("solution", "task", "settings", "wanted"),
    [
        ("N + 0 = N. The answer is N.", {"answer": "math"}, {}, "generation"),
        ("Add nothing to get $\\boxed{N}$.", {"answer": "math"}, {}, "generation"),
        ("Word N", {"answer": "text"}, {}, "generation"),
        ("Word N", {"answer": "text", "noise": "order,case"}, {}, "noisy-generation"),
        ("N + 0 = N. The answer is N.", {"answer": "math", "noise": "space"}, {}, "noisy-generation"),
        # Fine-tuning on bare answers would teach the model to skip its steps.
        ("N", {"answer": "math"}, {}, "sio"),
        ("$\\boxed{N}$", {"answer": "math"}, {}, "sio"),
        ("N + 0 = N. The answer is N.", {"answer": "math", "thinking": True}, {}, "sio"),
        ("N + 0 = N. The answer is N.", {"answer": "math"}, {"use_labels": False}, "sio"),
        ("N + 0 = N. The answer is N.", {"answer": "math"}, {"rollout.rewards": len}, "sio"),
    ],
)
def test_generation_is_fine_tuned_only_on_whole_responses(solution, task, settings, wanted):
    rows = [{"question": f"{n}?", "answer": solution.replace("N", str(n))} for n in range(100)]
    assert resolved(None, rows, settings, shots=2, **task) == resolved(
        wanted, rows, settings, shots=2, **task
    )


@pytest.mark.parametrize(
    ("name", "noise", "settings", "weight"),
    [
        ("sio", "order", {}, 100),
        ("sio", "order,case,space", {}, 10),
        ("sio", "case", {"objective.si": 50}, 50),
        ("sio", "case", {"use_labels": False}, 100),
        ("gspo", "case", {}, 0),
        ("small-gsm8k", "case", {}, 100),
    ],
)
def test_spelling_noise_lowers_the_default_weight_of_si_beside_a_reward(sums, name, noise, settings, weight):
    recipe = resolved(name, sums, settings, shots=2, noise=noise)
    assert recipe.model_dump()["objective"]["si"] == weight


def test_the_default_for_labels_has_the_settings_that_were_measured(reviews):
    measured = {"optimizer.learning_rate": 4e-3, "rollout.iterations": 113}
    assert resolved(None, reviews) == resolved("sft", reviews, measured)


@pytest.mark.parametrize("use_labels", [True, False])
@pytest.mark.parametrize(
    "setting",
    [
        {"objective.gspo": 0},
        {"objective.di": 0},
        {"objective.di": 1},
        {"objective.si": 0},
        {"objective.sft": 2},
        {"objective.extra": 0},
        {"objective.calibrated_di": 0},
        {"objective.off_label": 0},
        {"objective.weights": "reward_aligned"},
        {"objective.clip_high": 0.1},
        {"rollout.gold_share": 0.5},
        {"rollout.accuracy_reward": 2},
        {"rollout.variants": 3},
        {"objective.gspo": 0, "objective.di": 0, "objective.si": 0, "rollout.variants": 1},
    ],
    ids=str,
)
def test_a_setting_changes_that_setting_and_no_other(reviews, setting, use_labels):
    default = resolved(None, reviews, {"use_labels": use_labels})
    assert resolved(None, reviews, {"use_labels": use_labels} | setting) == default.replace(
        **unflatten_keys(setting)
    )


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"objective.gspo": 1}, "sio train sio"),
        ({"rollout.rewards": len}, "sio train sio"),
        ({"use_labels": False, "objective.calibrated_di": 1}, "sio train unlabelled"),
    ],
)
def test_a_setting_that_needs_another_recipe_is_refused_and_names_it(reviews, settings, advice):
    with pytest.raises(sio.UserError, match=advice):
        resolved(None, reviews, settings)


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
    for name in ("classification", "sft", "paper"):
        (tmp_path / name).write_text("text,label")
    assert (resolved(None, reviews), read_recipe("paper-qwen3-4b")) == wanted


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
        ({"rollout.temperatures": [0.5, 1]}, {}, "extraction"),
        ({}, {"thinking": True}, "sio"),
        ({}, {"thinking": True, "reorder": "stops"}, "sio"),
        ({"use_labels": False}, {}, "sio"),
        ({"rollout.samples": 2, "rollout.field_reward": 1}, {}, "extraction"),
    ],
)
def test_json_is_fine_tuned_unless_the_model_thinks_or_has_no_labels(slots, settings, task, wanted):
    options = slots | task | {"settings": settings}
    assert resolved(None, **options) == resolved(wanted, **options)


@pytest.mark.parametrize("name", ["sft", "sft-si", "extraction"])
def test_fine_tuning_that_would_stop_a_model_thinking_is_refused(slots, name):
    with pytest.raises(sio.UserError, match="has no thought"):
        resolved(name, **slots, thinking=True)


def test_gold_responses_with_a_thought_can_be_fine_tuned_on(tmp_path):
    rows = ({"question": f"{n} + 1?", "answer": f"<think>One more.</think>#### {n + 1}"} for n in range(60))
    assert resolved("sft", write_rows(tmp_path / "rows.jsonl", rows), thinking=True).objective.needs("gold")


@pytest.mark.parametrize(("family", "by_default"), [("llama", True), ("cohere", False), ("gemma2", False)])
def test_a_value_head_that_servers_would_drop_is_trained_only_if_asked_for(
    family, by_default, reviews, tmp_path
):
    def has_value_head(**settings):
        options = {"data": reviews, "shots": 2, "limit": 4, "settings": settings}
        return sio.train(tmp_path, recipe="sio", **options, dry_run=True).settings["adapter"]["value_head"]

    tiny.save(tmp_path, family)
    assert has_value_head() == by_default
    assert has_value_head(adapter={"value_head": True})


def test_only_the_machine_settings_that_are_given_override_the_recipe(base, reviews, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('dtype = "bfloat16"\n[sampler]\nengine = "auto"\n')

    def planned(**options):
        plan = sio.train(base, recipe=recipe, data=reviews, shots=2, limit=4, dry_run=True, **options)
        return plan.settings["dtype"], plan.settings["sampler"]["engine"]

    assert planned() == ("bfloat16", "auto")
    assert planned(dtype="auto", sampler="local") == ("auto", "local")
