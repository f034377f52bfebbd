"""Measures `sio serve`: python -m benchmarks.live {latency,soak,llmbar,router,judge} --help

`latency` and `soak` run the real command in a process of its own, in front of a scripted server on loopback.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import httpx2
import psutil

from benchmarks import live_remedies
from benchmarks.live_servers import completion_of, scripted_server
from sio.live.planning import JsonObject
from sio.live.proxy import SHUTDOWN_SECONDS

DOCUMENTS = 20
FILLER = "The harbour office keeps a record of each ferry, its crew, its cargo and the weather that day. " * 6
WARM_UP_REQUESTS = 20
SOAK_REPLY_SECONDS = 0.5
SOAK_TIMEOUT_SECONDS = 60
MEMORY_SAMPLES = 10
STREAM_EVERY = 3

_ANSWER = re.compile(r"\[(\d+)\] The code is (\w+)\.")


def request_of(number: int) -> JsonObject:
    """One document holds a code that no other request has."""
    documents = [f"Note {index} of request {number}. {FILLER}" for index in range(DOCUMENTS)]
    documents[number % DOCUMENTS] = f"The code is c{number}. {FILLER}"
    listed = "\n\n".join(f"[{index}] {text.strip()}" for index, text in enumerate(documents, 1))
    content = f"Answer from these documents, and cite them.\n\n{listed}\n\nQuestion: What is the code?"
    return {"model": "scripted", "messages": [{"role": "user", "content": content}]}


def right_reply(number: int) -> str:
    return f"The code is c{number} [{number % DOCUMENTS + 1}]."


async def find_the_code(body: JsonObject) -> JsonObject:
    [(position, code)] = _ANSWER.findall(body["messages"][0]["content"])
    return completion_of(f"The code is {code} [{position}].")


@contextmanager
def sio_serve(upstream: str, remedy: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    command = [sys.executable, "-m", "sio", "serve", "--base-url", upstream, "--remedy", remedy, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            yield process, process.stderr.readline().split()[-1]
        finally:
            process.kill()


def measure_latency(requests: int) -> None:
    """The scripted server answers at once, so all the time of the extra calls counts as added."""
    print("| Remedy | Calls | Direct, median ms | Added, median ms | Added, p95 ms | Proxy CPU, ms |")
    print("|---|---|---|---|---|---|")
    with scripted_server(find_the_code) as upstream, httpx2.Client(timeout=SOAK_TIMEOUT_SECONDS) as client:

        def timed(url: str, number: int) -> tuple[float, JsonObject]:
            body = request_of(number)
            start = time.perf_counter()
            completion = client.post(f"{url}/chat/completions", json=body).json()
            milliseconds = 1000 * (time.perf_counter() - start)
            assert completion["choices"][0]["message"]["content"] == right_reply(number)
            return milliseconds, completion

        for remedy in ("canonical", "check", "vote"):
            direct_times = []
            added_times = []
            with sio_serve(upstream, remedy) as (process, proxy):
                for number in range(requests, requests + WARM_UP_REQUESTS):
                    timed(proxy, number)
                cpu_seconds_before = _cpu_seconds(process)
                for number in range(requests):
                    direct, _ = timed(upstream, number)
                    proxied, completion = timed(proxy, number)
                    assert not completion["sio"]["review"]
                    direct_times.append(direct)
                    added_times.append(proxied - direct)
                cpu_time = 1000 * (_cpu_seconds(process) - cpu_seconds_before) / requests
            figures = [median(direct_times), median(added_times), quantiles(added_times, n=20)[-1], cpu_time]
            cells = [remedy, str(completion["sio"]["calls"]), *(f"{figure:.1f}" for figure in figures)]
            print(f"| {' | '.join(cells)} |", flush=True)


def _cpu_seconds(process: subprocess.Popen[str]) -> float:
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


class Soak:
    """Keeps many requests under way, and checks that each gets its own answer."""

    def __init__(self, url: str, max_requests: int) -> None:
        self.url = url
        self.numbers = iter(range(max_requests))
        self.outcomes: Counter[str] = Counter()
        self.is_running = True

    async def keep_asking(self) -> None:
        async with httpx2.AsyncClient(timeout=SOAK_TIMEOUT_SECONDS, verify=False) as client:  # no TLS to load
            for number in itertools.takewhile(lambda _: self.is_running, self.numbers):
                self.outcomes[await self.ask(client, number)] += 1

    async def ask(self, client: httpx2.AsyncClient, number: int) -> str:
        streams = number % STREAM_EVERY == 0
        try:
            response = await client.post(
                f"{self.url}/chat/completions", json=request_of(number) | {"stream": streams}
            )
            response.raise_for_status()
        except httpx2.HTTPError:
            return "lost"
        if streams:
            parts = [
                json.loads(event) for event in re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)
            ]
            text = "".join(part["choices"][0]["delta"].get("content", "") for part in parts)
        else:
            parts = [response.json()]
            text = parts[0]["choices"][0]["message"]["content"]
        if text != right_reply(number):
            return "crossed"
        return "marked for review" if parts[0]["sio"]["review"] else "right"


async def soak(concurrency: int, seconds: float, max_requests: int) -> bool:
    """Returns whether every request was answered rightly, and the proxy stopped cleanly."""
    last_calls_arrived = asyncio.Event()
    loop = asyncio.get_running_loop()
    last_request = request_of(max_requests)

    async def slow_server(body: JsonObject) -> JsonObject:
        if body["messages"] == last_request["messages"]:
            loop.call_soon_threadsafe(last_calls_arrived.set)
        await asyncio.sleep(SOAK_REPLY_SECONDS)
        return await find_the_code(body)

    with scripted_server(slow_server) as upstream, sio_serve(upstream, "vote") as (process, url):
        load = Soak(url, max_requests)
        callers = asyncio.gather(*(load.keep_asking() for _ in range(concurrency)))
        megabytes = []
        while len(megabytes) < MEMORY_SAMPLES and not callers.done():
            await asyncio.wait([callers], timeout=seconds / MEMORY_SAMPLES)
            megabytes.append(psutil.Process(process.pid).memory_info().rss // 10**6)
        load.is_running = False
        await callers

        async with httpx2.AsyncClient(timeout=SOAK_TIMEOUT_SECONDS) as client:
            under_way = asyncio.create_task(load.ask(client, max_requests))
            await asyncio.wait_for(last_calls_arrived.wait(), SOAK_TIMEOUT_SECONDS)
            process.terminate()
            last_outcome = await under_way
        _, messages = process.communicate(timeout=SHUTDOWN_SECONDS)

    for outcome in ("right", "marked for review", "lost", "crossed"):
        print(f"Requests {outcome}: {load.outcomes[outcome]}")
    print(f"The proxy's memory over time, MB: {megabytes}")
    print(f"Stopped with exit code {process.returncode}. The request under way was {last_outcome}.")
    print(f"The proxy's messages: {messages or 'none'}")
    return set(load.outcomes) == {"right"} and last_outcome == "right" and process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("latency").add_argument("--requests", type=int, default=500)
    soak_flags = commands.add_parser("soak")
    soak_flags.add_argument("--concurrency", type=int, default=200)
    soak_flags.add_argument("--seconds", type=float, default=300)
    soak_flags.add_argument("--max-requests", type=int, default=200_000)
    commands.add_parser("llmbar").add_argument("--data", type=Path, required=True)
    router_flags = commands.add_parser("router")
    router_flags.add_argument("--request", type=Path, required=True)
    judge_flags = commands.add_parser("judge")
    judge_flags.add_argument("--remedy", type=Path, help="an audit's remedy.json, to measure too")
    for model_flags in (router_flags, judge_flags):
        model_flags.add_argument("--base-url", required=True, help="a llama.cpp server")
        model_flags.add_argument("--data", type=Path, required=True)
        model_flags.add_argument("--rows", type=int, default=100)
        model_flags.add_argument("--cache", type=Path, required=True, help="a file for one model's replies")

    flags = parser.parse_args()
    if flags.command == "latency":
        measure_latency(flags.requests)
    elif flags.command == "soak":
        sys.exit(0 if asyncio.run(soak(flags.concurrency, flags.seconds, flags.max_requests)) else 1)
    elif flags.command == "llmbar":
        live_remedies.replay_llmbar(flags.data)
    elif flags.command == "router":
        live_remedies.measure_router(flags.base_url, flags.request, flags.data, flags.rows, flags.cache)
    else:
        live_remedies.measure_judge(flags.base_url, flags.data, flags.rows, flags.cache, flags.remedy)


if __name__ == "__main__":
    main()
