"""The commands that an audit gives are run as a shell would read them."""

import csv
import json
import math
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

import sio
from sio.commands import next_steps
from sio.evaluation.results import Evaluation
from sio.inference.models import ModelConfig

from conftest import QUICK, review_rows, write_rows
from scripted import asked, audit, serving

DEMOS = [{"text": f"demo {n}", "label": label} for n, label in enumerate(["good", "bad", "bad", "good"])]
ROWS = "Bob's $rows.jsonl"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path(ROWS), review_rows(24))
    write_rows(Path("demos.jsonl"), DEMOS)
    turns = [("system", "Is it good or bad?")]
    turns += [turn for row in DEMOS for turn in (("user", row["text"]), ("assistant", row["label"]))]
    Path("prompt.json").write_text(json.dumps([{"role": role, "content": text} for role, text in turns]))


def last_shown(body):
    return body["messages"][-3]["content"]


def fussy(body):
    """Right unless the demonstrations end as the user wrote them."""
    return "good" if last_shown(body) == "demo 3" else asked(body).split()[-1]


def biased(body):
    """It favours the last demonstration's label, and gives its log-probs."""
    good = (0.7 if last_shown(body) in ("demo 0", "demo 3") else 0.1) + 0.2 * asked(body).endswith("good")
    tokens = [{"token": t, "logprob": math.log(p)} for t, p in (("good", good), ("bad", 1 - good))]
    top = tokens[good < 0.5]
    steps = [top | {"top_logprobs": tokens}]
    return {"message": {"content": top["token"]}, "finish_reason": "stop", "logprobs": {"content": steps}}


def followed(cli, command):
    program, *arguments = shlex.split(command)
    code, output = cli(*arguments)
    assert (program, code) == ("sio", 0), output
    with Path(arguments[-1]).open(encoding="utf-8-sig") as file:
        return [row["answer"] == row["label"] for row in csv.DictReader(file)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "prompt", [["--demos", "demos.jsonl", "--input", "text"], ["--prompt", "prompt.json"]]
)
@pytest.mark.parametrize(("script", "remedy"), [(fussy, "best_order"), (biased, "calibration")])
def test_the_command_gives_the_accuracy_that_was_promised(cli, prompt, script, remedy):
    with serving(script) as url:
        flags = ["--model=m", f"--base-url={url}", "--test-data", ROWS, *prompt, "--no-controls"]
        code, output = cli("eval", *flags, "--out", "my audit")
        stored = json.loads(Path("my audit/metrics.json").read_text())
        (command,) = stored["advice"]["commands"].values()
        assert (code, stored["advice"]["remedy"]) == (0, remedy) and command in output
        assert (
            stored["remedies"][remedy]["accuracy"]["value"]
            == 1
            > stored["remedies"]["as_is"]["accuracy"]["value"]
        )
        assert followed(cli, command) == [True] * 24
    assert Evaluation.load("my audit").advice.commands == {"predict": command}


@pytest.mark.slow
@pytest.mark.parametrize("task", [{"demos": "demos.jsonl"}, {"prompt": "prompt.json"}])
def test_the_best_orders_file_is_that_variant_and_survives_its_own_audit(task):
    first = audit(fussy, test_data=ROWS, **task, out="out")
    (best,) = (v.prompt for v in first.records[0].variants if v.order == first.remedies["best_order"].order)
    written = Path("out/best-order.json").read_text()
    again = audit(
        lambda body: fussy(body) if last_shown(body) == "demo 3" else "?",
        test_data=ROWS,
        prompt="out/best-order.json",
        out="out",
        overwrite=True,
    )
    assert again.records[0].variants[0].prompt == best and Path("out/best-order.json").read_text() == written


def test_a_task_files_wording_reaches_predict_in_the_best_order(cli):
    wording = 'demos = "demos.jsonl"\ntemplate = "<{{ text }}>"\nsystem = "Be brief."\nlayout = "block"\n'
    Path("task.toml").write_text(wording)
    sent = []

    def script(body):
        sent.append(body["messages"])
        *_, shown, question = re.findall("<(.*)>", asked(body))
        return "good" if shown == "demo 3" else question.split()[-1]

    with serving(script) as url:
        found = sio.evaluate("m", base_url=url, task="task.toml", test_data=ROWS, controls=False, out="out")
        audited = list(sent)
        assert followed(cli, found.advice.commands["predict"]) == [True] * 24
    assert len(sent) == len(audited) + 24 and all(messages in audited for messages in sent)


