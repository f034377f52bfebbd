"""A model behind an OpenAI-compatible server, under audit. It can be asked, and not looked into."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from sio.backends.server import Reply, Server
from sio.evaluation.audit import Audit
from sio.evaluation.plan import Plan
from sio.evaluation.protocol import graded_record
from sio.folders.records import Record
from sio.model.codec import Prompt
from sio.prompts.question import Question
from sio.prompts.variant import Variant
from sio.support.progress import bar


class _Asked(NamedTuple):
    variant: Prompt
    replies: list[Future[Reply]]


class ServedSubject:
    def __init__(self, audit: Audit, server: Server) -> None:
        self.audit, self.server = audit, server
        self.variants = [self._variants(question) for question in audit.questions]
        self.settings: dict[str, Any] = {"model": server.model, "dtype": None, "server": server.settings}
        self.warnings = [
            "A server does not give its whole distribution, so Self-Inconsistency, its numeric floor and the "
            "probability on the labels are unavailable"
            + (
                ", and so is reliance on demonstrations above temperature 0."
                if audit.protocol.temperature
                else "."
            )
        ]

    def plan(self, settings: Mapping[str, Any]) -> Plan:
        audit = self.audit
        prompts = sum(len(audit.protocol.asked(own, audit.controls)) for own in self.variants)
        responses = prompts * audit.protocol.samples
        examples = [variant.text for variant in self.variants[0][:2]]
        tokens = responses * audit.protocol.max_new_tokens
        return Plan(examples, len(self.variants), prompts, 0, 0, responses, tokens, settings)

    def measure(self, start: int) -> Iterator[list[Record]]:
        questions, pool = self.audit.questions, ThreadPoolExecutor(self.server.concurrency)
        waiting: deque[list[_Asked]] = deque()
        try:
            with bar("Measuring", len(questions), start) as advance:
                for index in range(start, len(questions)):
                    # Far enough ahead to keep every connection busy, and no further.
                    for ahead in range(
                        index + len(waiting), min(index + self.server.concurrency, len(questions))
                    ):
                        waiting.append(self._ask(pool, ahead))
                    yield [self._record(index, waiting.popleft())]
                    advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if self.server.refused:
            fields = ", ".join(sorted(self.server.refused))
            self.warnings.append(f"The server refused {fields}, so its own defaults applied.")

    def _variants(self, question: Question) -> list[Prompt]:
        audit = self.audit
        found = audit.data.variants(question, audit.protocol.variants, audit.draw(question), _text)
        return [Prompt(variant, text) for text, variant in found.items()]

    def _ask(self, pool: ThreadPoolExecutor, index: int) -> list[_Asked]:
        """Servers are seldom deterministic, so the control is asked even at temperature 0."""
        audit, protocol, question = self.audit, self.audit.protocol, self.audit.questions[index]
        variants = protocol.asked(self.variants[index], audit.controls)
        if (
            question in audit.checked
            and not protocol.temperature
            and (wrong := variants[0].variant.mislabelled())
        ):
            variants.append(variants[0]._replace(variant=wrong))

        def submit(prompt: Variant, seed: int) -> Future[Reply]:
            arguments = prompt, protocol.temperature, seed, protocol.max_new_tokens, question.place
            return pool.submit(self.server.complete, *arguments)

        return [
            _Asked(
                variant, [submit(variant.variant, seed) for seed in protocol.seeds(audit.seed, question, n)]
            )
            for n, variant in enumerate(variants)
        ]

    def _record(self, index: int, asked: list[_Asked]) -> Record:
        audit, question = self.audit, self.audit.questions[index]
        seen = [
            graded_record(audit.data, question, variant, [reply.result() for reply in replies])
            for variant, replies in asked
        ]
        usual = len(audit.protocol.asked(self.variants[index], audit.controls))
        record = audit.protocol.record(question, seen[:usual])
        for misled in seen[usual:]:
            record.demonstration_reliance = float(misled.top_answer != seen[0].top_answer)
        return record


def _text(prompt: Variant) -> str:
    return json.dumps(prompt.messages(), ensure_ascii=False, indent=1) if prompt.frame.chat else prompt.text()
