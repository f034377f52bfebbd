"""`sio.Predictor` answers one row at a time. It prepares once what `sio.predict` prepares for each file."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self

from sio.commands.options import log_task, split_options
from sio.commands.prediction_setup import (
    adjusted_to_first_replies,
    check_measured_on,
    choose_placement,
    choose_remedy,
    default_variants,
    make_job,
    read_data,
    read_saved_remedy,
    runner_config,
)
from sio.data.in_memory import plain_row
from sio.data.task import Task
from sio.data.task_files import build_task
from sio.evaluation.task import TaskChoice, choose_task
from sio.inference.judging import open_comparer
from sio.inference.models import open_backend
from sio.inference.remedies import Remedy
from sio.prediction.answering import RowAnswer, answer_row
from sio.prediction.job import PredictionJob
from sio.prediction.rows import InputRows
from sio.prompts.question import Question
from sio.storage.evaluation import RunnerConfig
from sio.support.errors import UserError
from sio.support.progress import log
from sio.support.settings import without_none


class _Prepared(NamedTuple):
    read_row: Callable[[dict[str, Any]], Question]
    job: PredictionJob
    remedy: Remedy


class Predictor:
    """Answers single rows as `sio.predict` would, and keeps the model and its demonstrations ready.

    The first call prepares it, and so takes longer. Calls from several threads take turns. A loaded model is
    sio's to use until `close`, which gives it back as it was.

    Args:
        model: A hub id, a model folder, a run, an export, a loaded model, or the name of a served model.
        task: A built-in task, a task file, or a run or an export that brings its prompt.
        remedy: A remedy's name, or an audit's remedy.json with any bias that the audit measured.
        variants: How many orders each row is asked in. The default is that of `sio.predict`.
        max_new_tokens: The longest response.
        seed: Seeds the orders and any draw of demonstrations.
        judge: A language model that decides whether two texts mean the same.
        **options: As for `sio.predict`. `data` is a sample of rows, from which the columns, the labels and
            the kind of answer are inferred. Without it, the first row is that sample.

    Example:
        >>> with sio.Predictor("run") as predictor:
        ...     predictor({"text": "My card was charged twice."}).answer
    """

    def __init__(
        self,
        model: Any,
        *,
        task: str | Path | Task | None = None,
        remedy: str | Path | None = None,
        variants: int | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        judge: str | None = None,
        **options: Any,
    ) -> None:
        RunnerConfig.of(variants=variants, max_new_tokens=max_new_tokens)  # refuses a bad value at once
        self._model_config, task_flags = split_options(model, options)
        self._choice = choose_task(self._model_config, task, task_flags)
        if log_task(self._choice):
            raise UserError("A Predictor answers rows. To answer single requests, use sio.wrap.")
        self._remedy_name = remedy
        self._saved = read_saved_remedy(remedy, variants, calibrate=False)
        self._placement = choose_placement(remedy, self._saved, variants, calibrate=False)
        self._variants = variants or default_variants(self._choice, self._saved, self._placement)
        self._max_new_tokens = max_new_tokens
        self._seed = seed
        self._judge = judge
        self._prepared: _Prepared | None = None
        self._in_use = ExitStack()
        self._turn = Lock()

    def __call__(self, row: Mapping[str, Any]) -> RowAnswer:
        """Returns the answer to a row, which is a dict of its columns."""
        try:
            cells = plain_row(row)
        except ValueError as error:
            raise UserError(f"The row cannot be read: {error}.") from None
        with self._turn:
            self._prepared = self._prepared or self._prepare(cells)
            read_row, job, remedy = self._prepared
            asked = job.ask_one(read_row(cells))
        assert asked.record is not None
        return answer_row(asked, job.runner.data, remedy.apply(asked.record))

    def close(self) -> None:
        """Lets go of the model. A later call prepares it anew."""
        with self._turn:
            self._prepared = None
            self._in_use.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, first_row: dict[str, Any]) -> _Prepared:
        choice = self._choice
        if not (choice.flags.data or choice.flags.test_data or _names_rows(choice)):
            choice = choice._replace(flags=choice.flags.replace(data=[first_row]))
        rows, data, _, announce = read_data(choice, self._saved, None, None, self._seed)
        assert isinstance(rows, InputRows)

        replaced = without_none(max_new_tokens=self._max_new_tokens)
        backend = open_backend(self._model_config, data, cache_prefixes=True, replaced=replaced)
        if self._saved:
            check_measured_on(self._saved, backend, self._seed)
        is_served = self._model_config.base_url is not None
        config = runner_config(data, is_served, self._variants, self._max_new_tokens)
        job = make_job(
            backend, config, self._seed, redraw=False, rows=rows, trained_on=None, placement=self._placement
        )
        for warning in announce(job.runner.data):
            log.warning(warning)
        job = job.with_runner(comparer=open_comparer(self._judge, self._model_config, None))

        with ExitStack() as in_use:  # if this fails, a loaded model is given back at once
            in_use.enter_context(backend.in_use())
            job = adjusted_to_first_replies(job, limit_was_given=self._max_new_tokens is not None)
            remedy = choose_remedy(self._remedy_name, self._saved, job, encoder=None)
            prepared = _Prepared(rows.row_reader(job.runner.data), job, remedy)
            self._in_use = in_use.pop_all()
        return prepared


def _names_rows(choice: TaskChoice) -> bool:
    """Whether the user's task names its data. A run's data is not read, since it may be gone."""
    if choice.origin is not None or choice.requested is None:
        return False
    task = build_task(choice.requested, choice.flags)
    return bool(task.data or task.test_data)
