"""Putting questions to a model in this process, under each of their variants."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from sio.backends import Request, Response, Sampler
from sio.backends.sampling import LocalSampler
from sio.evaluation.checks import demonstration_reliance, numeric_floor
from sio.evaluation.protocol import Protocol, blank_record, graded_record
from sio.folders.records import Record, VariantRecord
from sio.losses import generalized_jsd
from sio.model.codec import Codec, Item, Prompt
from sio.model.packed.forest import Ids
from sio.model.packed.scoring import Group, response_log_probs, self_inconsistency
from sio.model.policy import Policy
from sio.model.settings import Memory
from sio.prompts.question import Question
from sio.support import processes
from sio.support.progress import bar

_FLOORED = 2  # of the checked questions


@dataclass(frozen=True)
class Examiner:
    policy: Policy
    sampler: Sampler
    codec: Codec
    protocol: Protocol
    memory: Memory
    seed: int
    control: bool = False
    checked: Sequence[Question] = ()
    """The questions that `checks.py` is run on."""

    def measure(
        self, items: Sequence[Item], title: str, texts: Mapping[str, Sequence[Ids]] | None = None
    ) -> Iterator[list[Record]]:
        """Yields the records batch by batch, on every process.

        `texts` holds, by question key, responses to take Self-Inconsistency on in place of the model's own.
        """
        choice = self.codec.data.task.kind == "choice"
        if choice:
            size = 128 if self.codec.data.task.demos else 8  # fixed demonstrations are read once a batch
        else:
            rows = len(self.protocol.asked(items[0].variants, self.control)) * self.protocol.samples
            size = max(1, self.sampler.rows // rows)
        size *= processes.count()
        with bar(title, len(items)) as advance:
            for start in range(0, len(items), size):
                own = processes.shard(items[start : start + size])
                records = (self._choose(own) if choice else self._generate(own, texts)) if own else []
                self._check(own, records)
                records = processes.gather(records)
                advance(len(records))
                yield records

    def _choose(self, items: Sequence[Item]) -> list[Record]:
        groups = [Group([variant.ids for variant in item.variants], item.labels) for item in items]
        records = []
        for item, scores in zip(
            items, response_log_probs(self.policy, groups, self.memory.batch_tokens), strict=True
        ):
            labels, scores = self.codec.data.rule_for(item.question).labels, scores.double()
            seen = [blank_record(variant) for variant in item.variants]
            for variant, row in zip(seen, scores, strict=True):
                variant.answers = [labels[int(row.argmax())]]
                variant.probabilities = dict(zip(labels, row.softmax(-1).tolist(), strict=True))
                variant.label_mass = float(row.exp().sum())
            records.append(self.protocol.record(item.question, seen))
            records[-1].self_inconsistency = float(generalized_jsd(scores.log_softmax(-1)))
        return records

    def _generate(self, items: Sequence[Item], texts: Mapping[str, Sequence[Ids]] | None) -> list[Record]:
        prompts = [[variant.ids for variant in item.variants] for item in items]

        def divergences(responses: Sequence[Sequence[Ids]]) -> list[float]:
            return self_inconsistency(
                self.policy, list(map(Group, prompts, responses)), self.memory.batch_tokens
            )

        # The local sampler reads the prompts anyway, so scoring need not read them again.
        local = isinstance(self.sampler, LocalSampler)
        with self.policy.body.holding([ids for own in prompts for ids in own]) if local else nullcontext():
            records = self._sample(items)
            own = divergences([response_ids(record.variants) for record in records])
            borrowed = own if texts is None else divergences([texts[item.question.key] for item in items])
        for record, on_own, on_borrowed in zip(records, own, borrowed, strict=True):
            record.self_inconsistency = on_borrowed
            record.own_self_inconsistency = None if texts is None else on_own
        return records

    def _sample(self, items: Sequence[Item]) -> list[Record]:
        protocol = self.protocol
        asked = {item.question: protocol.asked(item.variants, self.control) for item in items}
        requests = [
            Request(
                variant.ids, [protocol.temperature] * protocol.samples, protocol.seeds(self.seed, question, n)
            )
            for question, variants in asked.items()
            for n, variant in enumerate(variants)
        ]
        drawn = iter(self.sampler.sample(requests, self.codec, protocol.max_new_tokens))
        return [
            protocol.record(question, [self._read(question, variant, next(drawn)) for variant in variants])
            for question, variants in asked.items()
        ]

    def _read(self, question: Question, variant: Prompt, responses: Sequence[Response]) -> VariantRecord:
        texts = [(self.codec.decode(ids), finished) for ids, finished in responses]
        record = graded_record(self.codec.data, question, variant, texts)
        record.response_ids = [list(response.ids) for response in responses]
        return record

    def _check(self, items: Sequence[Item], records: Sequence[Record]) -> None:
        cases = [case for case in zip(items, records, strict=True) if case[0].question in self.checked]
        shares = demonstration_reliance(self.policy, cases, self.memory.batch_tokens)
        for (item, record), share in zip(cases, shares, strict=True):
            record.demonstration_reliance = share
            if item.question in self.checked[:_FLOORED]:
                record.numeric_floor = numeric_floor(self.policy, item, record, self.memory.batch_tokens)


def response_ids(variants: Sequence[VariantRecord]) -> list[Ids]:
    return [tuple(ids) for variant in variants for ids in variant.response_ids or ()]
