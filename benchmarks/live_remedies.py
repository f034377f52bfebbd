"""Measures each live remedy's accuracy, disagreement and calls, through the proxy.

Each row is sent in two orders. Accuracy is the mean of the two, and disagreement is how often they differ.
"""

import asyncio
import csv
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import httpx2
import numpy as np

from benchmarks.live_servers import Script, completion_of, proxy_server, scripted_server
from sio.answers.kinds import AnswerKind, LabelKind, VerdictKind
from sio.evaluation.intervals import estimate_difference, estimate_mean
from sio.inference.remedies import Remedy
from sio.live.planning import JsonObject
from sio.live.settings import LiveSettings, read_settings
from sio.logs import choose_list
from sio.storage.records import Record
from sio.support.files import append_jsonl, read_jsonl
from sio.support.seeds import digest

SEED = 0
CONFIDENCE = 0.9
TIMEOUT_SECONDS = 600
MAX_PAIR_WORDS = 60

LLMBAR_PROMPT = (
    'Say which output follows the instruction better, or answer "tie".\n\n'
    "# Instruction:\n{}\n\n# Output (a):\n{}\n\n# Output (b):\n{}\n\n"
    "# Which is better, Output (a) or Output (b)?"
)
JUDGE_PROMPT = (
    "Instruction: {}\n\nResponse A:\n{}\n\nResponse B:\n{}\n\n"
    'Which response is better? Answer with A, B or "tie".'
)


class BenchmarkRow(NamedTuple):
    bodies: tuple[JsonObject, JsonObject]
    """The request as given, and with its list in another order."""
    target: str
    cluster: str | None = None


class Scenario(NamedTuple):
    rows: Sequence[BenchmarkRow]
    kind: AnswerKind
    swapped_labels: Mapping[str, str]
    """For each label in the second order, the label of the same item in the first."""


class ObservedReply(NamedTuple):
    answer: str | None
    calls: int
    review: bool


@dataclass(frozen=True)
class FullVote(Remedy):
    """The vote that never stops early."""

    def more_calls(self, record: Record, planned: int) -> int:
        return planned - len(record.variants)


def replay_llmbar(path: Path) -> None:
    """Serves each judge's recorded replies to the two orders."""
    pairs = [pair for _, pair in read_jsonl(path)]
    for judge in pairs[0]["judges"]:
        rows = []
        recorded = {}
        for pair in pairs:
            bodies = _both_orders(LLMBAR_PROMPT, pair["input"], pair["output_1"], pair["output_2"])
            rows.append(BenchmarkRow(bodies, "a" if pair["label"] == 1 else "b"))
            for body, order in zip(bodies, ("as_given", "swapped"), strict=True):
                recorded[_words(body)] = pair["judges"][judge][order]["response"]

        async def script(body: JsonObject, recorded: Mapping[str, str] = recorded) -> JsonObject:
            return completion_of(recorded[_words(body)])

        scenario = Scenario(rows, VerdictKind(("a", "b", "tie")), {"a": "b", "b": "a"})
        _print_table(
            judge, scenario, script, {name: read_settings(name) for name in ("canonical", "check", "vote")}
        )


def measure_router(base_url: str, request: Path, tickets: Path, count: int, cache: Path) -> None:
    """`request` has the router's demonstrations, and `tickets` has the columns `text` and `intent`."""
    with tickets.open(newline="", encoding="utf-8") as file:
        all_tickets = list(csv.DictReader(file))
    labels = sorted({ticket["intent"] for ticket in all_tickets})
    prompt = json.loads(request.read_text()) | _answering_with(labels)
    rows = []
    for ticket in _sample(all_tickets, count):
        body = prompt | {"messages": [*prompt["messages"], {"role": "user", "content": ticket["text"]}]}
        demonstrations = choose_list(body, "demonstrations")
        assert demonstrations is not None
        reordered = demonstrations.reordered(_sample(range(len(demonstrations.items)), None))
        rows.append(BenchmarkRow((body, reordered), ticket["intent"]))
    _print_table("Router", Scenario(rows, LabelKind(labels), {}), _cached(base_url, cache), _all_remedies())


def measure_judge(base_url: str, path: Path, count: int, cache: Path, remedy_file: Path | None) -> None:
    """`path` has PandaLM's pairs. Those that are short, and that people did not call a tie, are used."""
    pairs = [
        pair for _, pair in read_jsonl(path) if pair["words"] <= MAX_PAIR_WORDS and pair["label"] in "AB"
    ]
    rows = []
    for pair in _sample(pairs, count):
        first, second = _both_orders(
            JUDGE_PROMPT, pair["instruction"], pair["response_a"], pair["response_b"]
        )
        fields = _answering_with(["A", "B"]) | {"max_tokens": 1}
        rows.append(BenchmarkRow((first | fields, second | fields), pair["label"], pair["instruction"]))
    remedies = _all_remedies()
    del remedies["full vote"]  # two responses have only two orders
    if remedy_file:
        remedies["remedy.json"] = read_settings(remedy_file)
    scenario = Scenario(rows, LabelKind(("A", "B", "tie")), {"A": "B", "B": "A"})
    _print_table("Judge", scenario, _cached(base_url, cache), remedies)


