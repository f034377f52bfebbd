"""Runs math-verify in a worker process, which is this file run as a script.

math-verify's time limit is a signal, which works on the main thread only and cannot stop one long
multiplication. A process can always be killed.
"""

import atexit
import json
import subprocess
import sys
import threading
from functools import lru_cache
from typing import Any

TIMEOUT_SECONDS = 5.0
_DECIMALS_COMPARED = 15

_lock = threading.Lock()
_worker: subprocess.Popen[str] | None = None


@lru_cache(maxsize=2**16)
def verify(answer: str, target: str) -> bool | None:
    """Says whether two LaTeX answers are equal. Returns None if that could not be decided in time."""
    global _worker
    with _lock:
        if _worker is None:
            _worker = _start()
        worker = _worker
        assert worker.stdin and worker.stdout
        timer = threading.Timer(TIMEOUT_SECONDS, worker.kill)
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
    """Answers each line of JSON on the standard input with one on the standard output."""
    import dataclasses
    import logging
    import signal

    import math_verify
    import sympy  # type: ignore[import-untyped]

    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report

    # By default math-verify reads `3t` as 3 tons, and takes any two tiny numbers for equal.
    keep_symbols = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
    extraction = [math_verify.LatexExtractionConfig(normalization_config=keep_symbols)]
    approximately_equal = math_verify.grader.sympy_numeric_eq

    def exactly_equal(a: Any, b: Any, *precision: int) -> bool:
        if not approximately_equal(a, b, *precision):
            return False
        if a == b or a.is_Matrix:  # a matrix's entries have been compared here already
            return True
        difference = without_floats(a) - without_floats(b)
        return difference.doit().equals(0) is not False

    def without_floats(expression: Any) -> Any:
        rationals = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
        return expression.xreplace(rationals)

    math_verify.grader.sympy_numeric_eq = exactly_equal

    def parse(latex: str) -> list[object]:
        return math_verify.parse(rf"$\boxed{{{latex}}}$", extraction, parsing_timeout=None)

    def check(answer: str, target: str) -> bool | None:
        try:
            return math_verify.verify(
                parse(target),
                parse(answer),
                float_rounding=_DECIMALS_COMPARED,
                timeout_seconds=None,
                raise_on_error=True,
            )
        except Exception:  # SymPy raises many kinds; the caller counts them apart from wrong answers
            return None

    print(json.dumps(check("x", "x")), flush=True)  # loads the parser before any clock runs
    for line in sys.stdin:
        print(json.dumps(check(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
