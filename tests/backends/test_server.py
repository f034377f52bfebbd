"""The real client against a server that misbehaves on cue. tests/with_vllm has a real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sio
from sio import UserError


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"key": self.headers["Authorization"]})
        if fault := self.server.fault(body):
            status, reply = fault[0], {"error": {"message": fault[1]}}
        else:  # repeats the last demonstration's label
            last = (
                body["messages"][-2]["content"]
                if "messages" in body
                else body["prompt"].split("Output: ")[-1]
            )
            status, reply = (
                200,
                {"choices": [{"message": {"content": last}, "text": last, "finish_reason": "stop"}]},
            )
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.requests, made.fault = [], lambda body: None
        made.url = f"http://127.0.0.1:{made.server_port}/v1"
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


@pytest.fixture
def audit(server, reviews):
    options = {"base_url": server.url, "data": reviews, "shots": 3, "limit": 6, "concurrency": 3}
    return lambda **changes: sio.evaluate("served", **options | changes)


@pytest.mark.parametrize("chat", [True, False])
def test_a_served_model_is_measured_and_what_it_cannot_give_is_said(audit, server, chat):
    evaluation = audit(chat=chat, require="self_inconsistency<1")
    assert all(v.answers == v.shown[-1:] for record in evaluation.records for v in record.variants)
    assert evaluation.metrics["flip_rate"].value > 0.5 and evaluation.controls["flip_rate"].value == 0
    assert evaluation.metrics["demonstration_reliance"].value == 1
    assert evaluation.unmet == ["self_inconsistency<1: it is unavailable"]
    assert any(
        "Self-Inconsistency" in warning and "unavailable" in warning for warning in evaluation.warnings
    )
    sent = {
        (r["temperature"], r["top_p"], r["top_k"], r["min_p"], r["max_tokens"], r.get("n"))
        for r in server.requests
    }
    assert sent == {(0, 1, -1, 0, 64, None)} and len(server.requests) == 6 * (4 + 3 + 1)


def test_busy_servers_are_retried_and_refused_fields_are_dropped_and_named(audit, server):
    expected, busy = audit().records, iter([429, 503, 500])

    def fault(body):
        if status := next(busy, None):
            return status, "busy"
        if "max_tokens" in body:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return next(
            ((400, f"Unknown parameter: '{name}'") for name in ("top_k", "seed") if name in body), None
        )

    server.fault = fault
    evaluation = audit()
    assert evaluation.records == expected and server.requests[-1]["max_completion_tokens"] == 64
    assert "The server refused seed, top_k" in evaluation.warnings[-1]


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
    assert {r["messages"][-1]["content"] for r in server.requests} >= {r.question for r in expected[4:]}
    assert not any("made-up-secret" in path.read_text() for path in tmp_path.iterdir())


def test_a_dry_run_sends_nothing(audit, server):
    assert audit(dry_run=True).questions == 6 and not server.requests
