"""Makes a question of each logged request, and infers from a sample of them how answers are read."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from sio.answers.kinds import AnswerKind, make_answer_kind
from sio.data.invalid_rows import first_few
from sio.data.questions.gold import GoldReader
from sio.data.questions.inference import KINDS_WITHOUT_POSITIONS, infer_answers
from sio.data.questions.replies import changed_fields, kind_from_replies
from sio.data.requests.sampling import ListedRequest, LogSample
from sio.data.tables import Row, Table, cell_text
from sio.data.task import Task
from sio.logs import LIST_NAMES
from sio.prompts.logged import last_user_text, plain_messages
from sio.prompts.question import Question
from sio.prompts.variant import ShownQuestion, Variant
from sio.support.errors import UserError

_TARGET = "target"
_REPLIES_INSPECTED = 16
_MAX_ERRORS_SHOWN = 3
_FIELDS_FOR_ROWS = ("data", "test_data", "demos", "prompt", "input", "template", "target", "choices")
_FIELDS_FOR_WORDING = ("right_item", "cluster", "sheet", "encoding", "system", "instruction", "shots")


def check_suits_a_log(task: Task) -> None:
    """Refuses any setting that would choose the rows or word the prompt."""
    clashes = {f"--{name.replace('_', '-')}": getattr(task, name) for name in _FIELDS_FOR_ROWS}
    clashes |= {f"`{name}`": getattr(task, name) for name in _FIELDS_FOR_WORDING}
    clashes |= {"--noise": task.noise != ("items",), "--raw": not task.chat}
    for setting, does_clash in clashes.items():
        if does_clash:
            raise UserError(f"With --requests, each request is sent as it was logged. Leave {setting} out.")
    if task.reorder and not (len(task.reorder) == 1 and task.reorder[0] in LIST_NAMES):
        raise UserError("--reorder names a column. With --requests, choose the list with --list.")


def infer_for_log(stated: Task, sample: LogSample) -> Task:
    """Returns the task with nothing left to infer. Its `reorder` is the kind of list."""
    task = stated.replace(reorder=(sample.list_name,), instruction="")
    if sample.list_name == "tools" and not (task.answer or task.labels):
        task = task.replace(answer="tool")
    if task.positions is None and task.answer not in KINDS_WITHOUT_POSITIONS:
        task = task.replace(positions=_positions_of(sample.requests))
    table = _table(sample.name, sample.list_name, sample.requests)
    task = infer_answers(task.replace(target=_TARGET), [table]).replace(target=None)
    if stated.answer or task.answer == "tool" or stated.kind == "choice":
        return task

    # The replies in the log cost nothing, and they are all that training has to go by.
    answered = list(islice((each for each in sample.requests if each.logged.reply), _REPLIES_INSPECTED))
    requests = answered or sample.requests[:_REPLIES_INSPECTED]
    questions, _ = read_questions(task, sample, requests)
    replies = [
        (_reply_text(request), ShownQuestion.of(question))
        for request, question in zip(answered, questions, strict=False)
    ]
    inferred = kind_from_replies(task, Variant.of(task.frame, (), questions[0]), replies, questions)
    return task.replace(**changed_fields(task, inferred))


def read_questions(
    task: Task, sample: LogSample, requests: Sequence[ListedRequest], context: Sequence[ListedRequest] = ()
) -> tuple[list[Question], list[str]]:
    """Returns the question of each request, and a sentence for each target that cannot be read.

    How targets are written is told from all of them, and from those of the requests in `context`.
    """
    kind = make_answer_kind(task.answer or "text", task.labels or ())
    table = _table(sample.name, sample.list_name, [*requests, *context])
    gold = GoldReader(task.replace(target=_TARGET), kind, [table])
    questions = []
    errors = []
    for request, (cell, named) in zip(requests, gold.targets(table), strict=False):
        question = _question(task, request)
        try:
            question = _with_target(gold, question, request, cell, named)
        except UserError as error:
            errors.append(str(error))
        else:
            errors += gold.unreadable
        gold.unreadable.clear()
        questions.append(question)
    return questions, errors


def target_warnings(errors: Sequence[str]) -> list[str]:
    if not errors:
        return []
    examples = first_few(errors, " ", _MAX_ERRORS_SHOWN)
    return [f"{len(errors):,} targets cannot be read, so their requests are used without one. {examples}"]


def _positions_of(requests: Sequence[ListedRequest]) -> tuple[str, ...] | None:
    """Returns the longest run of labels, in the style that most requests have."""
    lists = [request.prompt.request_list for request in requests]
    runs = [request_list.positions for request_list in lists if request_list and request_list.positions]
    if not runs:
        return None
    [(first_label, _)] = Counter(run[0] for run in runs).most_common(1)
    return max((run for run in runs if run[0] == first_label), key=len)


def _table(name: str, list_name: str, requests: Sequence[ListedRequest]) -> Table:
    """Lays out each request's items and target as a row, so that targets are read as a file's are."""
    rows = []
    for logged, prompt in requests:
        items = list(prompt.request_list.items) if prompt.request_list else None
        rows.append(Row(logged.place, {list_name: items, _TARGET: logged.target}))
    return Table(name, rows, {})


def _question(task: Task, request: ListedRequest) -> Question:
    logged, prompt = request
    request_list = prompt.request_list
    if request_list is None:
        return Question(last_user_text(logged.body), place=logged.place, inputs=(prompt.key,), request=prompt)

    positions = (task.positions or ())[: len(request_list.items)]
    if positions and request_list.positions and len(positions[0]) == 1:
        positions = request_list.positions  # one request may letter its options, and another number them
    elif positions and len(positions) < len(request_list.items):
        raise UserError(f"{logged.place} has {len(request_list.items)} items, and --positions names fewer.")
    return Question(
        request_list.question,
        place=logged.place,
        row={"question": request_list.question, request_list.name: list(request_list.items)},
        items=request_list.items,
        positions=positions,
        tools=tuple(logged.body["tools"]) if request_list.name == "tools" and "tools" in logged.body else (),
        inputs=(prompt.key,),
        request=prompt,
    )


def _with_target(
    gold: GoldReader, question: Question, request: ListedRequest, cell: str, named: str | None
) -> Question:
    task_positions = gold.task.positions or ()
    if named in task_positions[: len(question.positions)]:
        named = question.positions[task_positions.index(named)]
    elif named in task_positions:
        named = None
    if gold.task.answer == "ranking" and request.prompt.ids and cell:
        cell = _ranking_of_ids(gold.answer_kind, question, cell_text(request.logged.target)) or cell
    question = gold.answered(question, cell, named)
    return replace(question, right_item=None) if request.prompt.is_demonstrations else question


def _ranking_of_ids(kind: AnswerKind, question: Question, target: str) -> str | None:
    return kind.grade(target, None, shown=question.as_shown(range(len(question.items)), "ranking")).answer


def _reply_text(request: ListedRequest) -> str:
    """Returns a logged reply as a backend would give it."""
    [reply] = plain_messages({"messages": [request.logged.reply]})
    return json.dumps(reply["tool_calls"]) if "tool_calls" in reply else reply["content"]
