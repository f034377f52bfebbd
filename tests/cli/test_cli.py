import json

import pytest

import sio
from sio.commands import demo

from conftest import QUICK, review_rows, write_rows


def test_the_main_job(cli, base, reviews, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["--data", reviews, "--shots", 3, "--labels", "bad,good"]
    code, output = cli("eval", "--model", base, *data, "--limit", 8, "--out", "before")
    assert code == 0 and "choice task; input text; target label" in output and "Flip rate" in output
    sets = [f"--set={key}={value}" for key, value in QUICK.items()]
    assert cli("train", "--model", base, *data, *sets, "--out", "run")[0] == 0
    assert cli("eval", "--model", "run", *data, "--limit", 8, "--out", "after")[0] == 0
    code, output = cli(
        "compare", "before", "after", "--require", "flip_rate.difference.high<=1", "--out", "both"
    )
    assert code == 0 and "Top answer's share" in output and "prompts differ" not in output
    assert json.loads((tmp_path / "both" / "comparison.json").read_text())["questions"] == 8
    assert cli("export", "run", "--out", "model", "--dtype", "float32")[0] == 0
    assert cli("eval", "--model", "model", *data, "--limit", 8, "--out", "exported")[0] == 0
    assert sio.compare("after", "exported").metrics["self_inconsistency"].difference.value == pytest.approx(
        0, abs=1e-3
    )


@pytest.mark.parametrize(
    ("gate", "code"), [("flip_rate.high <= 1", 0), ("accuracy>1", 1), ("cut_off_share<=1", 1)]
)
def test_gates(cli, base, reviews, tmp_path, gate, code):
    assert (
        cli("eval", "--model", base, "--data", reviews, "--limit", 2, "--require", gate, "--out", tmp_path)[0]
        == code
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--data", "absent.csv"], "no file absent.csv"),
        (["eval", "--model", "./absent/model"], "no folder"),
        (["eval", "--target", "[red]mood"], "no column '[red]mood'. Its columns: text, label"),
        (["eval", "--shots", 2, "--variants", 3], "2 order(s)"),
        (["eval", "--variants", 1], "'variants'"),
        (["eval", "--limit", 0], "--limit"),
        (["eval", "--noise", "typo"], "'typo' is not order, options, case, space"),
        (["eval", "--require", "flips<1"], "flip_rate"),
        (["eval", "--device", "abacus"], "not available"),
        (["eval", "--task", "nothing"], "gsm8k"),
        (["train", "--set", "optimizer.learning_rat=1"], "Did you mean 'optimizer.learning_rate'"),
        (["train", "--set", "epochs=2"], "Did you mean 'optimizer.epochs'"),
        (["train", "--set", "optimizer.epochs"], "KEY=VALUE"),
        (["train", "--set", "rollout.temperatures=[2, 1]"], "[low, high]"),
        (["train", "nothing"], "No recipe 'nothing'"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(cli, base, reviews, tmp_path, arguments, message):
    command, *flags = arguments
    code, output = cli(command, "--model", base, "--data", reviews, "--out", tmp_path / "out", *flags)
    assert code == 2 and message in output
    assert not (tmp_path / "out").exists()


def test_a_warning_about_the_data_is_given_once(cli, base, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "", "label": "good"}, *review_rows()])
    _, output = cli("eval", "--model", base, "--data", data, "--limit", 1, "--out", tmp_path / "out")
    assert output.count("Rows with no input were left out: 1, the first at a.jsonl, line 1") == 1


def test_folders_of_the_wrong_kind(cli, tmp_path):
    assert cli("compare", tmp_path, tmp_path)[0] == cli("export", tmp_path, "--out", tmp_path / "out")[0] == 2


def test_users_text_cannot_steer_the_terminal(cli, base, tmp_path):
    rows = [row | {"text": f"\x1b[2J[bold]:smile: {row['text']}"} for row in review_rows()]
    code, output = cli(
        "eval", "--model", base, "--data", write_rows(tmp_path / "a.jsonl", rows), "--raw", "--dry-run"
    )
    assert code == 0 and "\x1b" not in output and r"Input: \x1b[2J[bold]:smile: " in output


def test_flags_override_a_recipe_with_several_tasks(base, reviews, sums, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f'model = "{base}"\nseed = 5\n[rollout]\nvariants = 4\n'
        f'[[tasks]]\ndata = "{reviews}"\n[[tasks]]\ntask = "gsm8k"\ndata = "{sums}"\n'
    )
    settings = QUICK | {
        "rollout.iterations": 1,
        "rollout.max_new_tokens": 8,
        "validation.max_new_tokens": 8,
        "optimizer.groups": 8,
    }
    run = sio.train(recipe=recipe, shots=2, variants=2, settings=settings, out=tmp_path / "run")
    assert list(run.after["tasks"]) == ["reviews", "gsm8k"]
    stored = json.loads((run.folder / "run.json").read_text())["recipe"]
    assert (stored["seed"], stored["rollout"]["variants"]) == (5, 2)
    assert sio.evaluate(run.folder, task="gsm8k", variants=2, dry_run=True).settings["task"]["data"] == str(
        sums
    )


def test_the_demo_tests_on_wording_it_never_trained_on(base, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SHORT_RUN", QUICK)
    assert len(sio.demo(tmp_path, model=base).pairs) == 75
    train, test = (
        [json.loads(line)["text"] for line in (tmp_path / "tickets" / name).open()]
        for name in ("train.jsonl", "test.jsonl")
    )
    assert not {tuple(text.split()[:3]) for text in train} & {tuple(text.split()[:3]) for text in test}
