"""Each remedy, through the official client: wrapped, wrapped and async, and behind the proxy."""

import asyncio
import itertools
import json
import math
from contextlib import ExitStack
from dataclasses import replace

import live_scripts
import openai
import pytest
from live_scripts import (
    CITIES,
    documents,
    error,
    few_shot,
    good_one,
    judged,
    last_label,
    number_of,
    shown_documents,
    user,
    with_log_probs,
)
from pydantic import BaseModel
from starlette.responses import Response, StreamingResponse

import sio
from benchmarks.live_servers import proxy_server
from sio.data.dataset import load_task
from sio.evaluation.remedies import measure_calibration
from sio.inference.remedies import Remedy, canonical_order
from sio.live.settings import read_settings
from sio.meaning import LocalComparer
from sio.storage.remedy import Calibration, SavedRemedy

from conftest import write_rows

WAYS = ["sync", "async", "proxy"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("add", "sub", "mul")]
# Under `canonical`, the server sees these in the reverse order.
BACKWARDS = [CITIES[index] for index in reversed(canonical_order(CITIES))]

running_upstream = live_scripts.running_upstream
upstream = live_scripts.upstream


@pytest.fixture
def ask(upstream):
    def ask(script, messages, remedy="vote", way="sync", options=(), **fields):
        upstream.script = script
        request = {"model": "m", "messages": messages} | fields
        if way == "async":
            return asyncio.run(ask_async(remedy, dict(options), request))
        with ExitStack() as stack:
            url = upstream.url
            if way == "proxy":
                url = stack.enter_context(proxy_server(url, read_settings(remedy, **dict(options))))
            client = stack.enter_context(openai.OpenAI(base_url=url, api_key="key", max_retries=0))
            if way == "sync":
                client = sio.wrap(client, remedy, **dict(options))
            reply = client.chat.completions.create(**request)
            return list(reply) if fields.get("stream") else reply

    async def ask_async(remedy, options, request):
        plain = openai.AsyncOpenAI(base_url=upstream.url, api_key="key", max_retries=0)
        async with sio.wrap(plain, remedy, **options) as client:
            reply = await client.chat.completions.create(**request)
            return [chunk async for chunk in reply] if request.get("stream") else reply

    return ask


def text_of(reply):
    return reply.choices[0].message.content


def in_turn(*replies):
    """Gives the first reply to the order given, and the others as they are asked for."""
    first, *others = replies
    remaining = iter(others)
    return lambda body: first if body["messages"] in (documents(), few_shot()) else next(remaining)


@pytest.mark.parametrize("way", WAYS)
def test_a_vote_overrules_the_order_given_and_cites_in_the_callers_numbering(ask, upstream, way):
    def script(body):
        return "Oslo [1]" if shown_documents(body) == CITIES else f"Rome [{number_of(body, CITIES[1])}]"

    reply = ask(script, documents(), way=way)
    assert text_of(reply) == "Rome [2]"
    assert reply.sio == {"calls": 4, "agreement": 0.75, "review": False}
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (48, 16)
    assert {request.headers["authorization"] for request in upstream.requests} == {"Bearer key"}


@pytest.mark.parametrize("way", WAYS)
def test_calls_go_out_together_and_a_settled_vote_stops(ask, upstream, way):
    barrier = asyncio.Barrier(2)

    async def script(_):
        await asyncio.wait_for(barrier.wait(), 10)
        return "red"

    assert ask(script, few_shot(), way=way).sio == {"calls": 2, "agreement": 1.0, "review": False}
    assert len(upstream.bodies) == 2


def test_a_vote_stops_at_a_stated_confidence(ask):
    sure = ask(lambda _: with_log_probs({"red": 0.95, "blue": 0.05}), few_shot(), options={"confidence": 0.9})
    unsure = ask(lambda _: with_log_probs({"red": 0.6, "blue": 0.4}), few_shot(), options={"confidence": 0.9})
    assert sure.sio == {"calls": 1, "agreement": None, "review": False}
    assert sure.choices[0].logprobs is None
    assert unsure.sio["calls"] == 2


