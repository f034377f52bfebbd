"""Audits of logs, against scripted servers whose truth is known."""

import json
import logging
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from logged import (
    Recorded,
    agent_model,
    agent_request,
    asked_number,
    colour_of,
    judge_model,
    judge_record,
    rag_model,
    rag_request,
    write_log,
)

import sio
from sio import UserError
from sio.data.requests.loading import load_log
from sio.evaluation.results import Evaluation

from scripted import serving

ROOT = Path(__file__).parents[2]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "sio")


def audit(script, records, **options):
    """Returns the evaluation, and the bodies that were sent."""
    server = Recorded(script)
    with serving(server) as url:
        return sio.evaluate(requests=write_log("log.jsonl", records), base_url=url, **options), server.bodies


def rag_log(count, **fields):
    return [rag_request(number, **fields) for number in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "record", "script", "kind", "truth", "list_name"),
    [
        ("rag", rag_request, rag_model(0.2), "text", 0.2, "documents"),
        ("agent", agent_request, agent_model, "tool", 0.25, "tools"),
        ("judge", judge_record, judge_model, "verdict", 0.2, "responses"),
    ],
)
def test_the_commands_of_the_page(cli, name, record, script, kind, truth, list_name):
    page = (ROOT / "docs" / "logs.md").read_text()
    [command] = re.findall(rf"^sio (eval --requests \S*{name}.jsonl .*)", page, re.MULTILINE)
    Path("examples/logs").mkdir(parents=True)
    write_log(f"examples/logs/{name}.jsonl", map(record, range(100)))
    with serving(script) as url:
        code, output = cli(*command.replace("$URL", url).split())
        [predict] = re.findall(r"sio (predict .*)", output)
        predicted, _ = cli(*predict.split(), "--limit=10")
    saved = {"name": "check", "list": list_name, "answer": kind}
    folder = command.split()[-1]
    evaluation = Evaluation.load(folder)
    assert (code, evaluation.verdict.finding, evaluation.identity.task.answer) == (0, "sensitive", kind)
    assert evaluation.metrics["disagreement"].value == pytest.approx(truth)
    assert f"sio serve --base-url {url} --remedy {folder}/remedy.json" in output
    assert json.loads(Path(folder, "remedy.json").read_text()).items() >= saved.items()
    assert predicted == 0 and Path(folder, "answers.csv").read_text().count("\n") == 11


def test_a_request_is_sent_as_logged_and_without_its_key():
    logged = rag_request(0, top_p=0.5, user="u1", vendor_field={"a": 1})
    logged["messages"][1]["content"] = [{"type": "text", "text": "What colour is door 0?"}, IMAGE]
    record = {
        "request": logged | {"stream": True, "n": 3, "api_key": "sk-secret"},
        "headers": {"x": "sk-secret"},
    }
    _, bodies = audit(lambda body: "red", [record], out="out", concurrency=1)
    assert bodies[0] == logged and bodies.count(logged) == 3 and len(bodies) == 5
    for body in bodies:
        assert body | {"messages": body["messages"][1:]} == logged | {"messages": logged["messages"][1:]}
    assert not any(b"sk-secret" in file.read_bytes() for file in Path("out").iterdir())


def test_flags_replace_a_requests_own_settings():
    logs = [rag_request(0, model="a"), rag_request(1, model="b", max_tokens=None, max_completion_tokens=9)]
    evaluation, bodies = audit(rag_model(0), logs)
    assert {body["model"] for body in bodies} == {"a", "b"} and evaluation.identity.model == "a, b"
    assert any("figures are for their mix" in warning for warning in evaluation.warnings)

    _, bodies = audit(rag_model(0), logs, model="c", temperature=0.3, max_new_tokens=7)
    settings = {
        (b["model"], b["temperature"], b["max_tokens"], b.get("max_completion_tokens")) for b in bodies
    }
    assert settings == {("c", 0.3, 7, None), ("c", 0.3, None, 7)}


