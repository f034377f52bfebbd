"""`sio eval` measures how much a model's answers depend on order.

All that needs no weights is checked first.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sio.commands.next_steps import AuditCall, with_advice, without_secrets, write_advised_files
from sio.commands.options import log_task, split_options
from sio.data.prompt import prompt_for_resume
from sio.data.requests.loading import load_log
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.evaluation.audit import Audit, AuditOutcome, StoppingRule
from sio.evaluation.gates import Requirement, parse_requirements
from sio.evaluation.placements import PlacementOutcome
from sio.evaluation.results import Evaluation, Plan
from sio.evaluation.selection import Selection, choose_questions
from sio.evaluation.task import choose_task, load_for_audit
from sio.inference.budget import announce_usage
from sio.inference.judging import open_comparer
from sio.inference.models import ModelConfig, open_backend
from sio.inference.runner import config_for_log, default_config
from sio.storage import REPORT
from sio.storage.cache import ResponseCache, open_cache
from sio.storage.evaluation import METRICS, EvalConfig, EvaluationFolder, EvaluationIdentity
from sio.support import processes
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import log
from sio.support.settings import without_none

_DEFAULT_MARGIN = 0.05
_MIN_MARGIN = 0.001
_MAX_MARGIN = 0.5
_MIN_SAMPLE_OF_A_LOG = 2000
_PLACEMENTS_WERE_CAPPED = (
    "--max-calls ended the audit before the placements were compared on every labelled question. "
    "The same command goes on from there."
)


def evaluate(
    model: Any = None,
    *,
    out: str | Path | None = None,
    task: str | Path | Task | None = None,
    variants: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    margin: float | None = None,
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
        model: A hub id, a model folder, a run, an export, or the name of a served model. With --requests
            and --base-url, the default is the one that each request names.
        out: The folder to write.
        task: A built-in task, a task file, or a run or an export that brings its task.
        variants: How many orders each question is asked in. The default is 4, or one for each item up to 12.
            For a log it is 3, or 2 if its requests sample.
        samples: How many responses each variant gets. The default is 8, or 1 with --reorder or a log.
        temperature: The sampling temperature, where 0 is greedy. The default is 0.5, or 0 with --reorder.
            A logged request keeps its own.
        max_new_tokens: The longest response. The default is 512, or 64 for a label or a span. A logged
            request keeps its own.
        limit: Use a seeded random sample of this many questions.
        margin: Stop once the disagreement is known to within this, or every gate is decided. 0 asks every
            question, which is the default for rows. For a log it is 0.05, or with gates, none but theirs.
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
        >>> sio.evaluate(requests="log.jsonl", base_url="http://localhost:8000/v1").verdict.finding
    """
    requirements = parse_requirements(require)
    asked = without_none(
        variants=variants, samples=samples, temperature=temperature, max_new_tokens=max_new_tokens
    )
    EvalConfig.parse(asked)  # refuses a bad value before any data is read
    if margin is not None and not (margin == 0 or _MIN_MARGIN <= margin < _MAX_MARGIN):
        raise UserError(f"--margin is a share from {_MIN_MARGIN} to under {_MAX_MARGIN}, such as 0.05. Or 0.")
    if limit is not None and limit < 1:
        raise UserError("--limit must be at least 1.")
    folder = None if out is None else EvaluationFolder(user_path(out), reuse)
    stored = folder.identity() if folder and (reuse or not overwrite) else None
    options["prompt"] = prompt_for_resume(options.get("prompt"), [stored.task.prompt] if stored else [])
    model_config, task_flags = split_options(model, options)

    choice = choose_task(model_config, task, task_flags)
    task_of_log = log_task(choice)
    stopping = _stopping_rule(margin, requirements, is_log=task_of_log is not None)
    max_questions = None
    if task_of_log is None:
        data = load_for_audit(choice)
    else:
        max_questions = limit or _sample_size(stopping)
        # A trained model's log is read whole, as in training, to find each request that it has seen.
        size = None if choice.provenance else max_questions
        data = load_log(task_of_log, size, seed, keeps_media=model_config.base_url is not None)
    if reuse and stored:
        data = _worded_as_before(data, stored)
    data.announce()
    selection = choose_questions(data, choice.provenance, limit, seed)
    config = _eval_config(asked, data, selection, model_config, stored if reuse else None)
    replaced = without_none(temperature=temperature, max_new_tokens=max_new_tokens)
    backend = open_backend(model_config, data, resumed=stored, distributed=True, replaced=replaced)
    audit = Audit(
        backend=backend,
        config=config,
        selection=selection,
        provenance=choice.provenance,
        limit=limit,
        seed=seed,
        controls=controls,
        judge=judge,
        responses_from=responses_from,
        stopping=stopping,
        max_questions=max_questions,
    )
    for warning in audit.warnings:
        if warning not in data.warnings:  # those were announced with the data
            log.warning(warning)
    if dry_run:
        audit.announce_cost(None)
        return audit.plan()

    with backend.in_use(), _response_cache(folder, audit.identity, overwrite) as cache:
        audit.announce_cost(cache)
        limit_was_given = max_new_tokens is not None or "max_new_tokens" in data.task.sampling
        try:
            audit = audit.adjusted_to_first_replies(cache, limit_was_given)
            comparer = open_comparer(judge, model_config, cache)
            outcome = audit.run(cache, comparer, folder)
            evaluation = _evaluation_of(outcome, audit, model_config, requirements, folder)
            placed = PlacementOutcome({}, was_capped=False)
            if not outcome.was_capped:
                placed = audit.compare_placements(evaluation, cache, comparer)
        finally:
            announce_usage(backend)
        if placed.was_capped:
            evaluation = replace(evaluation, warnings=[*evaluation.warnings, _PLACEMENTS_WERE_CAPPED])
        was_capped = outcome.was_capped or placed.was_capped
        call = AuditCall(
            model_config, task, task_flags, without_none(max_new_tokens=max_new_tokens, judge=judge)
        )
        evaluation = with_advice(evaluation, audit.backend, call, placed.records)
        if folder is not None:
            processes.on_main(lambda: _save(evaluation, audit, folder, cache, was_capped))
    return evaluation


