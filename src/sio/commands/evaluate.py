"""`sio eval` measures how much a model's answers depend on order.

All that needs no weights is checked first.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sio.commands.next_steps import AuditCall, with_advice, without_secrets, write_advised_files
from sio.commands.options import split_options
from sio.data.dataset import TaskData
from sio.data.prompt import resumed
from sio.data.task import Task
from sio.evaluation.audit import Audit
from sio.evaluation.gates import parse_requirements
from sio.evaluation.results import Evaluation, Plan
from sio.evaluation.selection import Selection, choose_questions
from sio.evaluation.task import choose_task, load_for_audit
from sio.inference.judging import open_comparer
from sio.inference.models import ModelConfig, open_backend
from sio.inference.runner import default_config
from sio.storage import REPORT
from sio.storage.cache import ResponseCache, open_cache
from sio.storage.evaluation import METRICS, EvalConfig, EvaluationFolder, EvaluationIdentity
from sio.support import processes
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import given


def evaluate(
    model: Any,
    *,
    out: str | Path | None = None,
    task: str | Path | Task | None = None,
    variants: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    judge: str | None = None,
    responses_from: str | Path | None = None,
    controls: bool = True,
    require: str | Iterable[str] = (),
    reuse: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> Evaluation | Plan:
    """Measure how often a model's answer changes when a list in its prompt is reordered.

    An unfinished evaluation resumes when the same call is made again.

    Args:
        model: A hub id, a model folder, a run, an export, or the name of a served model.
        out: The folder to write.
        task: A built-in task, a task file, or a run or an export that brings its task.
        variants: How many orders each question is asked in. The default is 4, or one for each item up to 12.
        samples: How many responses each variant gets. The default is 8, or 1 with --reorder.
        temperature: The sampling temperature, where 0 is greedy. The default is 0.5, or 0 with --reorder.
        max_new_tokens: The longest response. The default is 512, or 64 for a label or a span.
        limit: Use a seeded random sample of this many questions.
        seed: Seeds every random choice but the splits.
        judge: A language model that decides whether two texts mean the same, in place of the local default.
            With --base-url, it is a name on that server.
        responses_from: Take Self-Inconsistency on the responses of the evaluation in this folder.
        controls: Also measure sampling noise, rounding noise and reliance on the demonstrations.
        require: A gate such as 'flip_rate.high<=0.05'. The command exits with 1 unless it holds.
        reuse: Read the replies that the folder holds, and ask only for those that it lacks.
        overwrite: Discard the evaluation that the folder holds.
        dry_run: Show two variants and the size of the job, and ask the model nothing.
        **options: The fields of `sio.Task`, such as `data` and `shots`; where the model runs, such as
            `base_url` and `dtype`; and for a loaded model, its `tokenizer`.

    Returns:
        The `Evaluation`, or for a dry run the `Plan`.

    Example:
        >>> audit = sio.evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", data="tickets.csv", shots=4)
        >>> audit.metrics["flip_rate"].value
    """
    requirements = parse_requirements(require)
    asked = given(variants=variants, samples=samples, temperature=temperature, max_new_tokens=max_new_tokens)
    EvalConfig.parse(asked)  # refuses a bad value before any data is read
    folder = None if out is None else EvaluationFolder(user_path(out))
    stored = folder.identity() if folder and (reuse or not overwrite) else None
    options["prompt"] = resumed(options.get("prompt"), [stored.task.prompt] if stored else [])
    model_config, task_flags = split_options(model, options)

    choice = choose_task(model_config, task, task_flags)
    data = load_for_audit(choice)
    if reuse and stored:
        data = _worded_as_before(data, stored)
    data.announce()
    selection = choose_questions(data, choice.provenance, limit, seed)
    config = _eval_config(asked, data, selection, model_config, stored if reuse else None)
    backend = open_backend(model_config, data, resumed=stored, distributed=True)
    audit = Audit(backend, config, selection, choice.provenance, limit, seed, controls, judge, responses_from)
    for warning in audit.warnings:
        log.warning(warning)
    if dry_run:
        return audit.plan()

    with backend.in_use(), _response_cache(folder, audit.identity, reuse, overwrite) as cache:
        limit_was_given = max_new_tokens is not None or "max_new_tokens" in data.task.sampling
        audit = audit.adjusted_to_first_replies(cache, limit_was_given)
        identity, records = audit.run(cache, open_comparer(judge, model_config, cache), folder)
        warnings = [*audit.warnings, *audit.backend.warnings()]
        evaluation = Evaluation.of(identity, records, warnings, requirements, folder.path if folder else None)
        call = AuditCall(model_config, task, task_flags, given(max_new_tokens=max_new_tokens, judge=judge))
        evaluation = with_advice(evaluation, audit.backend, call)
        if folder is not None:
            processes.on_main(lambda: _save(evaluation, audit, folder, cache))
    return evaluation


def _worded_as_before(data: TaskData, stored: EvaluationIdentity) -> TaskData:
    """Keeps the stored instruction, so that the stored replies still apply under another answer kind.

    The default instruction depends on the answer kind. One that the user wrote is left as it is.
    """
    is_default = data.task.instruction == data.task.default_instruction
    if not is_default or data.task.answer == stored.task.answer:
        return data
    return replace(data, task=data.task.replace(instruction=stored.task.instruction))


def _eval_config(
    asked: dict[str, Any],
    data: TaskData,
    selection: Selection,
    model_config: ModelConfig,
    reused: EvaluationIdentity | None,
) -> EvalConfig:
    """Lays what was asked over the reused evaluation's settings, or else over those that suit the task."""
    most_items = max(len(question.items) for question in selection.questions)
    served = model_config.base_url is not None
    defaults = reused.protocol if reused else default_config(data.task, served, most_items)
    if "variants" in asked:
        defaults = defaults.replace(balanced=False)
    return EvalConfig.parse(defaults.model_dump() | asked)


@contextmanager
def _response_cache(
    folder: EvaluationFolder | None, identity: EvaluationIdentity, reuse: bool, overwrite: bool
) -> Iterator[ResponseCache]:
    """Yields the folder's cache to the main process, and a temporary one to any other."""
    with ExitStack() as stack:
        caches = []
        if folder is not None:
            claim = folder.claimed(identity, reuse=reuse, overwrite=overwrite)
            processes.on_main(lambda: caches.append(stack.enter_context(claim)))
        yield caches[0] if caches else stack.enter_context(open_cache(None))


def _save(evaluation: Evaluation, audit: Audit, folder: EvaluationFolder, cache: ResponseCache) -> None:
    from sio.reports.pages import write_evaluation_report  # matplotlib is slow to import

    folder.write_records(evaluation.records)
    write_advised_files(evaluation, audit.backend.data)
    evaluation = replace(
        evaluation, advice=evaluation.advice and without_secrets(evaluation.advice, audit.backend)
    )
    write_evaluation_report(folder.path / REPORT, evaluation)
    evaluation.figures().write(folder.path / METRICS)
    cache.mark_finished()