def test_the_cache_knows_a_request_by_its_whole_body():
    server = Recorded(rag_model(0))
    with serving(server) as url:
        for top_p, calls in [(0.5, 5), (0.5, 5), (0.9, 10)]:
            log = write_log("log.jsonl", [rag_request(0, top_p=top_p)])
            sio.evaluate(requests=log, base_url=url, out="out", reuse=True)
            assert len(server.bodies) == calls


def test_what_is_left_out_is_counted_and_named(caplog):
    unmarked = "Context:\nDoor 1 is red and old.\n\nDoor 2 is green and new.\n\nQuestion: Which door is red?"
    others = [
        {"messages": [{"role": "user", "content": "Hello"}]},
        agent_request(1),
        agent_request(2),
        {"messages": [{"role": "user", "content": unmarked}]},
        {"request": rag_request(9), "truncated": True},
    ]
    evaluation, _ = audit(rag_model(0), [*rag_log(4), rag_request(0), *others])
    text = "\n".join(evaluation.warnings)
    assert len(evaluation.records) == 4 and "1 repeat an earlier prompt" in caplog.text
    assert "Left out 1 of 10 requests, the first at log.jsonl, line 6: it has no list." in text
    assert "Left out 2 of 10 requests, the first at log.jsonl, line 7: its list is of tools" in text
    assert "line 9: its list of documents is doubtful" in text and "line 10: the logger truncated" in text
    assert re.search(r"(?s)As logged:.*\[1\] Door.*With the list reversed:.*\[1\] Door", caplog.text)
    assert re.search(
        r"(?s)At most 4 questions: 20 calls and about \d+ input tokens.*Used 20 calls", caplog.text
    )

    evaluation, _ = audit(agent_model, [*rag_log(4), *others], list="tools")
    assert len(evaluation.records) == 2
    with pytest.raises(UserError, match="pass --list documents"):
        audit(rag_model(0), others[3:])


@pytest.mark.parametrize(
    ("marker", "first"),
    [
        ("[{position}] {text}", 1),
        ("[{position}] {text}", 0),
        ('<document id="{id}">{text}</document>', 1),
    ],
)
@pytest.mark.parametrize("reply", ["{colour} [{right}]", "The best is [{right}]", "[{right}] > [{next}]"])
def test_references_are_mapped_back_however_the_list_is_numbered(marker, first, reply):
    def script(body):
        def name_of(door):
            return re.search(rf"(\d+)\W+Door {door} is", body["messages"][0]["content"])[1]

        door = asked_number(body)
        return reply.format(colour=colour_of(door), right=name_of(door), next=name_of(door + 1))

    numbers = (2, 3, 5, 6, 9, 10)
    evaluation, _ = audit(script, [rag_request(n, marker, first) for n in numbers], controls=False)
    assert evaluation.metrics["disagreement"].value == 0
    assert (evaluation.identity.task.answer == "ranking") == (">" in reply)
    for record in evaluation.records:
        right = int(re.search(r"\d+", record.question)[0]) % 4
        assert {(variant.rankings or variant.citations)[0][0] for variant in record.variants} == {right}


def test_an_ordinal_names_a_position_whatever_the_markers_are():
    def script(body):
        doors = re.findall(r"Door (\d+)", body["messages"][0]["content"])
        ordinal = ("first", "second", "third", "fourth")[doors.index(str(asked_number(body)))]
        return f"Red, according to the {ordinal} document"

    evaluation, _ = audit(script, [rag_request(number, first=0) for number in range(4)], answer="text")
    assert evaluation.metrics["citation_flip_rate"].value == 0


def test_a_bare_number_that_picks_a_document_is_mapped_back():
    def script(body):
        return re.search(rf"(\d+)\W+Door {asked_number(body)} is", body["messages"][0]["content"])[1]

    records = rag_log(8)
    for number, record in enumerate(records):
        record["messages"][1]["content"] = f"Which document is about door {number}?"
    evaluation, _ = audit(script, records)
    assert (evaluation.metrics["disagreement"].value, evaluation.identity.task.answer) == (0, "label")


