"""Decides what to ask for one request: which list to reorder, in which orders, and with which remedy."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sio.inference.placements import kept_list, placed_order
from sio.inference.remedies import Remedy
from sio.live.settings import LiveSettings
from sio.logs import RequestList, choose_list
from sio.prompts.drawing import distinct_variants
from sio.prompts.question import Question
from sio.prompts.variant import PromptFormat, Variant
from sio.storage.remedy import Placement
from sio.support.progress import log

JsonObject = dict[str, Any]
Order = tuple[int, ...]

MAX_BODY_BYTES = 32 * 2**20

_SEED = 0
_NO_FORMAT = PromptFormat(None, None, "turns", chat=True, thinking=False, labels=())


@dataclass(frozen=True)
class RequestPlan:
    settings: LiveSettings
    remedy: Remedy
    """The settings' remedy, without its calibration if that was measured on another prompt or model."""
    request_list: RequestList
    orders: Sequence[Order]

    @property
    def given_order(self) -> Order:
        return tuple(range(len(self.request_list.items)))

    def body_for(self, order: Order) -> JsonObject:
        """Returns the request with its list in this order. A shorter order keeps only the first items."""
        is_whole = len(order) == len(self.request_list.items)
        request_list = self.request_list if is_whole else self.request_list.shortened(len(order))
        assert request_list is not None
        return request_list.reordered(order)


def parse_body(content: bytes) -> JsonObject | None:
    """Returns the JSON object in a request or a response, if it is one."""
    with suppress(ValueError, RecursionError):
        body = json.loads(content)
        return body if isinstance(body, dict) else None
    return None


def plan_request(settings: LiveSettings, content: bytes) -> RequestPlan | None:
    """Returns the plan for a chat completion's body, or None if the request should go through untouched."""
    body = parse_body(content) if len(content) <= MAX_BODY_BYTES else None
    if body is None or body.get("n") not in (None, 1) or body.get("audio"):
        return None
    try:
        request_list = choose_list(body, settings.which_list)
        if request_list is None or len(set(request_list.items)) == 1:
            return None
        return _plan_for(settings, request_list)
    except Exception as error:  # whatever is odd about the request, the server may still accept it
        log.warning("A request went through untouched, as it could not be read (%s).", type(error).__name__)
        return None


def _plan_for(settings: LiveSettings, request_list: RequestList) -> RequestPlan:
    remedy = settings.remedy
    saved = settings.saved
    if settings.placement:
        order = _placed_order(request_list, settings.placement, settings.answer_kind)
        return RequestPlan(settings, remedy, request_list, [order])

    was_audited = saved is not None and _has_audited_list(request_list, saved.demonstrations, saved.orders)
    if saved and saved.calibration and not (was_audited and saved.model == request_list.body.get("model")):
        log.warning(
            "The remedy holds the bias of %s under the prompt that was audited. Requests with another model "
            "or other demonstrations are answered without calibration, and marked for review.",
            saved.model,
        )
        remedy = replace(remedy, calibration=None)
    if saved and saved.orders and was_audited:
        return RequestPlan(settings, remedy, request_list, saved.orders[: settings.variants])
    return RequestPlan(settings, remedy, request_list, _drawn_orders(request_list, settings.variants))


def _placed_order(request_list: RequestList, placement: Placement, answer_kind: str | None) -> Order:
    if placement != "canonical" and request_list.name != "documents":  # no retriever ranked these
        return tuple(range(len(request_list.items)))
    kept = kept_list(request_list, placement, answer_kind)
    return tuple(kept.allowed_order(placed_order(placement, kept.items)))


def _has_audited_list(
    request_list: RequestList, demonstrations: Sequence[str] | None, orders: Sequence[Order] | None
) -> bool:
    items = request_list.items
    if orders and len(orders[0]) != len(items):
        return False
    if demonstrations is None:
        return True
    return len(demonstrations) == len(items) and all(
        " ".join(text.split()) in " ".join(item.split())
        for text, item in zip(demonstrations, items, strict=True)
    )


def _drawn_orders(request_list: RequestList, variants: int) -> list[Order]:
    """Draws orders as an audit does, starting with the given one.

    They depend on the items alone, so requests that share a list share the server's prefix cache too.
    """
    items = request_list.items
    question = Question("", items=items, positions=request_list.positions, origin="list")
    order_count = math.factorial(min(len(items), variants))

    def order_of(variant: Variant) -> Order:
        return tuple(request_list.allowed_order(variant.question.item_order))

    def texts_of(variant: Variant) -> tuple[str, ...]:
        return tuple(items[item] for item in order_of(variant))

    first = Variant.of(_NO_FORMAT, (), question)
    drawn = distinct_variants(first, ("items",), min(variants, order_count), _SEED, texts_of)
    return list(map(order_of, drawn.values()))
