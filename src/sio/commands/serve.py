"""`sio serve` applies a remedy to live requests, as a proxy in front of an OpenAI-compatible server."""

from contextlib import suppress
from pathlib import Path

from sio.live.proxy import Proxy, listen
from sio.live.request_log import RequestLog
from sio.live.settings import read_settings
from sio.live.upstream import Upstream
from sio.support import progress
from sio.support.files import user_path


def serve(
    *,
    base_url: str,
    remedy: str | Path,
    port: int = 8000,
    host: str = "127.0.0.1",
    log: str | Path | None = None,
    variants: int | None = None,
    confidence: float | None = None,
    list: str | None = None,
    answer: str | None = None,
) -> None:
    """Run an OpenAI-compatible proxy that applies a remedy to each chat completion that holds a list.

    It runs until it is interrupted, and then finishes the requests that are under way.

    Args:
        base_url: The server to pass requests on to, such as http://localhost:8080/v1.
        remedy: `canonical` sorts the items, `check` keeps the given order's answer and says whether other
            orders agree, `vote` combines the orders, and an audit's remedy.json does what that audit chose.
        port: The port to listen on. With 0, the system picks a free one.
        host: The address to listen on. The proxy has no TLS, and leaves it to the server to check keys.
        log: A file to append each chat request to, for an audit to read. Without it, no text is stored.
        variants: The most orders to ask. The default is 2 for `check`, and 4 for `vote`.
        confidence: Stop a vote as soon as its answer has this confidence.
        list: The list to reorder, such as `documents` or `tools`, or a regular expression for one item.
        answer: The kind of answer. By default, it is inferred from the prompt and the replies.

    Example:
        >>> sio.serve(base_url="http://localhost:8080/v1", remedy="audit/remedy.json")
    """
    settings = read_settings(remedy, variants, confidence, list, answer)
    upstream = Upstream(base_url)
    with listen(host, port) as listener:
        request_log = None if log is None else RequestLog(user_path(log))
        server = Proxy(upstream, settings, request_log).server(listener)
        address = upstream.url.copy_with(scheme="http", host=host, port=listener.getsockname()[1], path="/v1")
        name = settings.placement or settings.remedy.name
        progress.log.info("Serving %s with the remedy %s at %s", upstream.url, name, address)
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again, once it has stopped
            server.run(sockets=[listener])
