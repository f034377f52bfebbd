"""Transient faults, rate limits and the cap on calls: what slows a job, and what may end it."""

import math
import threading
import time

import pytest

from sio import UserError
from sio.backends.server import (
    CallLimitReached,
    Endpoint,
    ServerBackend,
    ServerUsage,
    TokenUsage,
    pacing,
    workers,
)

import faulty_server
from faulty_server import completion, error, warned
from scripted import asked

server = faulty_server.server
audit = faulty_server.audit


TRANSIENT_FAULTS = [
    completion("bad", "error"),
    completion("ba", "abort"),
    completion("", "insufficient_system_resource"),
    completion(None),
    completion("", None),
    error(500, "The moderation service did not respond."),
    error(503, "Content filter unavailable", code="content_filter_error"),
    (200, {"error": {"code": 502, "message": "Provider returned error"}}),
    (200, {"error": {"code": "429", "message": "Slow down"}}),
    (200, {"error": {"message": "The moderation service is unavailable."}}),
    (200, {"choices": [{"message": {"content": "bad"}, "error": {"code": 502, "message": "Lost"}}]}),
]
TRANSIENT_ONCE_IT_HAS_ANSWERED = [
    (200, b"<html>Oops</html>"),
    (200, {"choices": []}),
    (200, {"error": "Oops"}),
]


def answers(evaluation):
    return [
        answer for record in evaluation.records for variant in record.variants for answer in variant.answers
    ]


@pytest.mark.parametrize(
    ("fault", "at"),
    [(fault, 1) for fault in TRANSIENT_FAULTS] + [(fault, 2) for fault in TRANSIENT_ONCE_IT_HAS_ANSWERED],
)
def test_a_transient_fault_is_retried_and_leaves_no_trace(audit, server, fault, at):
    server.fault = lambda body: fault if len(server.requests) in (at, at + 1) else completion("good")
    evaluation = audit(limit=1, controls=False, concurrency=1)
    assert answers(evaluation) == ["good"] * 4 and len(server.requests) == 4 + 2
    assert not warned(evaluation, "requests")


def test_an_empty_reply_that_the_model_chose_is_not_retried(audit, server):
    server.fault = lambda body: completion("" if len(server.requests) == 2 else "good")
    assert answers(audit(limit=1, controls=False, concurrency=1)) == ["good", None, "good", "good"]


@pytest.mark.parametrize(
    ("fault", "position"),
    [(completion(None), 0), (error(500, "Moderation crashed"), 2), (error(400, "Cannot process this"), 0)],
)
def test_a_prompt_that_keeps_failing_is_left_out_and_asked_again_later(
    audit, server, tmp_path, fault, position
):
    options = {"limit": 3, "controls": False}
    expected = audit(**options).records
    server.fault = lambda body: asked(body) == expected[position].question and fault
    evaluation = audit(out=tmp_path, **options)
    assert evaluation.records[position].flipped is None and warned(evaluation, "kept failing on 4 requests")
    assert not warned(evaluation, "did not fit") and not warned(evaluation, "own defaults")
    others = [index for index in range(3) if index != position]
    assert all(evaluation.records[index] == expected[index] for index in others)

    server.fault = lambda body: None
    server.requests = []
    again = audit(out=tmp_path, reuse=True, **options)
    assert again.records == expected and len(server.requests) == 4 and not warned(again, "kept failing")


def test_a_server_that_answers_only_the_probe_is_an_error(audit, server):
    server.fault = lambda body: len(body["messages"]) > 1 and (400, "No")
    with pytest.raises(UserError, match="It answers other prompts"):
        audit(limit=1, controls=False)


@pytest.mark.parametrize("fault", [completion("bad", "abort"), error(500, "Moderation is down")])
def test_an_outage_stops_the_job_and_the_same_command_resumes(audit, server, tmp_path, fault):
    options = {"limit": 2, "controls": False, "concurrency": 1}
    expected = audit(**options).records
    server.requests = []
    server.fault = lambda body: len(server.requests) > 5 and fault
    with pytest.raises(UserError, match="same command resumes"):
        audit(out=tmp_path, **options)
    server.fault = lambda body: None
    server.requests = []
    assert audit(out=tmp_path, **options).records == expected and len(server.requests) == 8 - 5


def test_a_400_for_reaching_the_token_limit_is_a_reply_that_was_cut_off(audit, server):
    first = audit(limit=1).records[0].question
    message = "Could not finish the message because max_tokens or model output limit was reached."
    server.fault = lambda body: asked(body) == first and (400, message)
    server.requests = []
    evaluation = audit(limit=3, controls=False, max_new_tokens=64)
    assert all(
        variant.cut_off == [True] and not variant.refused for variant in evaluation.records[0].variants
    )
    assert len(server.requests) == 12 and not warned(evaluation, "own defaults")