@pytest.mark.slow
def test_every_remedy_is_what_predict_gives_on_a_local_model(base):
    write_rows(Path(ROWS), [row | {"label": row["label"][0]} for row in review_rows(30)])
    write_rows(Path("demos.jsonl"), [row | {"label": row["label"][0]} for row in DEMOS[:3]])
    remedies = sio.evaluate(base, test_data=ROWS, demos="demos.jsonl", controls=False).remedies
    mix = Counter([*"gb", *(row["label"][0] for row in DEMOS[:3])])  # the demonstrations', plus one
    for name in set(remedies) - {"best_order"}:
        own = remedies[name]
        sio.predict(
            base,
            data=ROWS,
            demos="demos.jsonl",
            variants=own.passes,
            calibrate=own.calibrated,
            class_mix=mix if own.calibrated else None,
            out=f"{name}.jsonl",
        )
        rows = list(map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()))
        assert sum(row["answer"] == row["label"] for row in rows) / 30 == pytest.approx(own.accuracy.value)
    assert len(remedies) == 6 and len({own.accuracy.value for own in remedies.values()}) > 1


def test_the_training_command_runs(cli, base):
    write_rows(Path(ROWS), [{"text": f"row {n}", "label": ["good", "bad"][n % 2]} for n in range(60)])
    advice = sio.evaluate(base, test_data=ROWS, demos="demos.jsonl", variants=2, limit=12, out="out").advice
    quick = [f"--set={key}={value}" for key, value in (QUICK | {"rollout.iterations": 1}).items()]
    assert advice.remedy == "training" and cli(*shlex.split(advice.commands["train"])[1:], *quick)[0] == 0
    assert "train" not in sio.evaluate("out/run", variants=2).advice.commands


def test_a_class_mix_is_repeated_in_a_form_that_reads_back():
    task = sio.Task(data="rows.csv", class_mix={"a, b": 0.7})
    flags = next_steps._task_flags(next_steps.AuditCall(ModelConfig(model="m"), None, task, {}))
    assert sio.Task(class_mix=flags["class_mix"]).class_mix == task.class_mix


def test_what_no_flag_can_say_gets_no_command():
    advice = audit(biased, test_data=ROWS, demos="demos.jsonl", system="Be brief.", out="out").advice
    assert not advice.commands and "remedy='out/remedy.json'" in advice.reason


def test_a_runs_rows_from_python_get_no_command(run):
    evaluation = audit(biased, test_data=review_rows(24), demos="demos.jsonl", out="out")
    call = next_steps.AuditCall(ModelConfig(model=run), None, sio.Task(), {})
    remedy = evaluation.remedies["calibration"]
    assert not evaluation.advice.commands
    assert next_steps._predict_flags(evaluation, call, "calibration", remedy, None) is None


def test_without_labels_it_shows_the_answers_and_rows_to_check(cli):
    write_rows(Path(ROWS), [{"text": row["text"]} for row in review_rows(24)])
    with serving(fussy) as url:
        _, output = cli(
            "eval", "--model=m", f"--base-url={url}", "--test-data", ROWS, "--prompt=prompt.json", "--out=out"
        )
    stored = json.loads(Path("out/metrics.json").read_text())
    assert sum(own["share"]["value"] for own in stored["answers"].values()) == pytest.approx(1)
    assert list(stored["advice"]["commands"]) == ["predict"] and not Path("out/best-order.json").exists()
    assert "--remedy out/remedy.json" in stored["advice"]["commands"]["predict"]
    assert json.loads(Path("out/remedy.json").read_text()).items() >= {"name": "check", "variants": 4}.items()
    for text in (output, Path("out/report.html").read_text()):
        assert "Rows to check by eye" in text and "good (4 of 4)" in text and "Label a hundred rows" in text
