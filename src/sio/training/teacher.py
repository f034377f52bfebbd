"""The teacher is the base model. Before training, it works out what the data does not say.

For a list of items, it finds the item that holds each answer: the one after which it finds the question
likeliest. Without labels it then answers from that item alone. A choice task's rows get their pseudo-labels
from `training.pseudo_labelling`.
"""

from collections.abc import Sequence
from dataclasses import replace

from sio.backends.local import LocalModel
from sio.backends.sampling import SamplingRequest
from sio.data.task_data import TaskData
from sio.model.packed.prefix_tree import TokenIds, shared_length
from sio.model.packed.scoring import ScoringGroup, response_log_probs
from sio.model.prompt_encoder import PromptEncoder
from sio.prompts.lists import Item, accepts_any_list, holds_answer, with_items, without_list
from sio.prompts.question import Question
from sio.prompts.variant import SEPARATOR, Variant
from sio.storage.run import STATE, TEACHER_OUTPUTS, Run, TeacherAnswer, TeacherOutputs
from sio.support import processes
from sio.support.errors import UserError
from sio.support.progress import bar, log
from sio.training.numbering import citing_right_item
from sio.training.pseudo_labelling import assign_pseudo_labels, with_pseudo_labels
from sio.training.recipe import Recipe
from sio.training.relevance import find_right_item, words

_SPAN_PREFILL = 'The answer is "'
"""Left alone, a small model writes a sentence. After an open quotation mark it copies a few words."""
_MAX_SPAN_TOKENS = 16
_QUESTIONS_PER_SAVE = 32

_QUESTIONS_CHECKED = 24
_MIN_AGREEMENT = 2 / 3
"""With labels, the most relevant item must hold the answer this often for one item to count as enough."""

_MIN_USABLE_SHARE = 0.5
_FIRST_LOOK_QUESTIONS = 64
_MIN_USABLE_SHARE_AT_FIRST_LOOK = 0.25
"""A teacher this far short is stopped before it reads the rest."""


class UnreliableTeacher(UserError):
    """Most of the base model's answers cannot be trained on."""


