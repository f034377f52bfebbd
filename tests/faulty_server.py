"""A real server on loopback that misbehaves on cue, with fixtures that audit it.

A test sets `server.fault` to a function of a request's body. That returns the status, the response and
optionally its headers, or something false for the usual reply: the label of the last demonstration.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import sio
from sio.backends.server import pacing


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"key": self.headers["Authorization"], "path": self.path})
        status, response, *headers = self.server.fault(body) or completion(last_label(body))
        if status != 200 and isinstance(response, str):
            response = {"error": {"message": response}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        for name, value in dict(*headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response if isinstance(response, bytes) else json.dumps(response).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A client that has given up is no fault."""


def last_label(body):
    if "prompt" in body:
        return body["prompt"].split("Output: ")[-1]
    messages = body["messages"]
    return messages[-2]["content"] if len(messages) > 1 else "{}"


def completion(content, finish="stop", logprobs=None, usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish, "logprobs": logprobs}
    return 200, {
        "choices": [choice | {"text": content if isinstance(content, str) else None}],
        "usage": usage,
    }


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def warned(evaluation, words):
    return any(words in warning for warning in evaluation.warnings)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(pacing, "_FIRST_BACKOFF", 0.0001)
    with Server(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        running.fault = lambda body: None
        running.released = threading.Event()
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.released.set()
        running.shutdown()


@pytest.fixture
def audit(server, reviews):
    options = {"base_url": server.url, "data": reviews, "shots": 3, "limit": 6, "concurrency": 3}
    return lambda **changes: sio.evaluate("served", **options | changes)
