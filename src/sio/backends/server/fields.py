"""Chooses the fields that sio adds to a request, and finds out which of them a server accepts."""

from collections import Counter
from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any, NamedTuple

from sio.backends import GenerationRequest
from sio.backends.server.completion import ChatCompletion
from sio.backends.server.errors import ServerError

# Without these, a server may apply defaults from the model's files. The penalty, which vLLM and llama.cpp
# name differently, changes greedy decoding too. Cutting off unlikely tokens changes only sampling.
_NO_PENALTY = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
_WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": -1, "min_p": 0.0}

_TOP_LOGPROBS_TO_TRY = (20, 5)
SEED_RANGE = 2**31
_NAMES_IN_ERRORS = {"logprobs": "top_logprobs", "chat_template_kwargs": "enable_thinking"}

AddedFields = Mapping[str, list[dict[str, Any]]]
"""For each field that sio adds, the forms in which it can be sent, best first."""

SendFields = Callable[[dict[str, Any]], ChatCompletion]
"""Sends the request with the given fields added to it."""


class Negotiated(NamedTuple):
    completion: ChatCompletion
    dropped_fields: list[str]


def added_fields(
    request: GenerationRequest, max_new_tokens: int, wants_log_probs: bool, limit_name: str | None
) -> AddedFields:
    """Returns the fields that make a server decode as the request says, the most important first.

    `limit_name` is what the user's prompt file calls the token limit, if it has one.
    """
    frame = request.prompt.variant.frame
    # The seed also keeps a caching gateway from answering a repeated prompt with its first reply.
    values: dict[str, Any] = {"temperature": request.temperature, "seed": request.seed % SEED_RANGE}
    if request.temperature > 0:
        values |= _WHOLE_DISTRIBUTION
    values |= _NO_PENALTY
    if frame.chat:
        values["chat_template_kwargs"] = {"enable_thinking": frame.thinking}
    if frame.chat and not frame.thinking:
        values["reasoning_effort"] = "none"
    fields = {name: [{name: value}] for name, value in values.items()}

    if wants_log_probs and frame.chat:
        fields["logprobs"] = [{"logprobs": True, "top_logprobs": count} for count in _TOP_LOGPROBS_TO_TRY]
    elif wants_log_probs:
        fields["logprobs"] = [{"logprobs": count} for count in _TOP_LOGPROBS_TO_TRY]

    fields["max_tokens"] = [{"max_completion_tokens": max_new_tokens}]
    if limit_name != "max_completion_tokens":
        fields["max_tokens"].insert(0, {"max_tokens": max_new_tokens})
    return fields


class FieldNegotiator:
    """Sends a request with as many of the added fields as the server accepts, and remembers which those are.

    A field counts as rejected only once a request has succeeded without it. The token limit may be renamed,
    but is never dropped.
    """

    def __init__(self) -> None:
        self._rejected: Counter[str] = Counter()
        """How many of each field's forms the server has rejected."""
        self._search_lock = Lock()

    def send(self, fields: AddedFields, send: SendFields) -> Negotiated:
        while True:
            known = self._rejected
            try:
                completion, rejected = _send_dropping_blamed(fields, known, send)
                return self._remember(completion, fields, rejected)
            except ServerError as error:
                if not error.is_bad_request:
                    raise
            # A search costs several calls, so one worker makes it, and the others use what it finds.
            with self._search_lock:
                if self._rejected == known:
                    completion, rejected = _search(fields, known, send)
                    return self._remember(completion, fields, rejected)

    def _remember(
        self, completion: ChatCompletion, fields: AddedFields, rejected: Counter[str]
    ) -> Negotiated:
        self._rejected = self._rejected | rejected
        return Negotiated(completion, sorted(fields.keys() - _best_forms(fields, rejected).keys()))


def _send_dropping_blamed(
    fields: AddedFields, rejected: Counter[str], send: SendFields
) -> tuple[ChatCompletion, Counter[str]]:
    """Sends the request until it succeeds, each time without the forms that the last error blamed."""
    while True:
        forms = _best_forms(fields, rejected)
        try:
            return send(_merged(forms)), rejected
        except ServerError as error:
            blamed = {name for name in forms if _is_blamed(name, error)}
            can_rename_limit = "max_tokens" in forms["max_tokens"] and error.mentions("max_completion_tokens")
            if not can_rename_limit:
                blamed.discard("max_tokens")
            if len(blamed) > 1:
                blamed.discard("temperature")  # some servers accept it, but not together with top_p
            if not blamed:
                raise
            rejected = rejected + Counter(blamed)


def _search(
    fields: AddedFields, known: Counter[str], send: SendFields
) -> tuple[ChatCompletion, Counter[str]]:
    """Finds the fields at fault when the error names none.

    The request is tried once without them all. If that succeeds they are put back one at a time, so that
    one unwelcome field does not cost the temperature or the log-probs too.
    """
    optional = [name for name in fields if name != "max_tokens"]
    all_dropped = known | Counter({name: len(fields[name]) for name in optional})
    completion, rejected = _send_dropping_blamed(fields, all_dropped, send)
    for name in optional:
        for form_index in range(known[name], len(fields[name])):
            trial = rejected.copy()
            trial[name] = form_index
            try:
                completion = send(_merged(_best_forms(fields, trial)))
            except ServerError as error:
                if not (error.is_bad_request or _is_blamed(name, error)):
                    raise
            else:
                rejected = trial
                break
    return completion, rejected


def _is_blamed(name: str, error: ServerError) -> bool:
    return error.blames(name) or error.blames(_NAMES_IN_ERRORS.get(name, name))


def _best_forms(fields: AddedFields, rejected: Counter[str]) -> dict[str, dict[str, Any]]:
    """Returns the best form of each field that still has one."""
    return {name: forms[rejected[name]] for name, forms in fields.items() if rejected[name] < len(forms)}


def _merged(forms: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for form in forms.values():
        merged |= form
    return merged