def test_demonstrations_are_not_cited():
    def request(number):
        turns = [("Charged twice.", "billing"), ("Parcel is late.", "shipping"), ("Refund me.", "billing")]
        messages = []
        for question, answer in turns:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return {"messages": [*messages, {"role": "user", "content": f"Ticket {number}."}], "temperature": 0}

    evaluation, _ = audit(lambda body: "see [2]", map(request, range(4)))
    assert evaluation.identity.task.reorder == ("demonstrations",)
    assert evaluation.metrics["disagreement"].value == 0
    assert evaluation.metrics["citation_flip_rate"].value is None


def test_an_agent_that_answers_in_words_is_not_read_as_calling_no_tool():
    evaluation, _ = audit(rag_model(1), rag_log(8, tools=agent_request(0)["tools"]))
    assert evaluation.metrics["disagreement"].value == 1


def test_a_label_that_the_logged_limit_cuts_off_is_an_answer():
    def script(body):
        return {"message": {"content": rag_model(1)(body)}, "finish_reason": "length"}

    evaluation, _ = audit(script, rag_log(4, max_tokens=1))
    assert evaluation.metrics["disagreement"].value == 1


@pytest.mark.slow
def test_sampling_under_a_logged_seed_is_not_taken_for_order():
    def script(body):
        return random.Random(json.dumps(body)).choice(["red", "green"])

    evaluation, bodies = audit(script, rag_log(100, temperature=1, seed=7))
    assert (evaluation.verdict.finding, len(bodies)) == ("sampling", 300)


def test_first_requests_go_out_before_those_that_share_their_prefix():
    records = [judge_record(0), judge_record(1)]
    _, bodies = audit(judge_model, records, concurrency=1, answer="verdict")
    assert bodies[:2] == bodies[2:4] and bodies[0] != bodies[1] and len(bodies) == 6
    assert all(record["request"] in bodies[:2] for record in records)


@pytest.mark.slow
@pytest.mark.parametrize(("share", "finding"), [(0, "steady"), (0.1, "sensitive"), (0.5, "sensitive")])
def test_a_log_of_200_takes_at_most_800_calls(share, finding):
    evaluation, bodies = audit(rag_model(share), rag_log(200))
    disagreement = evaluation.metrics["disagreement"]
    assert evaluation.verdict.finding == finding and len(bodies) <= 800
    assert disagreement.low <= share <= disagreement.high and evaluation.confidence > 0.95
    assert len(evaluation.records) == 200 or disagreement.high - disagreement.low <= 0.1


@pytest.mark.slow
def test_gates_end_an_audit_once_they_are_decided_and_no_sooner():
    evaluation, _ = audit(rag_model(0.9), rag_log(300), require="disagreement.high<=0.03")
    assert len(evaluation.records) == 50 and evaluation.unmet
    evaluation, _ = audit(rag_model(0), rag_log(300), require="disagreement.high<=0.05", controls=False)
    assert len(evaluation.records) == 200 and not evaluation.unmet


@pytest.mark.slow
def test_a_capped_audit_reports_and_resumes():
    server = Recorded(rag_model(0.1))
    with serving(server) as url:
        options = {"requests": write_log("log.jsonl", rag_log(30)), "base_url": url, "out": "out"}
        with pytest.raises(UserError, match="even one question"):
            sio.evaluate(max_calls=4, **options)
        for cap, questions in [(12, 2), (50, 12), (None, 30)]:
            evaluation = sio.evaluate(max_calls=cap, **options)
            assert len(Evaluation.load("out").records) == questions and len(server.bodies) == 5 * questions
            assert any("--max-calls" in warning for warning in evaluation.warnings) == bool(cap)
        assert evaluation.records == sio.evaluate(**options | {"out": None}).records
        with pytest.raises(UserError, match="finished job"):
            sio.evaluate(**options)


def test_the_cap_holds_when_retries_take_calls():
    failures = iter(range(3))

    def script(body):
        return {"finish_reason": "error"} if next(failures, None) is not None else "red"

    evaluation, bodies = audit(script, rag_log(8), answer="text", max_calls=30, concurrency=1)
    assert len(bodies) == 30 and len(evaluation.records) == 5


