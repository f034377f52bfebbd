"""Audits through the real client, against a server on loopback. tests/with_vllm has a real model."""

import json
import math
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

import sio
from sio import UserError
from sio.evaluation.results import Evaluation
from sio.inference.voting import voted_answer

import faulty_server
from conftest import free_port, write_rows
from faulty_server import completion, error, last_label, warned
from scripted import asked

server = faulty_server.server
audit = faulty_server.audit


@pytest.mark.parametrize("chat", [True, False])
def test_a_served_model_is_measured_and_what_it_cannot_give_is_reported(audit, server, chat):
    evaluation = audit(chat=chat, require="self_inconsistency<1")
    assert all(
        v.answers == v.demonstration_labels[-1:] for record in evaluation.records for v in record.variants
    )
    assert evaluation.metrics["flip_rate"].value > 0.5 and evaluation.controls["flip_rate"].value == 0
    assert evaluation.metrics["demonstration_reliance"].value == 1
    assert evaluation.unmet == ["self_inconsistency<1: it is unavailable"]
    assert any(
        "Self-Inconsistency" in warning and "unavailable" in warning for warning in evaluation.warnings
    )
    sent = {(request["temperature"], request["max_tokens"], request.get("n")) for request in server.requests}
    assert sent == {(0, 64, None)} and len(server.requests) == 6 * (4 + 3 + 1)


def test_it_resumes_and_the_key_is_never_written(audit, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-secret")
    expected = audit(limit=6).records
    server.fault = lambda body: body["messages"][-1]["content"] == expected[4].question and (401, "expired")
    with pytest.raises(UserError, match=r"refused reviews\.jsonl, line \d+: .*expired.*OPENAI_API_KEY"):
        audit(out=tmp_path)
    assert server.requests[-1]["key"] == "Bearer made-up-secret"
    server.fault, server.requests = lambda body: None, []
    with_password = server.url.replace("//", "//me:made-up-secret@")
    assert audit(out=tmp_path, base_url=with_password).records == expected
    assert expected[4].question in map(asked, server.requests)
    assert not any(b"made-up-secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_dry_run_sends_nothing(audit, server):
    assert audit(dry_run=True).questions == 6 and not server.requests


FILTERED = error(400, "The response was filtered.", code="content_filter", param="prompt")
TOO_LONG = error(
    400, "request (2010 tokens) exceeds the available context size", type="exceed_context_size_error"
)


@pytest.mark.parametrize(
    "refusal",
    [
        FILTERED,
        TOO_LONG,
        error(400, "No.", code="content_policy_violation"),
        error(403, "Your input was flagged by moderation."),
        error(400, "'max_tokens' or 'max_completion_tokens' is too large: the maximum context length is 99."),
        error(400, "prompt is too long: 300 tokens > 200 maximum"),
        error(500, "The input exceeds the context window."),
        error(429, "Request too large for served on tokens per min (TPM): Limit 30, Requested 40."),
        (200, {"error": {"code": 403, "message": "Your input was flagged by moderation."}}),
        (413, b"<html>Too big</html>"),
        (200, FILTERED[1]),
        completion("go", "content_filter"),
        (200, {"choices": [{"finish_reason": "content_filter"}]}),
        completion(None, refusal="I will not."),
        completion([{"type": "refusal", "refusal": "I will not."}]),
    ],
)
def test_a_refusal_is_neither_a_flip_nor_the_end(audit, server, refusal):
    first = audit(limit=1, controls=False).records[0].question
    server.fault = lambda body: refusal if asked(body) == first else completion("good")
    server.requests = []
    evaluation = audit(controls=False, concurrency=1)
    assert [record.flipped for record in evaluation.records] == [None] + [False] * 5
    assert all(variant.refused == [True] for variant in evaluation.records[0].variants)
    assert warned(evaluation, "filtered 4 requests") and not warned(evaluation, "own defaults")
    assert len(server.requests) == 24


@pytest.mark.parametrize("limit", [2, 40])
@pytest.mark.parametrize(
    ("refusal", "cause"),
    [(FILTERED, "filter"), (completion("", "content_filter"), "filter"), (TOO_LONG, "context")],
)
def test_refusing_everything_is_an_error_that_leaves_nothing_behind(
    audit, server, tmp_path, limit, refusal, cause
):
    server.fault = lambda body: refusal
    with pytest.raises(UserError, match=f"refused all of the first .*{cause}"):
        audit(limit=limit, concurrency=8, out=tmp_path)
    assert len(server.requests) <= 64
    server.fault = lambda body: None
    assert not warned(audit(limit=2, out=tmp_path), "requests")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (error(401, "Bad key"), "Bad key.*OPENAI_API_KEY"),
        (error(404, "No model `served`"), "No model.*--model"),
        (error(429, "Pay up", code="insufficient_quota"), "Pay up"),
        ((200, {"error": {"code": 402, "message": "No credit"}}), "No credit.*402"),
        ((200, b"<html>Welcome</html>"), "JSON.*Welcome.*/v1"),
        ((200, b"\xff\xfe"), "JSON"),
        ((200, {"error": "Out of order"}), "Out of order"),
        *(((200, odd), "one choice") for odd in (None, [], "ok", {}, {"choices": []}, {"choices": [None]})),
        ((200, {"choices": [{}]}), "no message"),
        (completion(7), "message.content"),
        (completion(None, tool_calls=[{}]), "tool_calls"),
    ],
)
def test_other_faults_are_a_message_at_the_first_request(audit, server, fault, message):
    server.fault = lambda body: fault
    with pytest.raises(UserError, match=message):
        audit(concurrency=1)
    assert len(server.requests) == 1


