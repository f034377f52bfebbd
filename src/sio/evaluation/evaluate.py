"""`sio eval`: everything that can be checked without weights is checked first."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from sio import distributed
from sio.errors import UserError
from sio.evaluation.control import sampling_controls
from sio.evaluation.folder import REPORT, Evaluation, EvaluationFolder
from sio.evaluation.guards import warnings_for
from sio.evaluation.intervals import estimate_all
from sio.evaluation.measure import Examiner, Protocol, response_ids
from sio.evaluation.plan import Plan, plan_of
from sio.evaluation.report import write_evaluation_report
from sio.evaluation.requirements import parse_requirements, unmet
from sio.evaluation.selection import choose_questions, choose_task
from sio.model.codec import Codec, Item
from sio.model.config import Dtype, Memory
from sio.model.forest import Ids
from sio.model.hardware import choose_device, choose_dtype, memory_advice
from sio.model.source import Source
from sio.progress import log
from sio.sampling.local import LocalSampler
from sio.seeds import digest
from sio.settings import given
from sio.storage import locked
from sio.tasks.questions import key_of
from sio.tasks.spec import Task


def evaluate(
    model: str | Path,
    *,
    out: str | Path | None = None,
    task: str | Path | Task | None = None,
    variants: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    responses_from: str | Path | None = None,
    require: str | Iterable[str] = (),
    batch_tokens: int | None = None,
    dtype: Dtype = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **task_settings: Any,
) -> Evaluation | Plan:
    """Measures how much `model`'s answers differ between variants, and stores the result in `out` if given.

    `task_settings` are the fields of `sio.Task`, such as `data`, `labels` and `shots`. The same call again
    resumes. A dry run returns the `Plan`, and loads no weights.
    """
    requirements = parse_requirements(require)
    protocol = Protocol.parse(
        given(variants=variants, samples=samples, temperature=temperature, max_new_tokens=max_new_tokens)
    )
    memory = Memory.parse(given(batch_tokens=batch_tokens))
    data = choose_task(model, task, task_settings)
    data.announce()
    source = Source(model, trust_remote_code)
    codec = Codec(source, data)
    questions, left_out = choose_questions(data, source.run, limit, seed)
    items = []
    for question in questions:
        draw = ("evaluation", seed, None if data.task.demos else question.key)
        items.append(codec.item(question, protocol.variants, protocol.max_new_tokens, *draw))
    place = distributed.join(choose_device(device))
    precision = choose_dtype(dtype, place)
    settings = {
        "model": source.base if source.run is None else str(source.run.folder.resolve()),
        "model_fingerprint": source.fingerprint(),
        "vocabulary": digest(sorted(source.tokenizer.get_vocab().items())),
        "dtype": str(precision).removeprefix("torch."),
        "task": data.task.model_dump(mode="json"),
        "protocol": protocol.model_dump(),
        "limit": limit,
        "seed": seed,
        "data_fingerprint": data.fingerprint(),
        "responses_from": responses_from and str(Path(responses_from).resolve()),
        "left_out": left_out,
    }
    texts = None if responses_from is None else _borrow_responses(responses_from, items, settings)
    if dry_run:
        return plan_of(items, protocol.samples, protocol.max_new_tokens, settings)

    folder = None if out is None else EvaluationFolder(Path(out))
    with ExitStack() as stack, memory_advice(f"--batch-tokens {memory.batch_tokens // 2}"):
        if folder is not None:
            distributed.on_main(lambda: stack.enter_context(locked(folder.path)))
            distributed.on_main(lambda: folder.begin(settings, overwrite))
        records = distributed.gather(folder.records() if folder and distributed.is_main() else [])
        if records:
            log.info("%s already holds %d of the %d questions.", out, len(records), len(items))
        if remaining := items[len(records) :]:
            policy = source.policy(place, precision)
            examiner = Examiner(
                policy, LocalSampler(policy, memory.sampling_rows), codec, protocol, memory, seed
            )
            for batch in examiner.measure(remaining, "Measuring", texts):
                records += batch
                if folder is not None:
                    distributed.on_main(partial(folder.append, batch))
        metrics = estimate_all(records)
        warnings = [*data.warnings, *warnings_for(records, metrics)]
        if left_out:
            warnings.append(f"Left out {len(left_out)} questions that the run was trained on.")
        sampled = data.task.kind == "generation" and protocol.temperature > 0
        controls = sampling_controls(records) if sampled else {}
        evaluation = Evaluation(metrics, warnings, records, settings, controls, unmet(requirements, metrics))
        if folder is not None:
            distributed.on_main(lambda: write_evaluation_report(folder.path / REPORT, evaluation))
            distributed.on_main(lambda: folder.finish(evaluation))
    return evaluation


def _borrow_responses(
    folder: str | Path, items: Sequence[Item], settings: Mapping[str, Any]
) -> dict[str, list[Ids]]:
    """Another evaluation's responses, by question key: its very ids, if the vocabulary is the same."""
    other = Evaluation.load(folder)
    if settings["task"]["kind"] == "choice" or other.settings["task"]["kind"] == "choice":
        raise UserError("--responses-from is for generation tasks. A choice task's responses are its labels.")
    records = {key_of(record.question): record for record in other.records}
    texts = {}
    for codec, question, variants, _ in items:
        if question.key not in records:
            raise UserError(
                f"{folder} has no responses to {question.place}. Use the same data, --limit and --seed."
            )
        seen = records[question.key].variants
        if other.settings["vocabulary"] == settings["vocabulary"]:
            texts[question.key] = response_ids(seen)
        else:
            texts[question.key] = [
                codec.response(text) for variant in seen for text in variant.responses or ()
            ]
        codec.check_fits(question, max(len(v.ids) for v in variants), max(map(len, texts[question.key])))
    return texts