def _evaluation_of(
    outcome: AuditOutcome,
    audit: Audit,
    model_config: ModelConfig,
    requirements: Sequence[Requirement],
    folder: EvaluationFolder | None,
) -> Evaluation:
    backend = audit.backend
    warnings = [*audit.warnings, *backend.warnings(), *_mixed_model_warnings(backend.data, model_config)]
    if outcome.was_capped:
        warnings.append(
            f"--max-calls ended the audit after {len(outcome.records):,} of {len(audit.cases):,} questions. "
            "The same command goes on from there."
        )
    path = folder.path if folder else None
    return Evaluation.of(outcome.identity, outcome.records, warnings, requirements, path, outcome.tail)


def _stopping_rule(margin: float | None, gates: Sequence[Requirement], is_log: bool) -> StoppingRule:
    if margin is not None:
        return StoppingRule(margin, gates) if margin else StoppingRule()
    if not is_log:
        return StoppingRule()
    # A margin that nobody asked for must not end the audit while a gate could still pass.
    return StoppingRule(None if gates else _DEFAULT_MARGIN, gates)


def _sample_size(stopping: StoppingRule) -> int | None:
    """Returns how many of a log's requests to keep, or None for all of them."""
    return max(_MIN_SAMPLE_OF_A_LOG, stopping.questions_for_margin or 0) if stopping.may_stop else None


def _mixed_model_warnings(data: TaskData, model_config: ModelConfig) -> list[str]:
    if data.log is None or model_config.model is not None or len(data.log.models) < 2:
        return []
    return [
        f"The requests name {len(data.log.models)} models, and the figures are for their mix. "
        "To send them all to one, pass --model."
    ]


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
    if data.log is None:
        defaults = reused.protocol if reused else default_config(data.task, served, most_items)
    else:
        defaults = config_for_log(data.log, served)
        if reused:
            defaults = defaults.replace(
                **reused.protocol.model_dump(include={"variants", "balanced", "samples"})
            )
        elif asked.get("temperature", defaults.temperature) > 0:
            # Every request then needs its control, and a third order would tell less than another request.
            defaults = defaults.replace(variants=2)
    if "variants" in asked:
        defaults = defaults.replace(balanced=False)
    return EvalConfig.parse(defaults.model_dump() | asked)


@contextmanager
def _response_cache(
    folder: EvaluationFolder | None, identity: EvaluationIdentity, overwrite: bool
) -> Iterator[ResponseCache]:
    """Yields the folder's cache to the main process, and a temporary one to any other."""
    with ExitStack() as stack:
        caches = []
        if folder is not None:
            claim = folder.claimed(identity, overwrite=overwrite)
            processes.on_main(lambda: caches.append(stack.enter_context(claim)))
        yield caches[0] if caches else stack.enter_context(open_cache(None))


def _save(
    evaluation: Evaluation, audit: Audit, folder: EvaluationFolder, cache: ResponseCache, was_capped: bool
) -> None:
    from sio.reports.pages import write_evaluation_report  # matplotlib is slow to import

    if was_capped:
        cache.mark_capped()
    folder.write_records(evaluation.records)
    write_advised_files(evaluation, audit.backend.data)
    evaluation = replace(
        evaluation, advice=evaluation.advice and without_secrets(evaluation.advice, audit.backend)
    )
    write_evaluation_report(folder.path / REPORT, evaluation)
    evaluation.figures().write(folder.path / METRICS)
    if not was_capped:
        cache.mark_finished()