def test_bad_settings_are_a_message(audit, monkeypatch):
    for timeout in (0, -1, math.nan, math.inf):
        with pytest.raises(UserError, match="--timeout"):
            audit(timeout=timeout)
    for url in ("localhost:8000", "http://", "http://[::1/v1", "http://127.0.0.1:port/v1", "http://a\0/v1"):
        with pytest.raises(UserError, match="--base-url"):
            audit(base_url=url, dry_run=True)
    with pytest.raises(UserError, match="Cannot reach"):
        audit(base_url=f"http://127.0.0.1:{free_port()}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "\u201ckey\u201d")
    with pytest.raises(UserError, match="OPENAI_API_KEY"):
        audit()


def test_parts_are_joined_and_an_unwanted_thought_is_reported(audit, server):
    assert not warned(audit(), "thought") and server.requests[-1]["reasoning_effort"] == "none"
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "bad"}]}]
    parts += [{"type": "text", "text": "go"}, {"type": "text", "text": "od"}]
    for reply, thought in [
        (completion(parts), True),
        (completion("good", reasoning="Hmm"), True),
        (completion("good", usage={"completion_tokens_details": {"reasoning_tokens": 9}}), True),
        (completion("<think>Hmm</think>good"), True),
        (
            completion(
                "<think>\n\n</think>good", reasoning_content="", usage="odd", logprobs={"content": [1]}
            ),
            False,
        ),
    ]:
        server.fault = lambda body, reply=reply: reply
        evaluation = audit(limit=1)
        assert (
            voted_answer(evaluation.records[0]) == "good" and warned(evaluation, "thinking is off") == thought
        )
    server.fault = lambda body: completion(parts)
    evaluation = audit(limit=1, thinking=True, kind="generation", answer="label", samples=1)
    assert voted_answer(evaluation.records[0]) == "good" and not warned(evaluation, "thinking is off")
    assert "reasoning_effort" not in server.requests[-1]


def test_a_query_is_sent_and_never_stored_or_shown(audit, server, tmp_path):
    url = f"{server.url}/?api-version=2024-10-21&key=made-up-secret"
    identity = audit(base_url=url, out=tmp_path).identity
    assert server.requests[0]["path"] == "/v1/chat/completions?api-version=2024-10-21&key=made-up-secret"
    assert not any(b"made-up-secret" in path.read_bytes() for path in tmp_path.iterdir())
    assert identity.server["base_url"] == server.url
    server.fault = lambda body: (404, f"No route {server.requests[-1]['path']}")
    with pytest.raises(UserError, match=r"key=\*\*\*"):
        audit(base_url=url)


def test_half_a_surrogate_pair_is_replaced(audit, server, tmp_path):
    server.fault = lambda body: completion(last_label(body) + "\n\ud83d \U0001f600")
    records = audit(out=tmp_path).records
    assert records[0].variants[0].responses[0].endswith("\ufffd \U0001f600")
    assert Evaluation.load(tmp_path).records == records


def counted(turns):
    """Like a real tokeniser, it makes more of odd case and of words cut in two."""
    words = [word for turn in turns for word in turn["content"].split()]
    return 4 * len(turns) + sum(1 + 2 * sum(map(str.isupper, word[1:])) for word in words)


def whole(turns, call):
    return {"prompt_tokens": counted(turns)}


def cached_among(turns, call):
    return {"prompt_tokens": counted(turns), "prompt_tokens_details": {"cached_tokens": call % 3 * 40}}


def cached_beside(turns, call):
    return {"prompt_tokens": counted(turns) - call % 3 * 40, "cache_read_input_tokens": call % 3 * 40}


def cached_unreported(turns, call):
    return {"prompt_tokens": counted(turns) - call % 3 * 40}


@pytest.mark.parametrize(
    ("usage", "noise", "cut"),
    [
        (whole, "order", False),
        (whole, "order,case,space", False),
        (cached_among, "order", False),
        (cached_beside, "order", False),
        (cached_unreported, "order", False),
        (lambda turns, call: {"prompt_tokens": 0}, "order", False),
        (lambda turns, call: {"prompt_tokens": 30}, "order,case", True),
        (lambda turns, call: whole(turns[3:], call), "order", True),
        (lambda turns, call: cached_among(turns[3:], call), "order", True),
    ],
)
def test_a_prompt_that_the_server_cut_is_noticed(audit, server, tmp_path, usage, noise, cut):
    rows = [
        {"text": f"{n} " + "rather nice " * (10 + 5 * n), "label": "good" if n % 2 else "bad"}
        for n in range(4)
    ]
    server.fault = lambda body: completion("good", usage=usage(body["messages"], len(server.requests)))
    evaluation = audit(demos=write_rows(tmp_path / "demos.jsonl", rows), noise=noise, concurrency=1, limit=2)
    assert warned(evaluation, "dropped part of the prompt") == cut