def test_a_server_that_refuses_log_probs_still_gets_a_vote(ask):
    reply = ask(
        lambda body: error(400) if "logprobs" in body else "red", few_shot(), options={"confidence": 0.9}
    )
    assert (text_of(reply), reply.sio["agreement"], reply.sio["review"]) == ("red", 1.0, False)


def test_check_keeps_the_given_orders_answer(ask):
    reply = ask(last_label, few_shot(), "check", options={"variants": 4})
    assert (text_of(reply), reply.sio) == ("black", {"calls": 4, "agreement": 0.25, "review": True})


def test_canonical_makes_one_request_of_every_order(ask, upstream):
    for items in itertools.permutations(CITIES[:3]):
        reply = ask(lambda body: f"It is Rome [{number_of(body, CITIES[1])}].", documents(items), "canonical")
        assert text_of(reply) == f"It is Rome [{items.index(CITIES[1]) + 1}]."
        assert reply.sio == {"calls": 1, "agreement": None, "review": False}
    assert len({json.dumps(body) for body in upstream.bodies}) == 1


@pytest.mark.parametrize(
    ("question", "written", "renumbered"),
    [
        ("Why?", "Document 1 lists 2 cities [2, 3].", "Document 4 lists 2 cities [2, 3]."),
        (
            "Why?",
            '```json\n{"why": "x [1]", "sources": [2]}\n```',
            '```json\n{"why": "x [4]", "sources": [3]}\n```',
        ),
        ("Which document is most relevant?", "2", "3"),
        ("Rank them.", "[2] > [1] > [4] > [3]", "[3] > [4] > [1] > [2]"),
        ("Rank them.", "[2, 1, 4, 3]", "[3, 4, 1, 2]"),
        ("Rank them.", "1. [2] has 3 facts\n2. [1]\n3. [4]", "1. [3] has 3 facts\n2. [4]\n3. [1]"),
        ("Rank them.", '{"ranking": [2, 1, 4]}', '{"ranking": [3, 4, 1]}'),
    ],
)
def test_a_reply_keeps_its_form_when_it_is_renumbered(ask, question, written, renumbered):
    reply = ask(lambda _: written, documents(BACKWARDS, question), "canonical")
    assert (text_of(reply), reply.sio["review"]) == (renumbered, False)


@pytest.mark.parametrize(
    ("written", "renumbered"),
    [
        ("A", "B"),
        (
            "A good answer has vitamin C. Response B is thin.\n[[A]]",
            "A good answer has vitamin C. Response A is thin.\n[[B]]",
        ),
        (
            "The first response is clearer, so A is better than B.",
            "The second response is clearer, so B is better than A.",
        ),
        ('{"reason": "B is wrong", "winner": "A"}', '{"reason": "A is wrong", "winner": "B"}'),
        ("[[A>>B]]", "[[B>>A]]"),
    ],
)
def test_a_judges_reasoning_is_renumbered_with_its_verdict(ask, written, renumbered):
    responses = ["It is good.", "It is poor."]
    swapped = [responses[index] for index in reversed(canonical_order(responses))]
    reply = ask(lambda _: written, judged(*swapped), "canonical")
    assert (text_of(reply), reply.sio["calls"]) == (renumbered, 1)


def test_ids_that_move_with_their_documents_are_left_alone(ask):
    listed = "\n".join(
        f'<document id="{number}">{city}</document>'
        for number, city in zip((3, 1, 4, 2), BACKWARDS, strict=True)
    )
    assert text_of(ask(lambda _: "Rome [1]", user(f"{listed}\n\nWhich city?"), "canonical")) == "Rome [1]"


def test_a_number_that_may_name_a_document_is_not_guessed_at(ask):
    reply = ask(
        lambda body: str(number_of(body, BACKWARDS[0])), documents(BACKWARDS, "Question: Where?"), "canonical"
    )
    assert (text_of(reply), reply.sio) == ("1", {"calls": 2, "agreement": None, "review": True})


def test_a_judge_that_agrees_with_itself_keeps_its_reply(ask):
    reply = ask(lambda body: f"I thought hard. [[{good_one(body)}]]", judged())
    assert (text_of(reply), reply.sio) == (
        "I thought hard. [[A]]",
        {"calls": 2, "agreement": 1.0, "review": False},
    )