class Clock:
    """Stands in for the time in the rate limiter, so that minutes of waiting take none."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        self.now += 1e-6
        return self.now

    def sleep(self, seconds, stop):
        self.now += seconds


@pytest.fixture
def clock(server, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "sleep_unless_stopped", clock.sleep)
    monkeypatch.setattr(pacing, "_FIRST_BACKOFF", 0.5)
    return clock


@pytest.mark.parametrize("headers", [{"Retry-After-Ms": "20"}, {}])
def test_a_server_that_allows_500_requests_a_minute_gets_all_of_them(audit, server, clock, headers):
    allowed_at = [-math.inf]
    lock = threading.Lock()

    def limit(body):
        with lock:
            if clock.now - allowed_at[-1] < 60 / 500:
                return 429, "Rate limit reached", headers
            allowed_at.append(clock.now)
            return None

    expected = audit().records
    server.fault = limit
    assert audit(concurrency=8).records == expected


def test_the_pace_settles_near_what_the_server_allows(clock):
    limiter = pacing.RateLimiter()
    allowed_at = [-math.inf]
    rejected = 0
    while len(allowed_at) <= 500:
        now = limiter.wait_for_turn(threading.Event())
        if now - allowed_at[-1] < 60 / 500:
            rejected += 1
            assert limiter.slow_down(now, 0.02, "Too fast.")
        else:
            allowed_at.append(now)
            limiter.speed_up()
    assert rejected < 100 and clock.now < 2 * 60


GEMINI_DETAILS = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "200s"}]


@pytest.mark.parametrize(
    "limited",
    [
        (429, "Slow down", {"Retry-After": "200"}),
        (429, "Slow down", {"Retry-After-Ms": "200000"}),
        (429, [{"error": {"code": 429, "message": "You exceeded your quota.", "details": GEMINI_DETAILS}}]),
    ],
)
def test_the_wait_that_a_server_asks_for_is_kept_for_as_long_as_the_job_progresses(
    audit, server, clock, limited
):
    times = []

    def limit(body):
        times.append(clock.now)
        return len(times) % 2 and limited

    server.fault = limit
    assert len(audit(limit=1, controls=False, concurrency=1).records) == 1
    waits = [after - before for before, after in zip(times[::2], times[1::2], strict=True)]
    assert waits == pytest.approx([200] * 4, abs=0.1)


def test_one_workers_rate_limit_holds_back_the_others(clock):
    limiter = pacing.RateLimiter()
    stop = threading.Event()
    limiter.slow_down(limiter.wait_for_turn(stop), 30, "Too fast.")
    first, second = limiter.wait_for_turn(stop), limiter.wait_for_turn(stop)
    assert first >= 30 and second >= first + 0.01


@pytest.mark.parametrize(("headers", "most_requests"), [({}, 25), ({"Retry-After": "86400"}, 1)])
def test_a_rate_limit_that_lets_nothing_through_stops_the_job(audit, server, clock, headers, most_requests):
    server.fault = lambda body: (429, "Daily quota used", headers)
    with pytest.raises(UserError, match=r"Daily quota used.*10 minutes.*resumes"):
        audit(concurrency=1)
    assert len(server.requests) <= most_requests


@pytest.mark.slow
def test_a_request_that_hangs_is_logged_retried_and_given_up(audit, server, caplog, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_BETWEEN_LOG_LINES", 0.05)
    server.fault = lambda body: server.released.wait(60) and None
    with caplog.at_level("INFO", "sio"), pytest.raises(UserError, match=r"no reply .* 0\.2 s \(--timeout"):
        audit(timeout=0.2, concurrency=1)
    assert "Retry 2 of 2" in caplog.text and "Waiting for" in caplog.text


@pytest.fixture
def first_batch(audit, server, monkeypatch):
    """Returns the task and the first batch of requests of a real audit."""
    batches = []
    generate = ServerBackend.generate

    def record(backend, requests, *arguments):
        batches.append((backend.data, requests))
        generate(backend, requests, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ServerBackend, "generate", record)
        audit(limit=3, controls=False)
    server.requests = []
    return max(batches, key=lambda batch: len(batch[1]))


@pytest.mark.parametrize(
    "cached",
    [
        {"prompt_tokens_details": {"cached_tokens": 64}},
        {"prompt_cache_hit_tokens": 64},
        {"cache_read_input_tokens": 64},
    ],
)
def test_every_call_and_token_is_counted(server, first_batch, cached):
    data, requests = first_batch
    usage = {"prompt_tokens": 100, "completion_tokens": 3, **cached}
    faults = iter(
        [(503, "Busy"), (429, "Slow down"), (400, "No seed"), completion("go", "abort", usage=usage)]
    )
    server.fault = lambda body: next(faults, completion("good", usage=usage))
    backend = ServerBackend(data, Endpoint(server.url, 1, 10), "served")
    replies = {}
    backend.generate(requests[:2], 8, replies.__setitem__)
    assert replies[1].usage == TokenUsage(prompt_tokens=100, completion_tokens=3, cached_tokens=64)
    assert backend.usage() == backend.for_task(data).usage() == ServerUsage(len(server.requests), 300, 9, 192)
    assert len(server.requests) == 6


@pytest.mark.parametrize("max_calls", [0, 3])
def test_the_cap_on_calls_is_hard_and_replies_under_way_are_handed_over(server, first_batch, max_calls):
    data, requests = first_batch
    server.fault = lambda body: time.sleep(0.05)  # so that the cap is reached while these are under way
    backend = ServerBackend(data, Endpoint(server.url, 4, 10, max_calls=max_calls), "served")
    replies = {}
    with pytest.raises(CallLimitReached):
        backend.generate(requests, 8, replies.__setitem__)
    assert len(replies) == len(server.requests) == backend.usage().calls == max_calls


def test_retries_count_towards_the_cap(server, first_batch):
    data, requests = first_batch
    server.fault = lambda body: (503, "Busy")
    backend = ServerBackend(data, Endpoint(server.url, 1, 10, max_calls=2), "served")
    with pytest.raises(CallLimitReached):
        backend.generate(requests, 8, lambda index, reply: None)
    assert len(server.requests) == 2
