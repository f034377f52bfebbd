"""Which item holds each question's answer, and without labels what that answer is.

The base model is the teacher. It reads items one at a time: the one after which it finds the question
likeliest is nearly always the right one. A choice task's rows go to `training.sorter` instead.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from sio.backends.local import LocalModel
from sio.backends.sampling import SampledResponse, SamplingRequest
from sio.data.dataset import TaskData
from sio.model.packed.prefix_tree import shared_length
from sio.model.packed.scoring import ScoringGroup, response_log_probs
from sio.model.prompt_encoder import PromptEncoder
from sio.prompts.lists import Item, accepts_any_list, holds_answer, with_items, without_list
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Variant
from sio.storage.run import READINGS, Run, TeacherAnswer, TeacherOutputs
from sio.support import processes
from sio.support.errors import UserError
from sio.support.progress import bar, log
from sio.training.pseudo_labelling import sort, with_labels
from sio.training.recipe import Recipe
from sio.training.terms import FineTuning

_LEAD, _SPAN_TOKENS = 'The answer is "', 16
"""Left alone, a small model writes a sentence. After an open quotation mark it copies a few words."""
_CHECKED, _AGREEMENT = 24, 2 / 3
_BATCH = 32


class Teacher:
    """Its readings are kept in the run's folder, so a resumed run learns the same and pays for none twice."""

    def __init__(self, recipe: Recipe, model: LocalModel, run: Run) -> None:
        self.recipe, self.model, self.file = recipe, model, run.folder / READINGS
        stored = [TeacherOutputs.read(self.file)] if processes.is_main() and self.file.exists() else []
        self.readings = next(iter(processes.gather(stored)), TeacherOutputs())
        self.answers = recipe.objective[FineTuning].self_taught

    def labels(self) -> dict[str, str]:
        """By key, of the rows that were sorted."""
        return {key: label for own in self.readings.sorted.values() for key, (label, _) in own.rows.items()}

    def taught(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> TaskData:
        """The task, with these as its training questions. `right_item` is set only where it alone answers."""
        if self.answers and prompt_encoder.data.task.kind == "choice":
            name = str(prompt_encoder.data.task.name)
            if name not in self.readings.sorted:
                self.readings.sorted[name] = sort(prompt_encoder, self.recipe, self.model)
                processes.on_main(lambda: self.readings.write(self.file))
            return with_labels(prompt_encoder.data, self.recipe, self.readings.sorted[name])
        if self.answers:
            return replace(
                prompt_encoder.data,
                train=self._answered(prompt_encoder, list(filter(accepts_any_list, questions))),
            )
        questions = [replace(question, right_item=_holder(question)) for question in questions]
        checked = [question for question in questions if question.right_item is not None][:_CHECKED]
        agreed = sum(
            own.item == question.right_item or holds_answer(question.items[own.item], question)
            for question, own in zip(checked, self._read(prompt_encoder, checked), strict=True)
        )
        if not checked or agreed < _AGREEMENT * len(checked):
            found = f"in {agreed} of {len(checked)} questions" if checked else "in no question"
            log.warning(
                f"{prompt_encoder.data.task.name}: the most relevant item holds the answer {found}, so one item does "
                "not seem to answer alone. Each question keeps its own list, and objective.focus is idle."
            )
            questions = [replace(question, right_item=None) for question in questions]
        return replace(prompt_encoder.data, train=questions)

    def _answered(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> list[Question]:
        read = [
            replace(question, right_item=own.item, solution=own.response)
            for question, own in zip(questions, self._read(prompt_encoder, questions), strict=True)
            if own.response
        ]
        if not read:
            raise UserError(
                f"The model gave no answer to any question of {prompt_encoder.data.task.name}, so it cannot teach "
                "itself. Raise rollout.max_new_tokens, or use labels or a larger model."
            )
        sound = [question for question in read if _is_sound(prompt_encoder.data, question)]
        if 4 * len(sound) < len(questions):
            log.warning(
                f"Only {len(sound)} of the model's {len(questions)} answers can be used as they are. All are "
                "trained on, and may well be wrong: check the result against labelled rows."
            )
            return read
        log.info("Training on the model's own answers to %d of %d questions.", len(sound), len(questions))
        return sound

    def _read(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> list[TeacherAnswer]:
        known = self.readings.by_task.setdefault(str(prompt_encoder.data.task.name), {})
        left, size = [q for q in questions if q.key not in known], _BATCH * processes.count()
        with bar("Reading items", len(questions), len(questions) - len(left)) as advance:
            for start in range(0, len(left), size):
                own = processes.shard(left[start : start + size])
                known |= processes.gather(
                    zip([q.key for q in own], self._readings(prompt_encoder, own), strict=True)
                )
                processes.on_main(lambda: self.readings.write(self.file))
                advance(len(left[start : start + size]))
        return [known[question.key] for question in questions]

    def _readings(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> list[TeacherAnswer]:
        if not questions:
            return []
        groups = [_question_after_each_item(prompt_encoder, question) for question in questions]
        scores = response_log_probs(self.model.policy, groups, self.recipe.memory.batch_tokens)
        items = [Item(question, int(own.argmax())) for question, own in zip(questions, scores, strict=True)]
        responses = self._respond(prompt_encoder, items) if self.answers else [None] * len(items)
        return [
            TeacherAnswer(item=item.place, response=own) for item, own in zip(items, responses, strict=True)
        ]

    def _respond(self, prompt_encoder: PromptEncoder, items: Sequence[Item]) -> list[str | None]:
        """Greedily, with each item as the whole of its question's list."""
        quoting, most = _quotes(prompt_encoder.data), self.recipe.rollout.max_new_tokens
        lead = prompt_encoder.opening(_LEAD) if quoting else ()
        alone = (
            prompt_encoder.tokenize_question(with_items(item.owner, [item]), 1, 0, "teacher")
            for item in items
        )
        requests = [SamplingRequest(problem.ids[0] + lead, [0.0], [0]) for problem in alone]
        drawn = self.model.sampler.sample(
            requests, prompt_encoder, min(most, _SPAN_TOKENS) if quoting else most
        )

        def text(response: SampledResponse) -> str | None:
            said = prompt_encoder.decode(response.ids)
            if quoting:
                return said.partition('"')[0].strip(" .,")
            return said if response.finished else None

        return [text(response) for (response,) in drawn]


def _holder(question: Question) -> int | None:
    """The item that the data names. Or of those with the answer in them, the most like the question."""
    if not accepts_any_list(question):
        return None
    if question.right_item is not None:
        return question.right_item
    asked, items = _words(without_list(question)), question.items
    holders = [place for place, item in enumerate(items) if holds_answer(item, question)]
    return max(holders, key=lambda place: len(asked & _words(items[place])), default=None)


def _question_after_each_item(prompt_encoder: PromptEncoder, question: Question) -> ScoringGroup:
    """Whatever order the task's own wording has them in."""
    texts = (item + SEPARATOR + without_list(question) for item in question.items)
    views = [
        prompt_encoder.encode(
            prompt_encoder.render(Variant.of(prompt_encoder.data.task.frame, (), Question(t)))
        )
        for t in texts
    ]
    tail = min(min(len(view) - 2, shared_length(views[0][::-1], view[::-1])) for view in views)
    return ScoringGroup([view[: -max(tail, 1)] for view in views], [views[0][-max(tail, 1) :]])


def _quotes(data: TaskData) -> bool:
    return data.task.answer == "span" and not data.task.thinking


def _is_sound(data: TaskData, question: Question) -> bool:
    """It can be read by the task's rule. A span is also in its item, and is no mere echo of the question."""
    assert question.solution is not None and question.right_item is not None
    if not _quotes(data):
        return data.answer_kind.grade(question.solution, None, data.task.thinking).answer is not None
    new = _words(question.solution) - _words(without_list(question))
    return bool(new) and holds_answer(question.items[question.right_item], question)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