@pytest.mark.parametrize(
    ("instruction", "written", "expected"),
    [
        ("Reply with [[A]] or [[B]], or [[C]] for a tie.", "Response A is fuller. [[A]]", "[[C]]"),
        ("End with [[A>B]], [[B>A]] or [[A=B]].", "So: [[A>B]]", "[[A=B]]"),
        ("Answer A, B or Tie.", "A", "Tie"),
        ("Answer A or B, or C if they are equal.", "A", "C"),
        (
            'End with "Verdict: A", "Verdict: B" or "Verdict: tie".',
            "It is fuller.\n**Verdict:** A",
            "**Verdict:** tie",
        ),
        (
            'The winner is "A", "B" or "tie".',
            '{"reason": "x", "winner": "A"}',
            '{"reason": "x", "winner": "tie"}',
        ),
        ("Answer A or B. Do not declare a tie.", "Verdict: A", "Verdict: A"),
    ],
)
def test_a_judge_that_follows_the_position_gives_a_tie_in_its_own_form(ask, instruction, written, expected):
    reply = ask(lambda _: written, judged(ask=instruction))
    assert (text_of(reply), reply.sio["calls"], reply.sio["review"]) == (expected, 2, True)


@pytest.mark.parametrize(
    "form", ["[{}] > [{}] > [{}] > [{}]", '{{"ranking": [{}, {}, {}, {}]}}', "Top: {}, {}, {}, {}"]
)
def test_a_fused_ranking_is_written_in_the_models_form(ask, form):
    rankings = iter([(1, 2, 3, 0), (2, 1, 0, 3), (2, 3, 1, 0)])

    def script(body):
        ranking = (1, 2, 3, 0)[::-1] if shown_documents(body) == CITIES else next(rankings)
        return form.format(*(number_of(body, CITIES[item]) for item in ranking))

    # The ranks add up to 8, 6, 3 and 7, and no reply has this order.
    reply = ask(script, documents(ask="Rank them by warmth."))
    assert (text_of(reply), reply.sio["calls"]) == (form.format(3, 2, 4, 1), 4)


def test_scores_are_averaged(ask):
    script = in_turn("It has 2 faults. Score: 7/10", "Score: 8/10", "Score: 8/10", "Score: 7/10")
    assert text_of(ask(script, documents())) == "It has 2 faults. Score: 7.5/10"


@pytest.mark.parametrize("way", WAYS)
def test_tool_calls_keep_their_shape_in_a_stream(ask, way):
    def script(body):
        name = "add" if body["tools"] == TOOLS else "mul"
        call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": '{"x": 2}'}}
        return {
            "message": {"role": "assistant", "content": None, "tool_calls": [call]},
            "finish_reason": "tool_calls",
        }

    chunks = ask(
        script, user("Double 2."), way=way, tools=TOOLS, stream=True, stream_options={"include_usage": True}
    )
    [call] = chunks[1].choices[0].delta.tool_calls
    assert (call.index, call.id, call.function.name, call.function.arguments) == (
        0,
        "call_1",
        "mul",
        '{"x": 2}',
    )
    assert chunks[-2].choices[0].finish_reason == "tool_calls"
    assert (chunks[-1].usage.total_tokens, chunks[0].sio["calls"]) == (48, 4)


