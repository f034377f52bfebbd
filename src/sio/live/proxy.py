"""The ASGI application behind `sio serve`, and the server that runs it."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import httpx2
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sio.live.answering import LiveRequest, is_chat_completion, plan_without_blocking
from sio.live.planning import MAX_BODY_BYTES
from sio.live.request_log import RequestLog
from sio.live.settings import LiveSettings
from sio.live.upstream import BodyTooLarge, Upstream, end_to_end, read_limited
from sio.support.errors import UserError

SHUTDOWN_SECONDS = 30

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none is closed just as a request is sent on it."""
_CLIENT_CLOSED_REQUEST = 499


class Proxy:
    def __init__(self, upstream: Upstream, settings: LiveSettings, log: RequestLog | None = None) -> None:
        self._upstream = upstream
        self._settings = settings
        self._log = log

    def server(self, listener: socket.socket) -> uvicorn.Server:
        """Returns the server, to be run with `sockets=[listener]`."""
        address = listener.getsockname()[0]
        # Otherwise a web page could reach a loopback port by pointing a name of its own at it.
        is_loopback = ipaddress.ip_address(address).is_loopback
        hosts = ["localhost", "[::1]", address] if is_loopback else ["*"]
        application = Starlette(
            routes=[Route("/{path:path}", self._handle, methods=_METHODS)],
            middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)],
            lifespan=self._lifespan,
        )
        config = uvicorn.Config(
            application,
            log_config=None,
            access_log=False,  # a query may hold a key
            server_header=False,
            date_header=False,
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        return uvicorn.Server(config)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self._upstream.close()

    async def _handle(self, request: Request) -> Response:
        url = self._upstream.url_for(request.scope["raw_path"], request.scope["query_string"])
        if url is None:
            return _error(HTTPStatus.NOT_FOUND, "The proxy passes on only plain paths under /v1/.")
        try:
            if is_chat_completion(request.method, url.path):
                return await self._handle_chat(request, url)
            has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
            content = request.stream() if has_body else b""
            outgoing = self._upstream.request(request.method, url, request.headers.raw, content)
            return _RelayedResponse(await self._upstream.open(outgoing))
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        except httpx2.TimeoutException:
            return _error(HTTPStatus.GATEWAY_TIMEOUT, "The server behind the proxy did not answer in time.")
        except (httpx2.HTTPError, BodyTooLarge) as error:
            message = f"The server behind the proxy gave no usable answer ({type(error).__name__})."
            return _error(HTTPStatus.BAD_GATEWAY, message)

    async def _handle_chat(self, request: Request, url: httpx2.URL) -> Response:
        try:
            if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise BodyTooLarge
            content = await read_limited(request.stream())
        except BodyTooLarge:
            message = f"A chat request may have {MAX_BODY_BYTES // 2**20} MiB at most."
            return _error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

        # A caller who has left should cost no more calls. Once the body is read, the only event is that.
        outgoing = self._upstream.request(request.method, url, request.headers.raw, content)
        answering = asyncio.create_task(self._answer(outgoing))
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
        finally:
            answering.cancel()
            leaving.cancel()

        response = answering.result()
        if self._log:
            await asyncio.to_thread(self._log.add, content, getattr(response, "body", b""))
        return response

    async def _answer(self, outgoing: httpx2.Request) -> Response:
        plan = await plan_without_blocking(self._settings, outgoing.content)
        answer = await LiveRequest(plan, outgoing, self._upstream.send).respond() if plan else None
        if answer is None:
            return _RelayedResponse(await self._upstream.open(outgoing))
        response = Response(answer.content, answer.status_code)
        response.raw_headers = end_to_end(answer.headers.raw)
        return response


class _RelayedResponse(StreamingResponse):
    """Passes on the server's response byte for byte, as it arrives."""

    def __init__(self, upstream: httpx2.Response) -> None:
        super().__init__(upstream.aiter_raw(), upstream.status_code)
        self.raw_headers = end_to_end(upstream.headers.raw)
        self._upstream = upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._upstream.aclose()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port.") from None
    # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _error(status: HTTPStatus, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "sio_proxy_error", "code": None}}, status)
