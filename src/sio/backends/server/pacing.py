"""Decides how long to wait before a retry, and slows all workers together under a rate limit."""

import math
import random
import time
from threading import Event, Lock

from sio.backends.server.workers import sleep_unless_stopped
from sio.support.progress import log

# All of these are in seconds.
_FIRST_BACKOFF = 0.5
_MAX_BACKOFF = 60
_MIN_INTERVAL = 0.01
_MAX_INTERVAL = 1.0
_MIN_LOGGED_PAUSE = 2
MAX_TIME_WITHOUT_PROGRESS = 600

_INTERVAL_DECAY = 0.9
_MAX_DOUBLINGS = 20


def backoff(failures: int) -> float:
    """Returns the seconds to wait after so many failures in a row. Jitter keeps the workers out of step."""
    seconds = _FIRST_BACKOFF * 2 ** min(failures - 1, _MAX_DOUBLINGS)
    return min(seconds, _MAX_BACKOFF) * random.uniform(0.75, 1)


class RateLimiter:
    """Paces the requests of all workers to one server.

    Nothing waits until the server reports a rate limit. Then all workers pause for as long as it asks, and
    leave an interval between requests. That interval doubles at each further report and shrinks with each
    success, so it settles near what the server allows, however short the pauses that it asks for.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._queue_lock = Lock()  # is held by the one worker whose turn is next
        self._interval = 0.0
        self._next_turn = -math.inf
        self._last_slowdown = -math.inf
        self._slowdowns_since_success = 0
        self._limited_since: float | None = None

    def wait_for_turn(self, stop: Event) -> float:
        """Waits until a request may be sent, and returns that time."""
        with self._queue_lock:
            while True:
                with self._lock:
                    now = time.monotonic()
                    delay = self._next_turn - now
                    if delay <= 0:
                        self._next_turn = now + self._interval
                        return now
                sleep_unless_stopped(delay, stop)

    def speed_up(self) -> None:
        """Takes note of a request that succeeded."""
        with self._lock:
            self._interval *= _INTERVAL_DECAY
            self._slowdowns_since_success = 0
            self._limited_since = None

    def slow_down(self, sent_at: float, retry_after: float, description: str) -> bool:
        """Takes note of a request that met the rate limit, and returns whether to go on waiting."""
        with self._lock:
            now = time.monotonic()
            if self._limited_since is None:
                self._limited_since = now
            if now + retry_after - self._limited_since > MAX_TIME_WITHOUT_PROGRESS:
                return False

            # Requests that were already under way at the last slowdown say nothing about the new pace.
            is_news = sent_at > self._last_slowdown
            if is_news:
                self._last_slowdown = now
                self._slowdowns_since_success += 1
                self._interval = min(max(2 * self._interval, _MIN_INTERVAL), _MAX_INTERVAL)
            pause = retry_after or backoff(self._slowdowns_since_success)
            self._next_turn = max(self._next_turn, now + pause)
        if is_news and pause >= _MIN_LOGGED_PAUSE:
            log.info("%s All requests wait for %.0f s.", description, pause)
        return True
