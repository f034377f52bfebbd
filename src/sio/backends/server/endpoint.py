"""Gets one request to a server and its reply back: the address, the key, timeouts and retries."""

import json
import os
import re
from collections.abc import Mapping
from threading import Event
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

from sio.backends.server import pacing
from sio.backends.server.completion import ChatCompletion, MalformedCompletion
from sio.backends.server.errors import ServerError
from sio.backends.server.usage import TokenUsage, UsageMeter
from sio.backends.server.workers import sleep_unless_stopped
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.seeds import digest

_RETRIES = 5
_RETRIES_AFTER_TIMEOUT = 2
_RETRIES_IF_NEVER_REACHED = 1  # the address is most likely wrong
_MAX_CONCURRENCY = 1024
_MAX_TIMEOUT = 86_400
_MAX_QUOTED_LENGTH = 400
_MIN_SECRET_LENGTH = 8  # masking a shorter value would garble ordinary words

_SECRET_PARAMETER = re.compile("key|token|secret|sig|pass|auth|code|credential", re.IGNORECASE)
_RESUMES = "The same command resumes."


class Endpoint:
    """An OpenAI-compatible server. The key is read from OPENAI_API_KEY, and goes nowhere but into requests.

    Args:
        base_url: The server's address, such as `http://localhost:8000/v1`.
        concurrency: How many requests may be under way at once.
        timeout: The seconds of silence after which a request is given up.
        max_calls: The most HTTP requests to send, retries included. The next raises `CallLimitReached`.
    """

    def __init__(self, base_url: str, concurrency: int, timeout: float, max_calls: int | None = None) -> None:
        import openai

        if not 1 <= concurrency <= _MAX_CONCURRENCY:
            raise UserError(f"--concurrency must be at least 1, and at most {_MAX_CONCURRENCY}.")
        if not 0 < timeout <= _MAX_TIMEOUT:
            raise UserError(f"--timeout is in seconds: above 0, and at most {_MAX_TIMEOUT}.")
        key = _api_key()
        try:
            parts = urlsplit(base_url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            query = dict(parse_qsl(parts.query, keep_blank_values=True))
            self.client = openai.OpenAI(
                base_url=parts._replace(query="", fragment="").geturl(),
                api_key=key,
                default_query=query,
                max_retries=0,  # the client's retries are silent, uncounted, and cannot be stopped
                timeout=timeout,
            )
        except Exception:  # what the client raises for a bad address differs between its releases
            raise UserError("--base-url is an address such as http://localhost:8000/v1.") from None

        self.concurrency = concurrency
        self.timeout = timeout
        self.meter = UsageMeter(max_calls)
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        """The address without its password and query, either of which may hold a key."""
        self.query = {name: value for name, value in query.items() if not _SECRET_PARAMETER.search(name)}
        """The query, without any parameter that is named like a key."""
        self.query_digest = digest(sorted(self.query.items()))
        """A query may pick the model, so it is part of the identity. A new key does not change it."""

        self._query_names = list(query)
        query_values = [value for name, value in query.items() if name != "api-version"]
        candidates = [key, parts.password or "", *query_values]
        self._secrets = [value for value in candidates if len(value) >= _MIN_SECRET_LENGTH]
        self._rate_limiter = pacing.RateLimiter()
        self._has_answered = False

    def url(self, to_store: bool) -> str:
        """Returns the address with its query, for a command. `...` stands for any value that may be a key.

        A stored file may be shared, so it keeps only values that are known to be no secret.
        """
        values = {name: value for name, value in self.query.items() if name == "api-version" or not to_store}
        query = urlencode({name: values.get(name, "...") for name in self._query_names})
        return f"{self.address}?{query}" if query else self.address

    def complete(self, body: Mapping[str, Any], place: str, stop: Event) -> ChatCompletion:
        """Sends a request, and sends it again after a transient fault.

        Args:
            body: The request, which is sent as it is.
            place: Where in the user's data the request comes from, for messages.
            stop: Cuts short any wait once it is set.

        Raises:
            ServerError: If the server answers with an error that retries did not, or would not, cure.
            UserError: If the server cannot be reached.
        """
        import openai

        failures = 0
        while True:
            retry_after = 0.0
            try:
                return self._send_within_rate_limit(body, place, stop)
            except openai.APITimeoutError:
                retries = _RETRIES_AFTER_TIMEOUT
                problem = f"{self.address} gave no reply to {place} in {self.timeout:g} s (--timeout)."
            except openai.APIConnectionError as error:
                retries = _RETRIES if self._has_answered else _RETRIES_IF_NEVER_REACHED
                problem = f"Cannot reach {self.address}: {self._redact(str(error.__cause__ or error))}."
            except ServerError as error:
                if not error.is_transient or failures >= _RETRIES:
                    raise
                retries = _RETRIES
                problem = self.describe(error, place)
                retry_after = min(error.retry_after, pacing.MAX_TIME_WITHOUT_PROGRESS)

            failures += 1
            if failures > retries:
                raise UserError(f"{problem} {_RESUMES}")
            pause = max(retry_after, pacing.backoff(failures))
            if not stop.is_set():
                log.info("%s Retry %d of %d in %.1f s.", problem, failures, retries, pause)
            sleep_unless_stopped(pause, stop)

    def describe(self, error: ServerError, place: str) -> str:
        """Returns a sentence on an error, without any key that the server has echoed."""
        verb = "failed on" if error.is_transient else "refused"
        return f"{self.address} {verb} {place}: {self._redact(error.message)} (status {error.status})."

    def user_error(self, error: ServerError, place: str) -> UserError:
        """Returns what to raise for an error that ends the job, with advice where there is any."""
        message = self.describe(error, place)
        if error.status in (401, 403):
            message += " Is OPENAI_API_KEY set?"
        elif error.status in (404, 405):
            message += " Is --model right, and does the address end in /v1?"
        elif error.is_transient:
            message += f" {_RESUMES}"
        return UserError(message)

    def _send_within_rate_limit(self, body: Mapping[str, Any], place: str, stop: Event) -> ChatCompletion:
        """Waits out rate limits, for as long as any worker's requests are getting through."""
        while True:
            sent_at = self._rate_limiter.wait_for_turn(stop)
            try:
                completion = self._send_allowing_cut_off(body)
            except ServerError as error:
                if not error.is_rate_limit:
                    raise
                description = self.describe(error, place)
                if not self._rate_limiter.slow_down(sent_at, error.retry_after, description):
                    minutes = pacing.MAX_TIME_WITHOUT_PROGRESS / 60
                    raise UserError(
                        f"{description} Its rate limit lets nothing through for over {minutes:.0f} minutes. "
                        f"{_RESUMES}"
                    ) from None
            else:
                self._has_answered = True
                self._rate_limiter.speed_up()
                return completion

    def _send_allowing_cut_off(self, body: Mapping[str, Any]) -> ChatCompletion:
        try:
            return self._send(body)
        except ServerError as error:
            if error.is_cut_off:
                return ChatCompletion.cut_off()
            raise

    def _send(self, body: Mapping[str, Any]) -> ChatCompletion:
        """Makes one HTTP request."""
        import openai

        route = "/chat/completions" if "messages" in body else "/completions"
        self.meter.count_call()
        try:
            text = self.client.post(route, body=body, cast_to=str)
        except openai.APIStatusError as error:
            raise ServerError(error.status_code, error.response.text, body, error.response.headers) from None
        try:
            response = json.loads(text)
        except (ValueError, RecursionError):
            raise self._malformed(f"did not answer in JSON: {self._redact(text)!r}") from None

        tokens = TokenUsage.read(response.get("usage")) if isinstance(response, dict) else None
        if tokens is not None:
            self.meter.count_tokens(tokens)
        return self._read_completion(response, body)

    def _read_completion(self, response: Any, body: Mapping[str, Any]) -> ChatCompletion:
        """Returns the completion in a response with status 200, or raises the failure that it hides."""
        details = _error_inside(response)
        if details:
            error = ServerError(200, json.dumps({"error": details}), body)
            is_unexplained = error.status == 200 and not error.refusal
            if is_unexplained and self._has_answered:
                raise ServerError.failed_generation(error.message)
            raise error
        try:
            completion = ChatCompletion.read(response)
        except MalformedCompletion as fault:
            raise self._malformed(f"did not answer with one choice ({fault})") from None
        if completion.failure:
            raise ServerError.failed_generation(completion.failure)
        return completion

    def _malformed(self, problem: str) -> Exception:
        """Returns the error for a response that is no completion.

        From a working server, that is transient.
        """
        if self._has_answered:
            return ServerError.failed_generation(f"it {problem}")
        return UserError(f"{self.address} {problem}. Does the address end in /v1?")

    def _redact(self, text: str) -> str:
        """Returns the text as one short line, without any key that the server has echoed."""
        for secret in self._secrets:
            text = text.replace(secret, "***").replace(quote_plus(secret), "***")
        return re.sub(r"\s+", " ", text[:_MAX_QUOTED_LENGTH]).strip(" .")


def _error_inside(response: Any) -> Any:
    """Returns the `error` of a response or of its choice, or None. OpenRouter uses both places."""
    match response:
        case {"error": details} if details:
            return details
        case {"choices": [{"error": details}]}:
            return details
    return None


def _api_key() -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("OPENAI_API_KEY holds a character that no key has. Copy it again.")
    return key or "none"  # the client insists on a key, though a local server needs none
