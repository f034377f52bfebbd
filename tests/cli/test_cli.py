import json
import re

import pytest

import sio
from sio.cli.commands import COMMANDS, flags_of
from sio.commands import demo
from sio.prompts.question import Question, split_of

from conftest import QUICK, review_rows, write_rows


@pytest.mark.slow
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
        (["eval", "--revision", "main"], "is a folder"),
        (["eval", "--base", "."], "--base is for a run folder"),
        (["eval", "--shots", 10**9], "1024"),
        (["eval", "--variants", 10**9], "5040"),
        (["train", "--variants", 10**9], "5040"),
        (["train", "--set", "rollout.iterations=1000000000"], "100000"),
        (["train", "--set", "rollout.iterations=100000", "--set", "rollout.questions=9999"], "10,000,000"),
        (["train", "--set", "objective.sii=1"], "Did you mean 'objective.si'"),
        (["train", "--set", "objective.si=-1"], "'objective.si'"),
        (["train", "--set", "objective=3"], "'objective'"),
        (["train", "--seed", 10**30], "'seed'"),
        (["train", "--set", "objective.terms=[]"], "own key"),
        (["train", "--set", "tasks=3"], "tasks"),
        (["train", "nothing"], "No recipe 'nothing'"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(cli, base, reviews, tmp_path, arguments, message):
    command, *flags = arguments
    code, output = cli(command, "--model", base, "--data", reviews, "--out", tmp_path / "out", *flags)
    assert code == 2 and message in output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(text, rng):\n    return 1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("import absent_package", "mine.py, line 1: ModuleNotFoundError"),
        ("def f(:", "not valid Python"),
        ("def f(): ...", "does not take the arguments"),
    ],
)
def test_a_fault_in_a_users_function_is_no_failed_gate(cli, base, reviews, tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    status, output = cli(
        "eval", "--model", base, "--data", reviews, f"--noise={tmp_path}/mine.py:f", "--dry-run"
    )
    assert status == 2 and message in output and "Traceback" not in output


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_its_help(cli, name):
    assert [flag.name for flag in flags_of(COMMANDS[name]) if not flag.help] == []
    assert cli(name, "--help")[0] == 0


def test_a_fault_in_sio_is_no_failed_gate(cli, monkeypatch):
    monkeypatch.setattr("sio.evaluation.results.Evaluation.load", lambda _: 1 / 0)
    assert cli("compare", "a", "b")[0] == 3


def test_two_demonstrations_have_two_orders(base, reviews, tmp_path):
    sio.train(base, data=reviews, shots=2, variants=2, settings=QUICK, out=tmp_path)
    assert len(sio.evaluate(tmp_path, limit=1).records[0].variants) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("long", "code"), [(range(0, 200, 40), 0), (range(0, 200, 2), 2)])
def test_a_few_rows_too_long_for_the_model_are_left_out_and_many_are_an_error(
    cli, base, tmp_path, long, code
):
    rows = [row | {"text": row["text"] + " zq" * 900 * (n in long)} for n, row in enumerate(review_rows())]
    flags = ["--model", base, "--shots", 3, "--data", write_rows(tmp_path / "a.jsonl", rows)]
    short = ["--set=rollout.iterations=1", "--set=rollout.questions=100", "--set=optimizer.groups=100"]
    trained = cli("train", *flags, *short, "--out", tmp_path / "run")
    demos = write_rows(tmp_path / "demos.jsonl", [{"text": text, "label": "good"} for text in "abc"])
    tested = cli(
        "eval", *flags, "--test-data", tmp_path / "a.jsonl", "--demos", demos, "--out", tmp_path / "out"
    )
    assert all(
        own[0] == code and re.search(r"a\.jsonl, line \d+ has \d+ tokens", own[1])
        for own in (trained, tested)
    )
    assert code or "left out: 5 of 200" in tested[1]


def test_a_row_that_the_noise_cannot_change_is_left_out(base, tmp_path):
    rows = [row | {"text": row["text"] + " and some more plain words"} for row in review_rows(20)]
    data = write_rows(tmp_path / "a.jsonl", [*rows, {"text": "42", "label": "good"}])
    assert sio.evaluate(base, test_data=data, shots=0, noise="case", dry_run=True).questions == 20


def test_a_demonstration_too_long_for_the_model_spoils_no_prompt(base, tmp_path):
    rows = review_rows(100)
    texts = (f"{n} " + "zq " * 900 for n in range(99))
    rows.append({"text": next(t for t in texts if split_of(Question(t)) == "demonstration"), "label": "good"})
    evaluation = sio.evaluate(base, data=write_rows(tmp_path / "a.jsonl", rows))
    assert not evaluation.settings["left_out"] and "a.jsonl, line 101" in evaluation.warnings[0]


def test_a_warning_about_the_data_is_given_once(cli, base, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "", "label": "good"}, *review_rows()])
    _, output = cli("eval", "--model", base, "--data", data, "--limit", 1, "--out", tmp_path / "out")
    assert output.count("Rows with no input were left out: 1, the first at a.jsonl, line 1") == 1


def test_grade_takes_an_encoding(cli, tmp_path):
    (tmp_path / "a.csv").write_text("said,gold\ncafé,Café\n", encoding="cp1252")
    command = ["grade", tmp_path / "a.csv", "--response=said", "--target=gold", "--answer=span"]
    assert "--encoding" in cli(*command)[1] and "Token F1 1.0000" in cli(*command, "--encoding=cp1252")[1]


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


@pytest.mark.slow
def test_the_demo_tests_on_wording_it_never_trained_on(base, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SHORT_RUN", QUICK)
    assert len(sio.demo(tmp_path, model=base).pairs) == 75
    train, test = (
        [json.loads(line)["text"] for line in (tmp_path / "tickets" / name).open()]
        for name in ("train.jsonl", "test.jsonl")
    )
    assert not {tuple(text.split()[:3]) for text in train} & {tuple(text.split()[:3]) for text in test}