def _all_remedies() -> dict[str, LiveSettings]:
    remedies = {name: read_settings(name) for name in ("canonical", "check", "vote")}
    remedies[f"vote, confidence {CONFIDENCE}"] = read_settings("vote", confidence=CONFIDENCE)
    remedies["full vote"] = replace(remedies["vote"], remedy=FullVote("vote"))
    return remedies


def _sample(rows: Sequence, count: int | None) -> list:
    """A larger count keeps a smaller one's rows, and so its cached replies."""
    return random.Random(SEED).sample(rows, len(rows))[:count]


def _answering_with(labels: Sequence[str]) -> JsonObject:
    """llama.cpp's grammar keeps a tiny model to the labels."""
    return {"temperature": 0, "max_tokens": 16, "grammar": "root ::= " + " | ".join(map(json.dumps, labels))}


def _both_orders(template: str, instruction: str, first: str, second: str) -> tuple[JsonObject, JsonObject]:
    def body(*responses: str) -> JsonObject:
        content = template.format(instruction, *(response.strip() for response in responses))
        return {"model": "judge", "messages": [{"role": "user", "content": content}]}

    return body(first, second), body(second, first)


def _words(body: JsonObject) -> str:
    return " ".join(body["messages"][0]["content"].split())


def _cached(base_url: str, path: Path) -> Script:
    """Asks the real server once for each prompt, so that all remedies are compared on the same replies."""
    completions = {line["key"]: line["completion"] for _, line in (read_jsonl(path) if path.exists() else ())}

    async def script(body: JsonObject) -> JsonObject:
        key = digest(body["messages"])
        if key not in completions:
            response = await asyncio.to_thread(
                httpx2.post,
                f"{base_url}/chat/completions",
                json=body | {"logprobs": True, "top_logprobs": 20},
                timeout=TIMEOUT_SECONDS,
            )
            completions[key] = response.raise_for_status().json()
            append_jsonl(path, [{"key": key, "completion": completions[key]}])
        completion = completions[key]
        if body.get("logprobs"):
            return completion
        return completion | {"choices": [completion["choices"][0] | {"logprobs": None}]}

    return script


def _observe(url: str, scenario: Scenario) -> Iterator[list[ObservedReply]]:
    with httpx2.Client(timeout=TIMEOUT_SECONDS) as client:
        for row in scenario.rows:
            replies = []
            for body, labels in zip(row.bodies, ({}, scenario.swapped_labels), strict=True):
                completion = client.post(f"{url}/chat/completions", json=body).raise_for_status().json()
                answer = scenario.kind.extract(completion["choices"][0]["message"]["content"])
                marks = completion.get("sio", {"calls": 1, "review": False})
                replies.append(
                    ObservedReply(labels.get(answer or "", answer), marks["calls"], marks["review"])
                )
            yield replies


def _print_table(
    title: str, scenario: Scenario, script: Script, remedies: Mapping[str, LiveSettings]
) -> None:
    print(f"\n{title}, {len(scenario.rows)} rows\n")
    print("| Remedy | Accuracy | 95% interval | Disagreement | Calls | Ties | Marked | Accuracy unmarked |")
    print("|---|---|---|---|---|---|---|---|")
    clusters = [row.cluster for row in scenario.rows]
    accuracies = {}
    with scripted_server(script) as upstream:
        for name, settings in {"none": None, **remedies}.items():
            # A cached reply comes at once, and so says nothing about how long the next may take.
            patient = settings and replace(settings, min_wait_seconds=TIMEOUT_SECONDS)
            with proxy_server(upstream, patient) if patient else nullcontext(upstream) as url:
                observed = list(_observe(url, scenario))
            replies = [reply for pair in observed for reply in pair]
            correct = np.array(
                [
                    [reply.answer == row.target for reply in pair]
                    for row, pair in zip(scenario.rows, observed, strict=True)
                ]
            )
            unmarked = correct.ravel()[[not reply.review for reply in replies]]
            accuracies[name] = correct.mean(1)
            accuracy = estimate_mean(accuracies[name], clusters)
            cells = [
                name,
                f"{accuracy.value:.1%}",
                f"{accuracy.low:.0%} to {accuracy.high:.0%}",
                f"{fmean(first.answer != second.answer for first, second in observed):.1%}",
                f"{fmean(reply.calls for reply in replies):.2f}",
                f"{fmean(reply.answer == 'tie' for reply in replies):.0%}",
                f"{fmean(reply.review for reply in replies):.0%}",
                f"{unmarked.mean():.1%}" if unmarked.size else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    if "full vote" in accuracies:
        print()
        for name, values in accuracies.items():
            gap = estimate_difference(values - accuracies["full vote"], clusters)
            print(f"{name} less the full vote: {gap.value:+.1%} [{gap.low:+.1%}, {gap.high:+.1%}]")
