"""A model whose weights are loaded in this process, under audit."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sio.backends.local import Sampling
from sio.evaluation.audit import Audit
from sio.evaluation.examiner import Examiner, response_ids
from sio.evaluation.plan import Plan, plan_of
from sio.folders.evaluation import Evaluation
from sio.folders.records import Record
from sio.model.codec import Codec
from sio.model.hardware import choose_device, choose_dtype, memory_advice
from sio.model.packed.forest import Ids
from sio.model.settings import Dtype, Memory
from sio.model.source import Source
from sio.prompts.question import key_of
from sio.support import processes
from sio.support.errors import UserError
from sio.support.seeds import digest


class LocalSubject:
    def __init__(
        self, audit: Audit, source: Source, device: str, dtype: Dtype, memory: Memory, sampling: Sampling
    ) -> None:
        self.audit, self.source, self.memory, self.sampling = audit, source, memory, sampling
        self.codec, protocol = Codec(source, audit.data), audit.protocol
        self.items = [
            self.codec.item(question, protocol.variants, protocol.max_new_tokens, *audit.draw(question))
            for question in audit.questions
        ]
        self.device = processes.join(choose_device(device))
        self.dtype = choose_dtype(dtype, self.device)
        self.settings: dict[str, Any] = {
            "model": source.base if source.run is None else str(source.run.folder.resolve()),
            "model_fingerprint": source.fingerprint(),
            "vocabulary": digest(sorted(source.tokenizer.get_vocab().items())),
            "dtype": str(self.dtype).removeprefix("torch."),
        }
        self.warnings: list[str] = []
        self._texts: dict[str, list[Ids]] | None = None

    def borrow_responses(self, folder: str | Path) -> None:
        """Takes Self-Inconsistency on another evaluation's: its very ids, if the vocabulary is the same."""
        other = Evaluation.load(folder)
        if "choice" in (self.audit.data.task.kind, other.settings["task"]["kind"]):
            raise UserError(
                "--responses-from is for generation tasks. A choice task's responses are its labels."
            )
        records = {key_of(record.question): record for record in other.records}
        self._texts = {}
        for item in self.items:
            question = item.question
            if question.key not in records:
                raise UserError(
                    f"{folder} has no responses to {question.place}. Use the same data, --limit and --seed."
                )
            seen = records[question.key].variants
            if other.settings.get("vocabulary") == self.settings["vocabulary"]:
                texts = response_ids(seen)
            else:
                texts = [self.codec.response(text) for variant in seen for text in variant.responses or ()]
            self.codec.check_fits(question, max(len(v.ids) for v in item.variants), max(map(len, texts)))
            self._texts[question.key] = texts

    def plan(self, settings: Mapping[str, Any]) -> Plan:
        return plan_of(self.items, self.audit.protocol.samples, self.audit.protocol.max_new_tokens, settings)

    def measure(self, start: int) -> Iterator[list[Record]]:
        audit = self.audit
        with memory_advice(f"--batch-tokens {self.memory.batch_tokens // 2}"):
            policy = self.source.policy(self.device, self.dtype)
            sampler = self.sampling.sampler(policy, self.source, self.memory.sampling_rows)
            control = audit.controls and audit.protocol.temperature > 0
            examiner = Examiner(
                policy, sampler, self.codec, audit.protocol, self.memory, audit.seed, control, audit.checked
            )
            yield from examiner.measure(self.items[start:], "Measuring", self._texts)
