"""Reads the replies to a request's orders into the same `Record` that an audit would hold."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast, get_args

from sio.answers.thoughts import after_thought
from sio.backends.server.completion import ChatCompletion
from sio.backends.server.label_probabilities import answer_probability, label_probabilities
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.inference.meanings import merge_equivalent_answers
from sio.live.answer_format import AnswerFormat, UnreadableReply, infer_format
from sio.live.planning import JsonObject, Order, RequestPlan
from sio.live.renumbering import renumber_completion
from sio.meaning import Comparer
from sio.prompts.question import Question
from sio.storage.records import Form, Record, VariantRecord

_DELIBERATE_TOKEN_LIMIT = 5
"""A caller who allows so few tokens wants a label, and expects the reply to stop at the limit."""

_comparer_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sio-comparer")
"""The comparer's models take a core for most of a second, and their tokenizers are not thread-safe."""


class OrderedReply(NamedTuple):
    """The server's completion for one order."""

    order: Order
    completion: JsonObject


def read_replies(plan: RequestPlan, replies: Sequence[OrderedReply]) -> tuple[AnswerFormat, Record]:
    """Returns how the replies were read, and what they answer. Raises `UnreadableReply` if one holds none."""
    completions = [ChatCompletion.read(reply.completion) for reply in replies]
    for completion in completions:
        if completion.refused or completion.failure:
            raise UnreadableReply("the model refused, or wrote nothing")
        if not completion.finished and not _wants_cut_off(plan):
            raise UnreadableReply("a reply was cut off at the token limit")

    texts = [(completion.text, reply.order) for completion, reply in zip(completions, replies, strict=True)]
    calls_tools = any(reply.completion["choices"][0]["message"].get("tool_calls") for reply in replies)
    answer_format = infer_format(plan, texts, calls_tools)
    variants = [
        _read_variant(answer_format, reply, completion)
        for reply, completion in zip(replies, completions, strict=True)
    ]
    form = cast(Form, answer_format.name if answer_format.name in get_args(Form) else None)
    record = Record(
        question="", key="", target=None, variants=variants, form=form, tie_label=answer_format.tie
    )
    return answer_format, record


async def merge_wordings(answer_format: AnswerFormat, record: Record, comparer: Comparer) -> None:
    """Makes the record's answers equal where they mean the same, without holding up the event loop."""
    first, *others = (variant.top_answer or "" for variant in record.variants)
    surely_agree = all(answer_format.kind.texts_to_compare(first, other) == [] for other in others)
    if record.form not in ("meaning", "tool") or len({first, *others}) == 1:
        return
    task = Task(kind="generation", answer=answer_format.name, instruction="", shots=0)
    data = TaskData(task, answer_format.kind, [], [], [], [], [])
    arguments = (data, [Question(answer_format.request_list.question)], [record], comparer)
    if surely_agree:  # no model will run, so there is no need to queue for one
        merge_equivalent_answers(*arguments)
    else:
        await asyncio.wrap_future(_comparer_thread.submit(merge_equivalent_answers, *arguments))


def _wants_cut_off(plan: RequestPlan) -> bool:
    body = plan.request_list.body
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    return isinstance(limit, int) and 0 < limit <= _DELIBERATE_TOKEN_LIMIT


def _read_variant(
    answer_format: AnswerFormat, reply: OrderedReply, completion: ChatCompletion
) -> VariantRecord:
    kind = answer_format.kind
    text = completion.text
    shown = answer_format.shown(reply.order)
    kind_maps_positions = answer_format.names_positions or answer_format.name == "ranking"
    if answer_format.name == "tool" or (answer_format.positions and not kind_maps_positions):
        text = ChatCompletion.read(renumber_completion(answer_format, reply.completion, reply.order)).text
        shown = answer_format.shown()
    answer = kind.grade(text, None, shown=shown).answer
    if answer is None:
        raise UnreadableReply(f"a reply held no `{answer_format.name}` answer")

    variant = VariantRecord(
        prompt="",
        answers=[kind.outcome(answer)],
        full_answers=[answer],
        responses=[completion.text],
        item_order=list(reply.order),
    )
    if answer_format.names_positions:
        variant.raw_answers = [kind.extract(after_thought(text) or "")]
    if completion.tokens and not completion.has_thought:
        _add_probabilities(variant, answer_format, completion)
    return variant


def _add_probabilities(
    variant: VariantRecord, answer_format: AnswerFormat, completion: ChatCompletion
) -> None:
    kind = answer_format.kind
    tokens = completion.tokens
    if answer_format.name in ("text", "span"):  # the labels are unknown, so this is a lower bound
        log_probs = [-math.inf if token.logprob is None else token.logprob for token in tokens]
        variant.confidences = [math.exp(sum(log_probs))]
    if answer_format.name != "label":
        return
    variant.confidences = [answer_probability(tokens, kind, completion.text)]
    probabilities = label_probabilities(tokens, kind, completion.text)
    if probabilities:
        shown = answer_format.shown(tuple(variant.item_order))
        variant.label_mass = sum(probabilities.values())
        variant.probabilities = dict.fromkeys(kind.labels, 0.0)
        for label, probability in probabilities.items():
            variant.probabilities[shown.to_given(label)] += probability / variant.label_mass
