"""Prepares a logged request to be sent again. It goes as it was logged, but for the little listed here."""

from collections.abc import Mapping
from typing import Any

from sio.backends.server.fields import SEED_RANGE
from sio.data.requests.sampling import TOKEN_LIMITS, token_limit

_NOT_SENT = ("n", "stream", "stream_options")
"""These change how a reply is delivered, and sio reads one whole reply to each request."""
_MAX_LABEL_TOKENS = 5


def body_to_send(logged: Mapping[str, Any], model: str | None, sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request with the user's `model`, `temperature` and `max_new_tokens`, if they gave any."""
    body = {name: value for name, value in logged.items() if name not in _NOT_SENT}
    if model is not None:
        body["model"] = model
    if "temperature" in sampling:
        body["temperature"] = sampling["temperature"]
    if "max_new_tokens" in sampling:
        names = [name for name in TOKEN_LIMITS if body.get(name) is not None] or ["max_tokens"]
        body |= dict.fromkeys(names, sampling["max_new_tokens"])
    return body


def with_fresh_seed(body: dict[str, Any], seed: int) -> dict[str, Any]:
    """Under its logged seed, a repeat would hide the sampling noise that any change to the prompt brings."""
    is_seeded_sampling = body.get("seed") is not None and body.get("temperature") != 0
    return body | {"seed": seed % SEED_RANGE} if is_seeded_sampling else body


def ends_as_intended(body: Mapping[str, Any], text: str) -> bool:
    """A classifier or a judge is often limited to a token or two, so its label is cut off by design."""
    limit = token_limit(body)
    return limit is not None and limit <= _MAX_LABEL_TOKENS and len(text.split()) == 1
