"""`sio.wrap` applies a remedy inside OpenAI's client.

It stands where the client sends its HTTP requests. Parsing, streaming helpers, retries and errors all happen
above that, so they stay the client's own.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar, cast

import httpx2
import openai

from sio.live.answering import LiveRequest, is_chat_completion, plan_without_blocking
from sio.live.planning import RequestPlan, plan_request
from sio.live.settings import MAX_VARIANTS, LiveSettings, read_settings
from sio.support.errors import UserError

OpenAIClient = TypeVar("OpenAIClient", bound=openai.OpenAI | openai.AsyncOpenAI)

_MAX_THREADS = 2 * MAX_VARIANTS + 2
"""One for each call that a request can make, and one for its event loop."""


def wrap(
    client: OpenAIClient,
    remedy: str | Path,
    *,
    variants: int | None = None,
    confidence: float | None = None,
    list: str | None = None,
    answer: str | None = None,
) -> OpenAIClient:
    """Return a copy of an OpenAI client that applies a remedy to each chat completion that holds a list.

    Args:
        client: An `OpenAI` or `AsyncOpenAI` client. It is not changed, and the copy shares its connections.
        remedy: `canonical` sorts the items, `check` keeps the given order's answer and says whether other
            orders agree, `vote` combines the orders, and an audit's remedy.json does what that audit chose.
        variants: The most orders to ask. The default is 2 for `check`, and 4 for `vote`.
        confidence: Stop a vote as soon as its answer has this confidence.
        list: The list to reorder, such as `documents` or `tools`, or a regular expression for one item.
        answer: The kind of answer. By default, it is inferred from the prompt and the replies.

    Returns:
        A client of the same class. A reply that went through the remedy has one more field, `sio`, with
        `calls`, `agreement` and `review`.

    Example:
        >>> client = sio.wrap(OpenAI(), remedy="vote")
        >>> client.chat.completions.create(model="my-model", messages=messages).sio
        {'calls': 2, 'agreement': 1.0, 'review': False}
    """
    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise UserError(f"sio.wrap takes an OpenAI or AsyncOpenAI client, not {type(client).__name__}.")
    settings = read_settings(remedy, variants, confidence, list, answer)
    inner: Any = client._client  # it has the user's proxy, certificates and hooks, and no public name
    if isinstance(inner, _RemedyClient | _AsyncRemedyClient):  # two remedies would multiply their calls
        inner = inner.inner
    if isinstance(client, openai.AsyncOpenAI):
        return cast(OpenAIClient, client.copy(http_client=_AsyncRemedyClient(inner, settings)))
    return cast(OpenAIClient, client.copy(http_client=_RemedyClient(inner, settings)))


class _RemedyClient(openai.DefaultHttpxClient):
    def __init__(self, inner: httpx2.Client, settings: LiveSettings) -> None:
        super().__init__(timeout=inner.timeout)
        self.inner = inner
        self._settings = settings

    def build_request(self, *arguments: Any, **options: Any) -> httpx2.Request:
        return self.inner.build_request(*arguments, **options)

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        is_chat = is_chat_completion(request.method, request.url.path)
        plan = plan_request(self._settings, request.read()) if is_chat else None
        response = self._respond(plan, request, options) if plan else None
        return response or self.inner.send(request, stream=stream, **options)

    def close(self) -> None:
        self.inner.close()
        super().close()

    def _respond(self, plan: RequestPlan, request: httpx2.Request, options: Any) -> httpx2.Response | None:
        """The event loop gets its own thread, since this one may have a loop already, as in a notebook."""
        threads = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="sio-call")

        async def send(call: httpx2.Request) -> httpx2.Response:
            context = copy_context()  # tracing finds the caller's span in it
            return await asyncio.wrap_future(
                threads.submit(lambda: context.run(self.inner.send, call, **options))
            )

        caller_context = copy_context()
        live_request = LiveRequest(plan, request, send)
        try:
            return threads.submit(lambda: caller_context.run(asyncio.run, live_request.respond())).result()
        finally:
            threads.shutdown(wait=False)  # a call that was given up on must not hold back the answer


class _AsyncRemedyClient(openai.DefaultAsyncHttpxClient):
    def __init__(self, inner: httpx2.AsyncClient, settings: LiveSettings) -> None:
        super().__init__(timeout=inner.timeout)
        self.inner = inner
        self._settings = settings

    def build_request(self, *arguments: Any, **options: Any) -> httpx2.Request:
        return self.inner.build_request(*arguments, **options)

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        async def send(call: httpx2.Request) -> httpx2.Response:
            return await self.inner.send(call, **options)

        is_chat = is_chat_completion(request.method, request.url.path)
        plan = await plan_without_blocking(self._settings, await request.aread()) if is_chat else None
        response = await LiveRequest(plan, request, send).respond() if plan else None
        return response or await self.inner.send(request, stream=stream, **options)

    async def aclose(self) -> None:
        await self.inner.aclose()
        await super().aclose()
