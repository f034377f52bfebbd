"""Answers one request with its remedy. `sio serve` and `sio.wrap` differ only in how they send a call.

The plain answer is the reply to the request in the order given. Whatever else goes wrong, the caller gets
that answer, marked for review, or else the server's own error for it.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from http import HTTPStatus
from typing import NamedTuple

import httpx2

from sio.inference.remedies import Remedy
from sio.live.answer_format import UnreadableReply
from sio.live.planning import JsonObject, Order, RequestPlan, parse_body, plan_request
from sio.live.reading import OrderedReply, merge_wordings, read_replies
from sio.live.responses import BODY_HEADERS, response_for, total_usage
from sio.live.settings import LiveSettings
from sio.live.writing import write_answer
from sio.meaning import LocalComparer
from sio.support.progress import log

Send = Callable[[httpx2.Request], Awaitable[httpx2.Response]]
"""Sends a request, and returns the response with its body read."""

_TOP_LOGPROBS = 20
_LARGE_BODY_BYTES = 2**17
_REJECTED = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _CallResult(NamedTuple):
    response: httpx2.Response
    completion: JsonObject | None
    """None if the server answered with an error, or with anything but a chat completion."""


class _LiveAnswer(NamedTuple):
    call: _CallResult
    agreement: float | None = None
    needs_review: bool = True


class _CallFailed(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"the server answered a call with status {status} and no completion")
        self.status = status


def is_chat_completion(method: str, path: str) -> bool:
    return method == "POST" and path.rstrip("/").endswith("/chat/completions")


async def plan_without_blocking(settings: LiveSettings, content: bytes) -> RequestPlan | None:
    """Plans a large request in a thread, since finding its lists would hold up all the others."""
    if len(content) > _LARGE_BODY_BYTES:
        return await asyncio.to_thread(plan_request, settings, content)
    return plan_request(settings, content)


class LiveRequest:
    """The calls that are made for one request."""

    def __init__(self, plan: RequestPlan, request: httpx2.Request, send: Send) -> None:
        self._plan = plan
        self._body = plan.request_list.body
        self._request = request
        self._send = send
        self._adds_log_probs = plan.settings.needs_log_probs
        self._calls: list[asyncio.Task[_CallResult]] = []
        self._plain_call: asyncio.Task[_CallResult] | None = None
        self._start_time = time.monotonic()

    async def respond(self) -> httpx2.Response | None:
        """Returns the caller's response, or None if the server may answer this request only as a stream."""
        try:
            answer = await self._answer()
        finally:
            await self._cancel_calls()
        upstream, completion = answer.call
        if completion is None:
            may_need_stream = upstream.is_success or upstream.status_code in _REJECTED
            return None if self._body.get("stream") and may_need_stream else upstream

        if usage := total_usage([done.get("usage") for done in self._completions()]):
            completion = completion | {"usage": usage}
        if self._adds_log_probs:
            completion = _with_requested_log_probs(completion, dict(self._body))
        marks = {"calls": len(self._calls), "agreement": answer.agreement, "review": answer.needs_review}
        response = response_for(self._body, completion | {"sio": marks}, upstream)
        response.request = self._request
        response.elapsed = timedelta(seconds=time.monotonic() - self._start_time)
        return response

    async def _answer(self) -> _LiveAnswer:
        try:
            async with asyncio.timeout(None) as deadline:
                return await self._apply_remedy(deadline)
        except Exception as error:
            # Only these two are sure not to quote the request.
            cause = str(error) if isinstance(error, UnreadableReply | _CallFailed) else type(error).__name__
        plain = await self._plain_answer()
        if plain.completion is not None:
            log.warning("A request got its plain answer, marked for review: %s.", cause)
        return _LiveAnswer(plain)

    async def _apply_remedy(self, deadline: asyncio.Timeout) -> _LiveAnswer:
        plan = self._plan
        remedy = plan.remedy
        comparer = LocalComparer()  # its memo ends with the request, and its models are loaded only once
        replies = await self._first_replies(deadline)
        while True:
            answer_format, record = read_replies(plan, replies)
            await merge_wordings(answer_format, record, comparer)
            count = remedy.more_calls(record, len(plan.orders))
            if count == 0:
                break
            replies += await self._ask(plan.orders[len(replies) : len(replies) + count], deadline)

        outcome = remedy.apply(record)
        agreement = outcome.agreement if len(replies) > 1 else None
        if outcome.ballot.answer is None:  # a tie, which the prompt has no label for
            return _LiveAnswer(await self._plain_answer(), Remedy("check").apply(record).agreement)
        completion = write_answer(answer_format, record, replies, outcome.ballot)
        was_calibrated = remedy.calibration and all(variant.probabilities for variant in record.variants)
        lacks_calibration = plan.settings.remedy.calibration is not None and not was_calibrated
        needs_review = outcome.needs_review or outcome.agreement <= 1 / 2 or lacks_calibration
        return _LiveAnswer(
            _CallResult(self._calls[-1].result().response, completion), agreement, needs_review
        )

    async def _first_replies(self, deadline: asyncio.Timeout) -> list[OrderedReply]:
        plan = self._plan
        names_positions = bool(plan.request_list.positions)
        count = plan.remedy.first_calls(len(plan.orders), names_positions, plan.settings.answer_kind)
        try:
            return await self._ask(plan.orders[:count], deadline)
        except _CallFailed as failure:
            if not (self._adds_log_probs and failure.status in _REJECTED):
                raise
        await self._cancel_calls()
        self._adds_log_probs = False
        return await self._ask(plan.orders[:count], deadline)

    async def _ask(self, orders: Sequence[Order], deadline: asyncio.Timeout) -> list[OrderedReply]:
        """Sends the calls for these orders together, and returns their replies in the same order."""
        calls = [self._start_call(order) for order in orders]
        replies = []
        for order, call in zip(orders, calls, strict=True):
            # The deadline must never cancel the call that the plain answer comes from.
            response, completion = await asyncio.shield(call)
            if completion is None:
                raise _CallFailed(response.status_code)
            if deadline.when() is None:
                deadline.reschedule(asyncio.get_running_loop().time() + self._seconds_for_the_rest())
            replies.append(OrderedReply(order, completion))
        return replies

    def _seconds_for_the_rest(self) -> float:
        """Allows for a server that answers one call at a time, and for replies of twice the length."""
        first_reply_seconds = time.monotonic() - self._start_time
        return max(
            self._plan.settings.min_wait_seconds, 2 * first_reply_seconds * (len(self._plan.orders) - 1)
        )

    async def _plain_answer(self) -> _CallResult:
        if self._plain_call is not None:
            plain = await self._plain_call
            if plain.response.status_code not in _BUSY or not await self._took_its_place():
                return plain
        await self._cancel_calls()
        self._adds_log_probs = False
        return await self._start_call(self._plan.given_order)

    async def _took_its_place(self) -> bool:
        """Whether a busy server accepted an extra call, where it would otherwise have taken the plain one."""
        _, unanswered = await asyncio.wait(self._calls, timeout=self._plan.settings.min_wait_seconds)
        return bool(unanswered or self._completions())

    def _start_call(self, order: Order) -> asyncio.Task[_CallResult]:
        body = self._plan.body_for(order)
        if body.get("stream"):  # an answer is known only once the replies are whole
            body["stream"] = False
            body.pop("stream_options", None)
        if self._adds_log_probs:
            body |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}

        original = self._request
        dropped = BODY_HEADERS | {"accept-encoding"}
        if self._calls:  # under the same key, a server would repeat the first call's reply
            dropped |= {"idempotency-key"}
        headers = [
            (name, value) for name, value in original.headers.raw if name.decode().lower() not in dropped
        ]
        content = json.dumps(body).encode()
        request = type(original)(
            "POST", original.url, headers=headers, content=content, extensions=original.extensions
        )
        call = asyncio.create_task(self._call(request))
        self._calls.append(call)
        if order == self._plan.given_order:
            self._plain_call = call
        return call

    async def _call(self, request: httpx2.Request) -> _CallResult:
        response = await self._send(request)
        completion = parse_body(response.content) if response.is_success else None
        match completion:
            case {"choices": [{"message": dict()}]}:
                return _CallResult(response, completion)
        return _CallResult(response, None)

    def _completions(self) -> list[JsonObject]:
        finished = [
            call for call in self._calls if call.done() and not (call.cancelled() or call.exception())
        ]
        completions = [call.result().completion for call in finished]
        return [completion for completion in completions if completion is not None]

    async def _cancel_calls(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)


def _with_requested_log_probs(completion: JsonObject, body: JsonObject) -> JsonObject:
    """Leaves out the log-probs that only the remedy asked for."""
    choice = completion["choices"][0]
    log_probs = choice.get("logprobs") if body.get("logprobs") else None
    if log_probs and log_probs.get("content"):
        count = body.get("top_logprobs") or 0
        tokens = [
            token | {"top_logprobs": (token.get("top_logprobs") or [])[:count]}
            for token in log_probs["content"]
        ]
        log_probs = log_probs | {"content": tokens}
    return completion | {"choices": [choice | {"logprobs": log_probs}]}