class Teacher:
    """Its outputs are saved in the run's folder, so a resumed run learns the same and computes none twice."""

    def __init__(self, recipe: Recipe, model: LocalModel, run: Run) -> None:
        self.recipe = recipe
        self.model = model
        self._file = run.folder / TEACHER_OUTPUTS
        saved = []
        if processes.is_main():
            outputs = TeacherOutputs.read(self._file) if self._file.exists() else TeacherOutputs()
            saved.append((outputs, (run.folder / STATE).exists()))
        self._outputs, self._training_has_begun = processes.gather(saved)[0]

    def pseudo_labels(self) -> dict[str, str]:
        """The pseudo-label of each row of a choice task, by the question's key."""
        labels: dict[str, str] = {}
        for task in self._outputs.sorted.values():
            labels |= {key: label for key, (label, _) in task.rows.items()}
        return labels

    def annotate(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> TaskData:
        """Returns the task with these as its training questions, and what the teacher adds to them."""
        data = prompt_encoder.data
        if not self.recipe.self_taught:
            return replace(data, train=self._with_right_items(prompt_encoder, questions))
        if data.task.kind == "generation":
            answerable = list(filter(accepts_any_list, questions))
            return replace(data, train=self._with_answers(prompt_encoder, answerable))
        name = str(data.task.name)
        if name not in self._outputs.sorted:
            self._outputs.sorted[name] = assign_pseudo_labels(prompt_encoder, self.recipe, self.model)
            self._save()
        return with_pseudo_labels(data, self.recipe, self._outputs.sorted[name])

    def _with_right_items(
        self, prompt_encoder: PromptEncoder, questions: Sequence[Question]
    ) -> list[Question]:
        """Sets `right_item` from the labels, but only if one item is enough to answer in this task."""
        questions = [replace(question, right_item=find_right_item(question)) for question in questions]
        checked = [question for question in questions if question.right_item is not None][:_QUESTIONS_CHECKED]
        agreed = sum(
            answer.item == question.right_item or holds_answer(question.items[answer.item], question)
            for question, answer in zip(checked, self._answers(prompt_encoder, checked), strict=True)
        )
        if checked and agreed >= _MIN_AGREEMENT * len(checked):
            return questions
        how_often = f"in {agreed} of {len(checked)} questions" if checked else "in no question"
        log.warning(
            f"{prompt_encoder.data.task.name}: the most relevant item holds the answer {how_often}, so one "
            "item does not seem to be enough. Each question keeps its own list, and no item is singled out."
        )
        return [replace(question, right_item=None) for question in questions]

    def _with_answers(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> list[Question]:
        """Returns the questions that the teacher has a usable answer to, with that as their solution."""
        if len(questions) > _FIRST_LOOK_QUESTIONS:
            self._usable(prompt_encoder, questions[:_FIRST_LOOK_QUESTIONS], _MIN_USABLE_SHARE_AT_FIRST_LOOK)
        usable = self._usable(prompt_encoder, questions, _MIN_USABLE_SHARE)
        if not usable:
            raise _unreliable(prompt_encoder.data, 0, len(questions))
        log.info("Training on the model's own answers to %d of %d questions.", len(usable), len(questions))
        return usable

    def _usable(
        self, prompt_encoder: PromptEncoder, questions: Sequence[Question], min_share: float
    ) -> list[Question]:
        usable = []
        for question, answer in zip(questions, self._answers(prompt_encoder, questions), strict=True):
            answered = replace(question, right_item=answer.item, solution=answer.response)
            if _is_usable(prompt_encoder.data, answered):
                usable.append(citing_right_item(prompt_encoder.data, answered))
        if len(usable) < min_share * len(questions) and not self._training_has_begun:
            raise _unreliable(prompt_encoder.data, len(usable), len(questions))
        return usable

    def _answers(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> list[TeacherAnswer]:
        """Asks the model only those questions whose answers have not been saved."""
        saved = self._outputs.by_task.setdefault(str(prompt_encoder.data.task.name), {})
        unasked = [question for question in questions if question.key not in saved]
        size = _QUESTIONS_PER_SAVE * processes.count()
        with bar("Reading items", len(questions), len(questions) - len(unasked)) as advance:
            for start in range(0, len(unasked), size):
                batch = unasked[start : start + size]
                answers = processes.gather(self._ask(prompt_encoder, processes.shard(batch)))
                saved.update(zip([question.key for question in batch], answers, strict=True))
                self._save()
                advance(len(batch))
        return [saved[question.key] for question in questions]

    def _ask(self, prompt_encoder: PromptEncoder, questions: Sequence[Question]) -> list[TeacherAnswer]:
        if not questions:
            return []
        groups = [_question_after_each_item(prompt_encoder, question) for question in questions]
        scores = response_log_probs(self.model.policy, groups, self.recipe.memory.batch_tokens)
        items = [
            Item(question, int(score.argmax())) for question, score in zip(questions, scores, strict=True)
        ]
        responses = self._respond(prompt_encoder, items) if self.recipe.self_taught else [None] * len(items)
        return [
            TeacherAnswer(item=item.place, response=response)
            for item, response in zip(items, responses, strict=True)
        ]

    def _respond(self, prompt_encoder: PromptEncoder, items: Sequence[Item]) -> list[str | None]:
        """Decodes greedily, with each item as the whole of its question's list."""
        quotes = _quotes_a_span(prompt_encoder.data)
        max_tokens = self.recipe.rollout.max_new_tokens
        prefill: TokenIds = ()
        if quotes:
            prefill = prompt_encoder.opening(_SPAN_PREFILL)
            max_tokens = min(max_tokens, _MAX_SPAN_TOKENS)
        requests = []
        for item in items:
            alone = prompt_encoder.tokenize_question(with_items(item.owner, [item]), 1, 0, "teacher")
            requests.append(SamplingRequest(alone.ids[0] + prefill, [0.0], [0]))
        responses: list[str | None] = []
        for (sampled,) in self.model.sampler.sample(requests, prompt_encoder, max_tokens):
            text = prompt_encoder.decode(sampled.ids)
            if quotes:
                responses.append(text.partition('"')[0].strip(" .,"))
            else:
                responses.append(text if sampled.finished else None)
        return responses

    def _save(self) -> None:
        processes.on_main(lambda: self._outputs.write(self._file))


def _question_after_each_item(prompt_encoder: PromptEncoder, question: Question) -> ScoringGroup:
    """The items are the prompts and the question is the response, whichever the task's wording puts first."""
    sequences = []
    for item in question.items:
        text = item + SEPARATOR + without_list(question)
        variant = Variant.of(prompt_encoder.data.task.frame, (), Question(text))
        sequences.append(prompt_encoder.encode(prompt_encoder.render(variant)))
    shared_ending = min(shared_length(sequences[0][::-1], ids[::-1]) for ids in sequences)
    # Identical items share every token, and a prompt still needs two of them.
    length = max(1, min(shared_ending, min(map(len, sequences)) - 2))
    return ScoringGroup([ids[:-length] for ids in sequences], [sequences[0][-length:]])


def _quotes_a_span(data: TaskData) -> bool:
    return data.task.answer == "span" and not data.task.thinking


def _is_usable(data: TaskData, question: Question) -> bool:
    """An answer must parse. A span must be in its item, and must not only repeat words of the question."""
    if not question.solution or question.right_item is None:
        return False
    if not _quotes_a_span(data):
        return data.answer_kind.grade(question.solution, None, data.task.thinking).answer is not None
    has_new_words = bool(words(question.solution) - words(without_list(question)))
    return has_new_words and holds_answer(question.items[question.right_item], question)


def _unreliable(data: TaskData, usable: int, asked: int) -> UnreliableTeacher:
    fault = "are not in the item, or repeat the question" if _quotes_a_span(data) else "do not parse or end"
    return UnreliableTeacher(
        f"The model cannot teach itself {data.task.name}: only {usable} of its {asked} answers are usable, "
        f"and the others {fault}. Use labels or a larger model, or raise rollout.max_new_tokens."
    )
