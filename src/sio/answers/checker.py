"""math-verify, in a process of its own.

Its own time limit is a signal, which works on the main thread only and cannot stop one long
multiplication. A process can always be killed.
"""

import atexit
import json
import subprocess
import sys
import threading
from functools import lru_cache
from typing import Any

SECONDS = 5.0

_lock = threading.Lock()
_worker: subprocess.Popen[str] | None = None


@lru_cache(maxsize=2**16)
def verify(answer: str, target: str) -> bool | None:
    """Whether two LaTeX answers are equal. None if that could not be decided in time."""
    global _worker
    with _lock:
        _worker = worker = _worker or _start()
        assert worker.stdin and worker.stdout
        timer = threading.Timer(SECONDS, worker.kill)
        timer.start()
        try:
            print(json.dumps([answer, target]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        except (OSError, json.JSONDecodeError):
            _stop()
            return None
        finally:
            timer.cancel()


def _start() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", __file__]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert worker.stdout
    if not worker.stdout.readline():
        raise RuntimeError("The math checker did not start. Is math-verify installed?")
    return worker


@atexit.register
def _stop() -> None:
    global _worker
    if _worker is not None:
        _worker.kill()
        _worker.communicate()
        _worker = None


def _serve() -> None:
    import dataclasses
    import logging
    import signal

    import math_verify
    import sympy  # type: ignore[import-untyped]

    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report

    # Left to itself it reads `3t` as 3 tons, and takes any two tiny numbers for equal.
    keep_symbols = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
    reading = [math_verify.LatexExtractionConfig(normalization_config=keep_symbols)]
    close = math_verify.grader.sympy_numeric_eq

    def equal(a: Any, b: Any, *precision: int) -> bool:
        if not close(a, b, *precision):
            return False
        if a == b or a.is_Matrix:  # whose entries have come through here
            return True
        a, b = (x.xreplace({f: sympy.Rational(str(f)) for f in x.atoms(sympy.Float)}) for x in (a, b))
        return (a - b).doit().equals(0) is not False

    math_verify.grader.sympy_numeric_eq = equal

    def parse(latex: str) -> list[object]:
        return math_verify.parse(rf"$\boxed{{{latex}}}$", reading, parsing_timeout=None)

    def check(answer: str, target: str) -> bool | None:
        try:
            return math_verify.verify(
                parse(target), parse(answer), float_rounding=15, timeout_seconds=None, raise_on_error=True
            )
        except Exception:  # SymPy raises many kinds; the caller counts them apart from wrong answers
            return None

    print(json.dumps(check("x", "x")), flush=True)  # loads the parser before any clock runs
    for line in sys.stdin:
        print(json.dumps(check(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
