"""Putting questions to a model under each of their variants."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field

from sio import distributed
from sio.evaluation.records import Record, VariantRecord
from sio.losses import generalized_jsd
from sio.model.codec import Codec, Item, Variant
from sio.model.config import Memory
from sio.model.forest import Ids
from sio.model.policy import Policy
from sio.model.scoring import Group, label_log_probs, self_inconsistency
from sio.progress import bar
from sio.sampling import Request, Response, Sampler
from sio.seeds import seed_of
from sio.settings import Settings
from sio.tasks.answers import Grade
from sio.tasks.questions import Question


class Protocol(Settings):
    variants: int = Field(4, ge=2, le=5040)
    samples: int = Field(8, ge=1, le=1024)
    """Responses for each variant, in a generation task."""
    temperature: float = Field(0.5, ge=0)
    max_new_tokens: int = Field(512, ge=1)


@dataclass(frozen=True)
class Examiner:
    policy: Policy
    sampler: Sampler
    codec: Codec
    protocol: Protocol
    memory: Memory
    seed: int

    def measure(
        self, items: Sequence[Item], title: str, texts: Mapping[str, Sequence[Ids]] | None = None
    ) -> Iterator[list[Record]]:
        """Yields the records batch by batch, on every process.

        `texts` holds, by question key, responses to take Self-Inconsistency on in place of the model's own.
        """
        choice = self.codec.data.task.kind == "choice"
        if choice:
            size = 64 if self.codec.data.task.demos else 8  # fixed demonstrations are read once a batch
        else:
            size = max(1, self.memory.sampling_rows // (self.protocol.variants * self.protocol.samples))
        size *= distributed.processes()
        with bar(title, len(items)) as advance:
            for start in range(0, len(items), size):
                own = distributed.shard(items[start : start + size])
                records = (self._choose(own) if choice else self._generate(own, texts)) if own else []
                records = distributed.gather(records)
                advance(len(records))
                yield records

    def _choose(self, items: Sequence[Item]) -> list[Record]:
        labels = self.codec.data.rule.labels
        prompts = [variant.ids for item in items for variant in item.variants]
        scores = label_log_probs(self.policy, prompts, self.codec.labels, self.memory.batch_tokens).double()
        records = []
        for (_, question, variants, _), own in zip(items, scores.unflatten(0, (len(items), -1)), strict=True):
            seen = [
                VariantRecord(
                    prompt=variant.text,
                    order=list(variant.order),
                    answers=[labels[int(row.argmax())]],
                    probabilities=dict(zip(labels, row.softmax(-1).tolist(), strict=True)),
                    label_mass=float(row.exp().sum()),
                )
                for variant, row in zip(variants, own, strict=True)
            ]
            records.append(_record(question, seen, float(generalized_jsd(own.log_softmax(-1)))))
        return records

    def _generate(self, items: Sequence[Item], texts: Mapping[str, Sequence[Ids]] | None) -> list[Record]:
        samples = self.protocol.samples
        requests = [
            Request(
                variant.ids,
                [self.protocol.temperature] * samples,
                [seed_of("evaluation", self.seed, question.key, index, sample) for sample in range(samples)],
            )
            for _, question, variants, _ in items
            for index, variant in enumerate(variants)
        ]
        drawn = iter(self.sampler.sample(requests, self.codec, self.protocol.max_new_tokens))
        seen = [
            [self._read(question, variant, next(drawn)) for variant in variants]
            for _, question, variants, _ in items
        ]
        groups = [
            Group(
                [variant.ids for variant in variants],
                response_ids(own) if texts is None else texts[question.key],
            )
            for (_, question, variants, _), own in zip(items, seen, strict=True)
        ]
        divergences = self_inconsistency(self.policy, groups, self.memory.batch_tokens)
        return list(map(_record, [item.question for item in items], seen, divergences))

    def _read(self, question: Question, variant: Variant, responses: Sequence[Response]) -> VariantRecord:
        grades = [grade(self.codec, question, response) for response in responses]
        return VariantRecord(
            prompt=variant.text,
            order=list(variant.order),
            answers=[graded.answer for graded in grades],
            responses=[self.codec.decode(response.ids) for response in responses],
            response_ids=[list(response.ids) for response in responses],
            cut_off=[not response.finished for response in responses],
            checker_failures=sum(graded.checker_failed for graded in grades),
        )


def grade(codec: Codec, question: Question, response: Response) -> Grade:
    """A response that was cut off has given no final answer."""
    if not response.finished:
        return Grade(None, False, False)
    return codec.data.rule.grade(codec.decode(response.ids), question.target, codec.data.task.thinking)


def response_ids(variants: Sequence[VariantRecord]) -> list[Ids]:
    return [tuple(ids) for variant in variants for ids in variant.response_ids or ()]


def _record(question: Question, variants: list[VariantRecord], divergence: float) -> Record:
    return Record(
        question=question.text, target=question.target, variants=variants, self_inconsistency=divergence
    )