def test_a_judges_calls_count_towards_the_cap():
    def script(body):
        return "DIFFERENT" if body["model"] == "judge" else f"That door is painted {rag_model(1)(body)}."

    evaluation, bodies = audit(script, rag_log(20), judge="judge", answer="meaning", max_calls=80)
    assert len(bodies) <= 80 and 0 < len(evaluation.records) < 16
    assert {body["model"] for body in bodies} == {"my-model", "judge"}


def test_an_audit_of_rows_takes_a_cap_too():
    rows = [{"question": f"Door {n}?", "passages": ["Red.", "Old."], "answer": "red"} for n in range(12)]
    server = Recorded(lambda body: "red")
    with serving(server) as url:
        evaluation = sio.evaluate(
            "m", base_url=url, test_data=rows, reorder="passages", answer="span", max_calls=20
        )
    assert (len(evaluation.records), len(server.bodies)) == (6, 18)


@pytest.mark.slow
def test_a_sample_is_seeded_ignores_the_logs_order_and_takes_flat_memory():
    def sampled(records, seed=0):
        task = sio.Task(requests=write_log("log.jsonl", records))
        tracemalloc.start()
        keys = [question.key for question in load_log(task, 20, seed).test]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return keys, peak

    keys, _ = sampled(rag_log(100))
    reversed_keys, small_peak = sampled(rag_log(100)[::-1])
    assert keys == reversed_keys != sampled(rag_log(100), seed=1)[0]
    assert sampled(rag_log(1500))[1] < small_peak + 300_000  # the 1,500 requests would take megabytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 2}, "Leave `shots` out"),
        ({"data": "rows.csv"}, "Leave --data out"),
        ({"reorder": "passages"}, "with --list"),
        ({"margin": 5}, "such as 0.05"),
        ({"list": "("}, "no regular expression"),
    ],
)
def test_settings_that_do_not_suit_a_log_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        audit(rag_model(0), rag_log(2), **options)


def test_a_batch_file_given_as_test_data_is_read_as_a_log():
    batch = ROOT / "tests" / "data" / "real_world" / "logs.jsonl"
    with serving(lambda body: "billing") as url:
        as_test_data = sio.evaluate("m", base_url=url, test_data=batch)
        as_requests = sio.evaluate("m", base_url=url, requests=batch)
    assert len(as_requests.records) == 2 and as_test_data.records == as_requests.records


def test_every_request_of_a_log_gets_a_prediction():
    plain = {"messages": [{"role": "user", "content": "What colour is door 50?"}]}
    records = [{"custom_id": f"r{n}", "body": rag_request(n), "target": colour_of(n)} for n in (5, 20)]
    server = Recorded(rag_model(0.1))
    with serving(server) as url:
        log = write_log("log.jsonl", [*records, plain, {"note": "no request"}])
        prediction = sio.predict(requests=log, base_url=url, out="answers.jsonl", review=0)
    rows = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [row["answer"] for row in rows] == [colour_of(6), colour_of(20), colour_of(50), None]
    assert [row["review"] for row in rows] == [True, False, False, True]
    assert [row["id"] for row in rows[:2]] == ["r5", "r20"] and "not a chat request" in rows[3]["problem"]
    assert prediction.accuracy.value == 0.5 and len(server.bodies) == 7 and plain in server.bodies


@pytest.mark.slow
@pytest.mark.parametrize(("record", "script"), [(rag_request, rag_model(0.1)), (agent_request, agent_model)])
def test_an_audit_of_a_server_imports_no_torch(record, script):
    write_log("log.jsonl", map(record, range(12)))
    code = (
        "import sys, sio; sio.evaluate(requests='log.jsonl', base_url=sys.argv[1], out='out'); "
        "sys.exit('torch' in sys.modules)"
    )
    with serving(script) as url:
        subprocess.run([sys.executable, "-c", code, url], check=True)
