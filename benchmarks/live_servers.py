"""Runs the servers that the live benchmarks need, all on loopback."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from socket import socket

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from sio.live.planning import JsonObject
from sio.live.proxy import Proxy, listen
from sio.live.settings import LiveSettings
from sio.live.upstream import Upstream

Script = Callable[[JsonObject], Awaitable[JsonObject]]
"""Takes a request's body, and returns its completion."""

LOOPBACK = "127.0.0.1"

_POLL_SECONDS = 0.01
_KEEP_ALIVE_SECONDS = 75


def completion_of(text: str) -> JsonObject:
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"id": "scripted", "object": "chat.completion", "choices": [choice]}


@contextmanager
def scripted_server(script: Script) -> Iterator[str]:
    async def respond(request: Request) -> Response:
        try:
            body = await request.json()
        except ClientDisconnect:  # a benchmark may kill its client in the middle of a request
            return Response()
        return JSONResponse(await script(body))

    application = Starlette(routes=[Route("/v1/chat/completions", respond, methods=["POST"])])
    config = uvicorn.Config(application, log_config=None, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS)
    with listen(LOOPBACK, 0) as listener, in_a_thread(uvicorn.Server(config), listener) as url:
        yield url


@contextmanager
def proxy_server(base_url: str, settings: LiveSettings) -> Iterator[str]:
    with listen(LOOPBACK, 0) as listener:
        server = Proxy(Upstream(base_url), settings).server(listener)
        with in_a_thread(server, listener) as url:
            yield url


@contextmanager
def in_a_thread(server: uvicorn.Server, listener: socket) -> Iterator[str]:
    url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:
        time.sleep(_POLL_SECONDS)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
