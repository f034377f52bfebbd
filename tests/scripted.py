"""A model whose truth is known, behind a real OpenAI-compatible server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import sio
from sio.backends.server import pacing

CUT_OFF = {"message": {"content": "Let me think"}, "finish_reason": "length"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = self.server.script(body)
        if isinstance(choice, str):
            choice = {"message": {"content": choice}, "finish_reason": "stop"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(script):
    """Yields the base URL. `script` takes a request's body, and returns a reply's text or a whole choice."""
    short_pauses = patch.object(pacing, "_FIRST_BACKOFF", 0.0001)
    with short_pauses, _Server(("127.0.0.1", 0), _Handler) as server:
        server.script = script
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()  # left running, its thread would spin on the closed socket


def audit(script, **options):
    with serving(script) as url:
        return sio.evaluate("scripted", base_url=url, **{"controls": False} | options)


def asked(body):
    """Returns the text of a request's last message."""
    return body["messages"][-1]["content"]
