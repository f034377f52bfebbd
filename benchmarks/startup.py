"""`python -m benchmarks.startup ARGUMENTS` times the start of `sio eval ARGUMENTS` on a scripted server.

The time to its first request is held against the time that Python takes to import OpenAI's client.
"""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.live_servers import completion_of, scripted_server
from sio.live.planning import JsonObject

_ROUNDS = 7
_TIMEOUT_SECONDS = 60


def seconds_to_import_the_client() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import openai, os; os._exit(0)"], check=True)
    return time.perf_counter() - started


def seconds_to_first_request(arguments: Sequence[str]) -> float:
    arrivals: SimpleQueue[float] = SimpleQueue()

    async def note_arrival(body: JsonObject) -> JsonObject:
        arrivals.put(time.perf_counter())
        return completion_of("A")

    with scripted_server(note_arrival) as url, TemporaryDirectory() as folder:
        command = ["sio", "eval", *arguments, "--base-url", url, "--out", str(Path(folder, "audit"))]
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL) as audit:
            try:
                return arrivals.get(timeout=_TIMEOUT_SECONDS) - started
            finally:
                audit.kill()


def main() -> None:
    rounds = [
        (seconds_to_import_the_client(), seconds_to_first_request(sys.argv[1:])) for _ in range(_ROUNDS)
    ]
    client_seconds, audit_seconds = map(median, zip(*rounds, strict=True))
    ratios = [audit / client for client, audit in rounds]
    print(f"Importing the client: {client_seconds:.2f} s. To the first request: {audit_seconds:.2f} s.")
    print(f"That is {median(ratios):.1f}x ({min(ratios):.1f}x to {max(ratios):.1f}x).")


if __name__ == "__main__":
    main()