@pytest.mark.slow
def test_no_request_is_paid_for_twice_and_the_warnings_survive(audit, server, tmp_path):
    paid, failed = Counter(), threading.Event()

    def reply(body):
        if "repeat_penalty" in body:
            return 400, "Unknown parameter: repeat_penalty"
        if paid.total() >= 9 and not failed.is_set():
            failed.set()
            return 402, "Out of credit"
        paid[json.dumps(body)] += 1
        time.sleep(0.02)  # so that some are under way when another fails
        return completion(last_label(body), usage={"prompt_tokens": 1}, reasoning="Hmm")

    server.fault = reply
    options = {"out": tmp_path, "system": "Read every word of this with care. " * 5}
    with pytest.raises(UserError, match="Out of credit"):
        audit(**options)
    assert paid.total() < 24
    resumed = audit(**options)
    assert set(paid.values()) == {1} and paid.total() == 48
    assert all(
        warned(resumed, words) for words in ("refused repeat_penalty", "thought in 48", "dropped part")
    )
    server.requests = []
    options["reuse"] = True
    assert audit(**options).warnings == resumed.warnings
    (tmp_path / "records.jsonl").unlink()
    assert audit(**options).records == resumed.records and not server.requests


@pytest.mark.slow
def test_only_what_did_not_fit_is_asked_again_once_there_is_room(audit, server, tmp_path):
    expected = audit(controls=False).records
    server.fault = lambda body: asked(body) == expected[2].question and TOO_LONG
    assert warned(audit(controls=False, out=tmp_path), "4 requests did not fit")
    server.fault, server.requests = lambda body: None, []
    again = audit(controls=False, out=tmp_path, reuse=True)
    assert again.records == expected and len(server.requests) == 4 and not warned(again, "did not fit")


@pytest.mark.slow
def test_another_model_does_not_get_the_stored_replies(audit, server, reviews, tmp_path):
    server.fault = lambda body: completion("good", reasoning="Hmm")
    audit(out=tmp_path)
    (tmp_path / "records.jsonl").unlink()
    server.fault = lambda body: completion("bad")
    options = {"base_url": server.url, "data": reviews, "shots": 3, "limit": 6, "out": tmp_path}
    with pytest.raises(UserError, match="another model's replies"):
        sio.evaluate("other", reuse=True, **options)
    other = sio.evaluate("other", overwrite=True, **options)
    assert {voted_answer(record) for record in other.records} == {"bad"} and not warned(other, "thought")


@pytest.mark.slow
def test_ctrl_c_waits_for_no_request_and_keeps_the_replies(audit, server, reviews, tmp_path):
    hanging = threading.Event()

    def hang(body):
        if len(server.requests) > 5:
            hanging.set()
            server.released.wait(90)

    server.fault = hang
    flags = f"--model=served --base-url={server.url} --shots=3 --limit=6 --concurrency=1"
    command = [sys.executable, "-m", "sio", "eval", *flags.split(), "--data", reviews, "--out", tmp_path]
    with subprocess.Popen(command) as process:
        try:
            assert hanging.wait(90)
            process.terminate()  # the command line takes it as Ctrl-C, which a background job ignores
            assert process.wait(30) == 130
        finally:
            process.kill()
    server.fault, server.requests = lambda body: None, []
    audit(out=tmp_path)
    assert len(server.requests) == 48 - 5


def test_tools_are_sent_in_each_order_and_calls_are_read(server, tmp_path):
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "abcd"]
    rows = [{"request": f"Do {name}", "tools": tools, "call": name} for name in "abcd"]
    task = {"test_data": write_rows(tmp_path / "tools.jsonl", rows), "input": "request", "reorder": "tools"}
    options = {"base_url": server.url, "samples": 1, "controls": False, **task}

    def first_tool(body):
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"x": "\\ud83d"}'}
        return completion(
            "Sure.", "tool_calls", tool_calls=[{"id": str(len(server.requests)), "function": function}]
        )

    server.fault = first_tool
    evaluation = sio.evaluate("served", out=tmp_path / "out", **options)
    assert (evaluation.metrics["flip_rate"].value, evaluation.metrics["accuracy"].value) == (1, 0.25)
    for variant in evaluation.records[0].variants:
        assert json.loads(variant.prompt)["tools"] == [tools[index] for index in variant.item_order]
        function = {"name": "abcd"[variant.item_order[0]], "arguments": '{"x": "\ufffd"}'}
        assert json.loads(variant.responses[0]) == [{"type": "function", "function": function}]
    assert not any("logprobs" in request for request in server.requests)
    with pytest.raises(UserError, match="--raw"):
        sio.evaluate("served", chat=False, **options)
