"""The proxy's connection to its one server.

It uses a bare transport in place of an HTTP client. So it follows no redirect, keeps no cookie from one
caller for the next, and takes no key or proxy from the environment.
"""

import re
from collections.abc import AsyncIterator, Iterable
from urllib.parse import unquote_to_bytes

import httpx2

from sio.live.planning import MAX_BODY_BYTES
from sio.live.responses import BODY_HEADERS
from sio.support.errors import UserError

Headers = list[tuple[bytes, bytes]]

PATH_PREFIX = b"/v1"
READ_TIMEOUT_SECONDS = 600

_CONNECT_TIMEOUT_SECONDS = 10
_IDLE_CONNECTIONS = 32
_IDLE_SECONDS = 2
"""Less than the 5 after which uvicorn and llama.cpp close a connection, so none closes as it is reused."""
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect"}
_HOP_BY_HOP |= {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection", b"host"}
_LEAVES_ITS_FOLDER = re.compile(rb"(?:^|[/\\])\.\.?(?:$|[/\\;])|%|[\x00-\x1f]")


class BodyTooLarge(Exception):
    pass


class Upstream:
    def __init__(self, base_url: str) -> None:
        self.url = _checked_url(base_url)
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=_IDLE_CONNECTIONS, keepalive_expiry=_IDLE_SECONDS
        )
        self._transport = httpx2.AsyncHTTPTransport(limits=limits)
        self._timeout = httpx2.Timeout(READ_TIMEOUT_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS).as_dict()

    def url_for(self, raw_path: bytes, query: bytes) -> httpx2.URL | None:
        """Returns the server's address for a path under /v1, or None for any that could lead elsewhere."""
        if not raw_path.startswith(PATH_PREFIX + b"/") or _LEAVES_ITS_FOLDER.search(
            unquote_to_bytes(raw_path)
        ):
            return None
        path = self.url.raw_path.rstrip(b"/") + raw_path.removeprefix(PATH_PREFIX)
        try:
            return self.url.copy_with(raw_path=path + b"?" + query if query else path)
        except (httpx2.InvalidURL, UnicodeError):
            return None

    def request(
        self, method: str, url: httpx2.URL, headers: Headers, content: bytes | AsyncIterator[bytes]
    ) -> httpx2.Request:
        extensions = {"timeout": self._timeout}
        return httpx2.Request(
            method, url, headers=end_to_end(headers), content=content, extensions=extensions
        )

    async def open(self, request: httpx2.Request) -> httpx2.Response:
        """Returns the response as soon as its headers are in. The caller must close it."""
        return await self._transport.handle_async_request(request)

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        """Returns the whole response, with its body decoded."""
        response = await self.open(request)
        try:
            content = await read_limited(response.aiter_bytes())
        finally:
            await response.aclose()
        headers = [pair for pair in response.headers.raw if pair[0].decode().lower() not in BODY_HEADERS]
        return httpx2.Response(response.status_code, headers=headers, content=content, request=request)

    async def close(self) -> None:
        await self._transport.aclose()


async def read_limited(chunks: AsyncIterator[bytes]) -> bytes:
    content = bytearray()
    async for chunk in chunks:
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise BodyTooLarge
    return bytes(content)


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Leaves out the headers that are about one connection."""
    return [(name.lower(), value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


def _checked_url(base_url: str) -> httpx2.URL:
    try:
        url = httpx2.URL(base_url)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("--base-url is the server's address, such as http://localhost:8080/v1.")
    if url.userinfo or url.query or url.fragment:
        raise UserError(
            "--base-url may not have a password or a query, since the proxy holds no key of its own. "
            "Give them to the client: its headers and its query are passed on."
        )
    return url
