"""Answers that are calls to tools."""

import json
from collections.abc import Sequence

from sio.answers import calls
from sio.answers.call_targets import TOOL_NAME, read_target, satisfies
from sio.answers.call_texts import differing_texts
from sio.answers.kinds.base import AnswerKind, Grade, ungraded
from sio.answers.references import NO_ITEMS, ShownItems


class ToolKind(AnswerKind):
    """The tools called, with their arguments. A target that is a bare name accepts any arguments."""

    def instruction(self) -> str:
        return ""

    def extract(self, response: str) -> str | None:
        return calls.canonical_calls(response)

    def gold(self, cell: str) -> tuple[str, str] | None:
        text = cell.strip()
        if text.lower() != "none" and TOOL_NAME.fullmatch(text):
            return text, self.write(text)
        target = read_target(text) if text else None
        if target is None:
            return None
        is_a_response = calls.canonical_calls(cell, calls.called_tools(target)) == target
        return target, cell if is_a_response else self.write(target)

    def texts_to_compare(self, a: str, b: str) -> list[tuple[str, str]] | None:
        return [] if a == b else differing_texts(calls.load_calls(a), calls.load_calls(b))

    def write(self, answer: str, shown: ShownItems = NO_ITEMS) -> str:
        made = [{"name": call["name"], "arguments": call["arguments"]} for call in calls.load_calls(answer)]
        if not made:
            return calls.NO_TOOL
        return json.dumps(made if len(made) > 1 else made[0], ensure_ascii=False)

    def _after_thought(self, response: str, thinking: bool) -> str | None:
        call = calls.CHANNEL_CALL.search(response)  # such a turn has no final channel
        return response[call.start() :] if call else super()._after_thought(response, thinking)

    def _read(self, text: str, shown: ShownItems, targets: Sequence[str]) -> Grade:
        expected_tools = [name for target in targets for name in calls.called_tools(target)]
        return ungraded(calls.canonical_calls(text, {*shown.items, *expected_tools}))

    def _check(self, grade: Grade, text: str, targets: Sequence[str]) -> Grade:
        untyped = calls.XML_ARGUMENT.search(text) is not None
        if grade.answer and any(satisfies(grade.answer, target, untyped) for target in targets):
            return grade._replace(answer=targets[0], correct=True)
        return grade
