"""The requests of a log as rows to answer. Every record gets a row, whether or not it has a list."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sio.data.requests.questions import read_questions
from sio.data.requests.sampling import HAS_MEDIA, ListedRequest, lists_to_reorder
from sio.data.tables import StreamedRow, cell_text
from sio.data.task_data import TaskData
from sio.data.writers import check_fits
from sio.evaluation.provenance import TrainingProvenance
from sio.logs import LoggedRequest, SkippedRequest, read_log
from sio.prediction.rows import BLOCK_ROWS, CONTEXT_ROWS, MAX_TARGET_ERRORS, Rows
from sio.prompts.logged import LoggedPrompt, has_media, last_user_text
from sio.prompts.question import Question
from sio.support.errors import InvalidRow, UserError
from sio.support.progress import log
from sio.support.spools import batches


class LoggedRows(Rows):
    """A row's record is its `ListedRequest`. Its cells are its place, id, question and target."""

    def __init__(
        self, data: TaskData, keeps_media: bool, out: Path | None, limit: int | None, seed: int
    ) -> None:
        assert data.log is not None
        self._task = data.task
        self._list_name = data.log.list_name
        self._keeps_media = keeps_media
        super().__init__(data.log.name, out)
        self._keep(map(self._row, read_log(data.task.requests or "")), limit, seed)

        self._without_list = 0
        for number, row in enumerate(self, 1):
            self.columns.update(dict.fromkeys(row.cells))
            if isinstance(row.record, ListedRequest) and row.record.prompt.request_list is None:
                self._without_list += 1
            if out is not None:
                check_fits(out, number, row.cells, row.where)

    def questions(self, data: TaskData, target_errors: list[str]) -> Iterator[Question | UserError]:
        assert data.log is not None
        for block in batches(self, BLOCK_ROWS):
            requests = [row.record for row in block if isinstance(row.record, ListedRequest)]
            questions, errors = read_questions(
                data.task, data.log, requests, data.log.requests[:CONTEXT_ROWS]
            )
            target_errors += errors[: MAX_TARGET_ERRORS - len(target_errors)]
            remaining = iter(questions)
            for row in block:
                yield next(remaining) if isinstance(row.record, ListedRequest) else row.record

    def announce(self, data: TaskData) -> list[str]:
        """Says what was found in the log, and returns the warnings."""
        summary = f"{self.name}: {len(self):,} requests to answer; answers read as {data.task.answer}"
        log.info("%s", "\n".join([summary, *data.notes]))
        if not self._without_list:
            return []
        return [f"{self._without_list:,} requests do not have the list, so they are asked only as logged."]

    def trained_keys(self, data: TaskData, provenance: TrainingProvenance) -> set[str] | None:
        """Returns the keys of the requests whose targets the model was trained on, if that is known."""
        seen = provenance.seen_with_targets
        if seen is None:
            return None
        questions = (question for question in self.questions(data, []) if isinstance(question, Question))
        return {
            each.key for each in questions if each.target is not None and seen.includes(each, reworded=True)
        }

    def _row(self, entry: LoggedRequest | SkippedRequest) -> StreamedRow:
        cells: dict[str, Any] = {"request": entry.place}
        if isinstance(entry, SkippedRequest):
            return StreamedRow(entry.place, cells, InvalidRow(f"{entry.place}: {entry.reason}."))
        request_list = lists_to_reorder(entry.body, self._task.list).usable.get(self._list_name)
        if entry.id is not None:
            cells["id"] = entry.id
        cells["question"] = request_list.question if request_list else last_user_text(entry.body)
        if entry.target is not None:
            cells["target"] = cell_text(entry.target)
        if not self._keeps_media and has_media(entry.body):
            return StreamedRow(entry.place, cells, InvalidRow(f"{entry.place}: {HAS_MEDIA}."))
        return StreamedRow(entry.place, cells, ListedRequest(entry, LoggedPrompt(entry.body, request_list)))
