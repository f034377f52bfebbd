"""Putting held-out questions to a model, a draw of demonstrations at a time.

Questions that share a draw share the cost of reading it. They also share its luck, so the draw is the unit
that is stored and resampled.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sio.model.codec import Codec, Item
from sio.model.packed.scoring import Group, response_log_probs
from sio.model.policy import Policy
from sio.model.settings import Memory
from sio.prompts.question import Question, sample
from sio.support.errors import UserError
from study.plan import Job
from study.scores import Scores, batch_calibration, contextual_calibration, score

_CONTENT_FREE = ("N/A", "[MASK]", " ")
_WRONG_ORDERS = 2


def examine(policy: Policy, codec: Codec, job: Job) -> dict[str, Scores]:
    """The model's scores. The base model is also scored after each calibration."""
    draws = _draws(codec, job)
    labels = codec.data.rule.labels
    targets = torch.tensor([[labels.index(item.question.target or "") for item in items] for items in draws])
    seen = torch.stack([_ask(policy, items) for items in draws])
    wrong = None
    if job.exam.wrong_demonstrations:
        wrong = torch.stack([_ask(policy, list(map(_mislabelled, items))) for items in draws])
    if job.recipe is not None:
        return {"model": score(seen, targets, wrong)}
    blanks = [
        [_item(codec, job, Question(text), draw) for text in _CONTENT_FREE] for draw in range(len(draws))
    ]
    leans = torch.stack([_ask(policy, items) for items in blanks])
    return {
        "model": score(seen, targets, wrong),
        "contextual": score(contextual_calibration(seen, leans), targets),
        "batch": score(batch_calibration(seen), targets),
    }


def _draws(codec: Codec, job: Job) -> list[list[Item]]:
    size = job.protocol.questions_per_draw
    wanted = size * getattr(job.protocol, f"{job.split}_draws")
    questions = sample((q for q in getattr(codec.data, job.split) if q.target is not None), wanted, "study")
    if len(questions) < wanted:
        raise UserError(
            f"{job.exam.task} has {len(questions)} {job.split} questions, and the plan asks {wanted}."
        )
    items = [_item(codec, job, question, index // size) for index, question in enumerate(questions)]
    return [items[start : start + size] for start in range(0, wanted, size)]


def _item(codec: Codec, job: Job, question: Question, draw: int) -> Item:
    return codec.item(question, job.protocol.orders, 1, "study", job.split, draw)


def _mislabelled(item: Item) -> Item:
    variants = []
    for variant in item.variants[:_WRONG_ORDERS]:
        prompt = variant.variant.mislabelled()
        assert prompt is not None
        variants.append(variant._replace(ids=item.codec.encode(item.codec.render(prompt))))
    return item._replace(variants=variants)


def _ask(policy: Policy, items: Sequence[Item]) -> Tensor:
    """Log-probs among the labels: [questions, orders, labels]."""
    groups = [Group([variant.ids for variant in item.variants], item.labels) for item in items]
    return torch.stack(response_log_probs(policy, groups, Memory().batch_tokens)).double().log_softmax(-1)
