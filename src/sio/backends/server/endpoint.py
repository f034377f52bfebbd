"""Getting requests to a server: its address and key, timeouts, retries, and several at once."""

import json
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event, Thread
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

from sio.backends.server.rejection import Rejection
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.seeds import digest

_RETRIES, _RETRIES_AFTER_TIMEOUT = 5, 2
_FIRST_PAUSE, _LONGEST_PAUSE, _SECONDS_BETWEEN_LINES = 0.5, 120, 30
_MOST_AT_ONCE, _LONGEST_TIMEOUT = 1024, 86_400
_BAD_KEY, _BAD_NAME = " Is OPENAI_API_KEY set?", " Is --model right, and does the address end in /v1?"
_ADVICE = {401: _BAD_KEY, 403: _BAD_KEY, 404: _BAD_NAME, 405: _BAD_NAME}

_NAMES_A_KEY = re.compile("key|token|secret|sig|pass|auth|code|credential", re.IGNORECASE)
Result = TypeVar("Result")


class Endpoint:
    """The key is read from OPENAI_API_KEY, and goes nowhere but into requests."""

    def __init__(self, base_url: str, concurrency: int, timeout: float) -> None:
        try:
            import openai
        except ImportError:
            raise UserError(
                "--base-url needs the openai client: install sio with its `openai` extra."
            ) from None
        if not 1 <= concurrency <= _MOST_AT_ONCE:
            raise UserError(f"--concurrency must be at least 1, and at most {_MOST_AT_ONCE}.")
        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise UserError(f"--timeout is in seconds: above 0, and at most {_LONGEST_TIMEOUT}.")
        key = os.environ.get("OPENAI_API_KEY", "").strip() or "none"
        if not (key.isascii() and key.isprintable()):
            raise UserError("OPENAI_API_KEY holds a character that no key has. Copy it again.")
        try:
            parts = urlsplit(base_url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
            query, bare = dict(parse_qsl(parts.query, True)), parts._replace(query="", fragment="").geturl()
            self.client = openai.OpenAI(
                base_url=bare, api_key=key, default_query=query, max_retries=0, timeout=timeout
            )
        except Exception:  # the client's own for a bad address differs between its releases
            raise UserError("--base-url is an address such as http://localhost:8000/v1.") from None
        self.concurrency, self.timeout, self._reached = concurrency, timeout, False
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        """Without the password and the query, which may hold a key."""
        self.query = {name: value for name, value in query.items() if not _NAMES_A_KEY.search(name)}
        """The query, less any parameter that is named like a key."""
        self.query_digest = digest(sorted(self.query.items()))
        """A query may pick the model, so it is part of the identity. A new key does not change it."""
        self._query_names = list(query)
        secrets = [key, parts.password, *(value for name, value in query.items() if name != "api-version")]
        self._secrets = [form for own in secrets if own and len(own) > 7 for form in (own, quote_plus(own))]

    def url(self, to_store: bool) -> str:
        """Returns the address with its query, for a command. `...` stands for any value that may be a key.

        A stored file may be shared, so it keeps only values that are known to be no secret.
        """
        values = {name: value for name, value in self.query.items() if name == "api-version" or not to_store}
        query = urlencode({name: values.get(name, "...") for name in self._query_names})
        return f"{self.address}?{query}" if query else self.address

    def post(self, body: Mapping[str, Any], place: str, stop: Event) -> Any:
        """The reply's JSON. The retries are not the client's own, which are silent and cannot be stopped."""
        import openai

        route = "/chat/completions" if "messages" in body else "/completions"
        for retry in count():
            retries, pause = _RETRIES, _FIRST_PAUSE * 2**retry * random.uniform(0.75, 1)
            try:
                text = self.client.post(route, body=body, cast_to=str)
                break
            except openai.APITimeoutError:
                retries = _RETRIES_AFTER_TIMEOUT
                trouble = f"{self.address} gave no reply to {place} in {self.timeout:g} s (--timeout)."
            except openai.APIConnectionError as error:
                retries = _RETRIES if self._reached else 1  # most likely a wrong address
                trouble = f"Cannot reach {self.address}: {self._safe(str(error.__cause__ or error))}."
            except openai.APIStatusError as error:
                rejection = Rejection(error.status_code, error.response.text, body)
                if not rejection.passing:
                    raise rejection from None
                trouble = str(self.failure(rejection, place))
                pause = _pause_asked_for(error.response.headers) or pause
            if retry < retries and not stop.is_set():
                log.info("%s Retry %d of %d in %.1f s.", trouble, retry + 1, retries, pause)
            if retry >= retries or stop.wait(pause):
                raise UserError(f"{trouble} The same command resumes.")
        self._reached = True
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            raise UserError(
                f"{self.address} did not answer in JSON: {self._safe(text)!r}. Does the address end in /v1?"
            ) from None
        if isinstance(answer, dict) and answer.get("error") and not answer.get("choices"):
            raise Rejection(200, text, body)  # a gateway that had already sent its headers
        return answer

    def failure(self, rejection: Rejection, place: str) -> UserError:
        advice = "" if rejection.refusal else _ADVICE.get(rejection.status, "")
        said = f"{self._safe(rejection.message)} (status {rejection.status})"
        return UserError(f"{self.address} refused {place}: {said}.{advice}")

    @contextmanager
    def running(self, jobs: Sequence[Callable[[Event], Result]]) -> Iterator[Iterator[Result]]:
        """Yields their results in order. After a failure none is begun, and those under way may end.

        The threads are daemons, as an executor's are not, so that Ctrl-C waits for no request.
        """
        futures: list[Future[Result]] = [Future() for _ in jobs]
        waiting, stop, errors = deque(zip(jobs, futures, strict=True)), Event(), []

        def work() -> None:
            with suppress(IndexError):
                while not stop.is_set():
                    job, future = waiting.popleft()
                    future.set_running_or_notify_cancel()
                    try:
                        future.set_result(job(stop))
                    except Exception as error:
                        errors.append(error)
                        stop.set()
                        future.set_exception(errors[0])  # the cause, not a retry that it cut short

        threads = [Thread(target=work, daemon=True) for _ in jobs[: self.concurrency]]
        try:
            for thread in threads:
                thread.start()
            yield map(self._awaited, futures)
        except Exception:
            stop.set()
            if any(future.running() for future in futures):
                log.info("Stopping, once the requests under way have ended.")
            for thread in threads:
                thread.join()
            raise
        finally:
            stop.set()

    def _awaited(self, future: Future[Result]) -> Result:
        started = time.monotonic()
        while wait([future], _SECONDS_BETWEEN_LINES).not_done:
            log.info("Waiting for %s: %.0f s so far.", self.address, time.monotonic() - started)
        return future.result()

    def _safe(self, text: str) -> str:
        """One short line, without any key that the server has echoed."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return re.sub(r"\s+", " ", text[:400]).strip(" .")


def _pause_asked_for(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) > 0:
                return min(seconds, _LONGEST_PAUSE)
    return None
