"""Works out what a job will cost on a server, how much of it a cap on calls allows, and what it did cost."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sio.backends import Backend, GenerationRequest
from sio.backends.server import ServerBackend
from sio.inference.controls import Controls
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.prompts.variant import Variant
from sio.support.progress import log

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4


class CallCost(NamedTuple):
    calls: int
    input_tokens: int

    def __str__(self) -> str:
        return f"{self.calls:,} calls and about {self.input_tokens:,} input tokens"


def cost_of(runner: Runner, cases: Sequence[Case]) -> CallCost:
    """Returns the calls that the cases take, and about how many input tokens. Cached replies cost nothing."""
    calls = 0
    tokens = 0
    for requests in _unanswered_requests(runner, cases):
        calls += len(requests)
        tokens += sum(_estimate_tokens(request.prompt.variant) for request in requests)
    return CallCost(calls, tokens)


def affordable(runner: Runner, cases: Sequence[Case], reserved_calls: int = 0) -> Sequence[Case]:
    """Returns as many of the first cases as the calls that are left, and not reserved, can answer wholly."""
    backend = runner.backend
    calls_left = backend.endpoint.meter.calls_left if isinstance(backend, ServerBackend) else None
    if calls_left is None:
        return cases
    for count, requests in enumerate(_unanswered_requests(runner, cases)):
        calls_left -= len(requests)
        if calls_left < reserved_calls:
            return cases[:count]
    return cases


def announce_usage(backend: Backend) -> None:
    if not isinstance(backend, ServerBackend):
        return
    usage = backend.usage()
    if usage.calls and not usage.prompt_tokens:
        log.info("%s", f"Used {usage.calls:,} calls. The server did not count their tokens.")
        return
    log.info(
        "%s",
        f"Used {usage.calls:,} calls, {usage.prompt_tokens:,} input tokens ({usage.cached_tokens:,} from the "
        f"server's cache) and {usage.completion_tokens:,} output tokens.",
    )


def _unanswered_requests(runner: Runner, cases: Sequence[Case]) -> Iterator[list[GenerationRequest]]:
    controls = Controls(runner, cases) if runner.controls and not runner.config.temperature else None
    for case in cases:
        requests = runner.requests(runner.prompts_with_repeats(case))
        mislabelled = controls.mislabelled_prompt(case) if controls else None
        if mislabelled:
            requests += runner.requests([mislabelled])
        limit = runner.config.max_new_tokens
        yield [request for request in requests if not runner.model.has_reply(request, limit)]


def _estimate_tokens(variant: Variant) -> int:
    """A server's tokenizer is unknown, so this goes by the length of English text. Images are not counted."""
    messages = variant.messages()
    characters = sum(len(message["content"]) for message in messages)
    if tools := variant.tools():
        characters += len(json.dumps(tools, default=str))
    return characters // _CHARACTERS_PER_TOKEN + _TOKENS_PER_MESSAGE * len(messages)