def test_the_clients_helpers_work_and_the_original_is_unchanged(upstream):
    class CitedCity(BaseModel):
        city: str
        sources: list[int]

    upstream.script = lambda body: json.dumps({"city": "Rome", "sources": [number_of(body, CITIES[1])]})
    plain = openai.OpenAI(base_url=upstream.url, api_key="key")
    completions = sio.wrap(sio.wrap(plain, "vote"), "canonical").with_options(timeout=30).chat.completions
    request = {"model": "m", "messages": documents(BACKWARDS)}
    expected = CitedCity(city="Rome", sources=[BACKWARDS.index(CITIES[1]) + 1])

    parsed = completions.parse(response_format=CitedCity, **request)
    assert (parsed.choices[0].message.parsed, parsed.sio["calls"], len(upstream.bodies)) == (expected, 1, 1)
    with completions.stream(response_format=CitedCity, **request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == expected
    assert completions.with_raw_response.create(**request).parse().sio["calls"] == 1
    assert not hasattr(plain.chat.completions.create(**request), "sio")


@pytest.mark.parametrize("way", WAYS)
def test_a_request_with_no_list_goes_through_untouched(ask, upstream, way):
    events = ['data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n', "data: [DONE]\n\n"]
    [chunk] = ask(lambda _: StreamingResponse(iter(events)), user("Hello."), way=way, stream=True)
    assert chunk.choices[0].delta.content == "Hi" and not hasattr(chunk, "sio")
    assert upstream.bodies == [{"model": "m", "messages": user("Hello."), "stream": True}]


@pytest.mark.parametrize("way", WAYS)
def test_the_servers_error_passes_through(ask, way):
    with pytest.raises(openai.RateLimitError, match="Slow down") as raised:
        ask(lambda _: error(429, "Slow down"), documents(), way=way)
    assert raised.value.request_id == "r1"


@pytest.mark.parametrize("remedy", ["vote", "check", "canonical"])
@pytest.mark.parametrize(
    "fault",
    [
        error(500),
        Response("<html>"),
        {"message": {"content": "Let me"}, "finish_reason": "length"},
        {"message": {"content": None, "refusal": "No."}, "finish_reason": "stop"},
    ],
)
def test_a_failed_extra_call_leaves_the_plain_answer(ask, remedy, fault):
    reply = ask(
        lambda body: "Rome" if shown_documents(body) == BACKWARDS else fault, documents(BACKWARDS), remedy
    )
    assert (text_of(reply), reply.sio) == ("Rome", {"calls": 2, "agreement": None, "review": True})


def test_an_extra_call_that_hangs_is_given_up(upstream):
    released = asyncio.Event()

    async def script(body):
        if shown_documents(body) != CITIES:
            await released.wait()
        return "Rome"

    upstream.script = script
    with proxy_server(upstream.url, replace(read_settings("vote"), min_wait_seconds=0.05)) as url:
        reply = openai.OpenAI(base_url=url, api_key="key").chat.completions.create(
            model="m", messages=documents()
        )
    assert (text_of(reply), reply.sio["review"]) == ("Rome", True)


def test_an_extra_call_does_not_take_the_plain_calls_place_at_a_busy_server(ask):
    plain_replies = iter([error(429), "Rome"])
    reply = ask(lambda body: next(plain_replies) if shown_documents(body) == CITIES else "Oslo", documents())
    assert (text_of(reply), reply.sio) == ("Rome", {"calls": 3, "agreement": None, "review": True})


def test_an_idempotency_key_goes_with_one_call_only(ask, upstream):
    ask(lambda _: "Rome", documents(), extra_headers={"Idempotency-Key": "once"})
    assert sorted(request.headers.get("idempotency-key", "") for request in upstream.requests) == ["", "once"]


def test_meanings_are_compared_off_the_event_loop(ask, monkeypatch):
    def compare(_, pairs):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return [True] * len(pairs)

    monkeypatch.setattr(LocalComparer, "_compare", compare)
    reply = ask(in_turn("The warm city is Rome.", "It is Rome that is warm."), documents(), way="async")
    assert (text_of(reply), reply.sio) == (
        "The warm city is Rome.",
        {"calls": 2, "agreement": 1.0, "review": False},
    )


@pytest.mark.slow
def test_the_real_comparer_lets_two_wordings_outvote_the_order_given(upstream):
    wordings = iter(["The warm city is Rome [{}].", "According to [{}], the warm city is clearly Rome."] * 2)

    def script(body):
        if shown_documents(body) == CITIES:
            return "The warm city is Oslo [1]."
        return next(wordings).format(number_of(body, CITIES[1]))

    upstream.script = script
    with proxy_server(upstream.url, replace(read_settings("vote"), min_wait_seconds=600)) as url:
        completions = openai.OpenAI(base_url=url, api_key="key").chat.completions
        reply = completions.create(model="m", messages=documents())
    assert (text_of(reply), reply.sio["agreement"]) == ("The warm city is Rome [2].", 0.75)


def test_a_comparer_that_fails_leaves_the_plain_answer_and_logs_no_text(ask, monkeypatch, caplog):
    def refuse(_, pairs):
        raise sio.UserError(pairs[0].first)

    monkeypatch.setattr(LocalComparer, "_compare", refuse)
    reply = ask(in_turn("The warm city is Rome.", "It is Rome that is warm."), documents())
    assert (text_of(reply), reply.sio["review"]) == ("The warm city is Rome.", True)
    assert "Rome" not in caplog.text


def test_a_saved_position_bias_is_taken_out_of_one_call(ask, tmp_path):
    calibration = Calibration(positions=["A", "B"], position_shifts={2: [-1.0, 1.0]})
    fields = {"model": "m", "labels": ("A", "B"), "prompt": "", "answer": "label"}
    SavedRemedy(name="check", variants=1, calibration=calibration, **fields).write(tmp_path / "remedy.json")

    def script(_):
        return with_log_probs({"A": 0.7, "B": 0.3})

    reply = ask(script, judged(), tmp_path / "remedy.json")
    assert (text_of(reply), reply.sio) == ("B", {"calls": 1, "agreement": None, "review": False})
    other_model = ask(script, judged(), tmp_path / "remedy.json", model="other")
    assert (text_of(other_model), other_model.sio["review"]) == ("A", True)


@pytest.mark.slow
def test_what_was_audited_is_what_is_deployed(ask, upstream, tmp_path):
    def script(body):
        """The last demonstration's label counts for more than the evidence does."""
        evidence = float(body["messages"][-1]["content"].split()[-1])
        good = 1 / (1 + math.exp(-evidence - (3 if last_label(body) == "good" else -3)))
        return with_log_probs({"good": good, "bad": 1 - good})

    upstream.script = script
    labels = ["good", "bad", "good", "bad"]
    demos = [{"text": f"demo {number}", "label": label} for number, label in enumerate(labels)]
    rows = [{"text": f"row {n} {(-1) ** n * (1 + n / 20)}", "label": labels[n % 2]} for n in range(12)]
    files = {
        "test_data": write_rows(tmp_path / "rows.jsonl", rows),
        "demos": write_rows(tmp_path / "demos.jsonl", demos),
    }
    audit = sio.evaluate("m", base_url=upstream.url, variants=3, controls=False, **files)
    audited = [body["messages"] for body in upstream.bodies]
    data = load_task(audit.identity.task)
    calibration = measure_calibration(audit.records, data.task, {"good": 0.5, "bad": 0.5})
    saved = SavedRemedy(
        name="vote",
        variants=3,
        calibration=calibration,
        model="m",
        labels=data.task.labels,
        prompt="",
        list="demonstrations",
        answer=data.task.answer,
        uses_probabilities=True,
        orders=[variant.order for variant in audit.records[0].variants],
        demonstrations=[shown.text for shown in data.demonstration],
    )
    saved.write(tmp_path / "remedy.json")

    for record in audit.records:
        given = [messages for messages in audited if messages[-1]["content"] == record.question]
        [messages] = [
            m
            for m in given
            if [t["content"] for t in m if t["role"] == "user"][:-1] == list(saved.demonstrations)
        ]
        reply = ask(script, messages, tmp_path / "remedy.json")
        assert text_of(reply) == Remedy("vote", calibration).apply(record).ballot.answer == record.target
        assert not reply.sio["review"]
    assert all(body["messages"] in audited for body in upstream.bodies)
    assert ask(script, few_shot(labels[:3], "row 2"), tmp_path / "remedy.json").sio["review"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remedy": "swap"}, "canonical, check, vote or an audit's remedy.json"),
        ({"remedy": "vote", "variants": 17}, "less than or equal to 16"),
        ({"remedy": "check", "confidence": 0.9}, "when a vote stops"),
        ({"remedy": "vote", "list": "("}, "no regular expression"),
        ({"remedy": "vote", "answer": "mine.py:read"}, "--answer is one of"),
    ],
)
def test_bad_options_are_refused_at_once(upstream, options, message):
    with pytest.raises(sio.UserError, match=message):
        sio.wrap(openai.OpenAI(base_url=upstream.url, api_key="key"), **options)
