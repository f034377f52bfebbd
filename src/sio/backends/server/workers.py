"""Runs several requests at once, and stops them in good order when one fails."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Event, Thread
from typing import TypeVar

from sio.support.progress import log

_SECONDS_BETWEEN_LOG_LINES = 30

Result = TypeVar("Result")


class JobStopped(Exception):
    """Ends a job's wait because another job has failed. The user sees that failure, and never this."""


def sleep_unless_stopped(seconds: float, stop: Event) -> None:
    if stop.wait(seconds):
        raise JobStopped


@contextmanager
def run_concurrently(
    jobs: Sequence[Callable[[Event], Result]], concurrency: int, address: str
) -> Iterator[Iterator[Result]]:
    """Runs the jobs in threads, and yields an iterator over their results in order.

    After a failure no job is begun, and those under way are waited for. Each job is given an event that is
    then set, so that it does not go on retrying. Unlike an executor's threads these are daemons, so that
    Ctrl-C waits for no request.
    """
    futures: list[Future[Result]] = [Future() for _ in jobs]
    queue = deque(zip(jobs, futures, strict=True))
    stop = Event()
    errors: list[Exception] = []

    def work() -> None:
        while not stop.is_set():
            try:
                job, future = queue.popleft()
            except IndexError:
                return
            future.set_running_or_notify_cancel()
            try:
                future.set_result(job(stop))
            except Exception as error:
                errors.append(error)
                stop.set()
                future.set_exception(errors[0])  # the cause, and not a retry that it cut short

    threads = [Thread(target=work, daemon=True) for _ in jobs[:concurrency]]
    try:
        for thread in threads:
            thread.start()
        yield (_wait_for(future, address) for future in futures)
    except Exception:
        stop.set()
        if any(future.running() for future in futures):
            log.info("Stopping, once the requests under way have ended.")
        for thread in threads:
            thread.join()
        raise
    finally:
        stop.set()


def _wait_for(future: Future[Result], address: str) -> Result:
    started = time.monotonic()
    while wait([future], _SECONDS_BETWEEN_LOG_LINES).not_done:
        log.info("Waiting for %s: %.0f s so far.", address, time.monotonic() - started)
    return future.result()
