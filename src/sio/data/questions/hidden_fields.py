"""Hides the fields of a list's items that would give away the answer or the original order.

A model that sees `is_gold` need not read the passages, and one that sees `rank` still knows the first order.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sio.data.tables import cell_text

_LABEL_FIELD = re.compile(
    r"(?P<predicate>(is|has|contains)[_ ]?)?"
    r"(gold(en)?|answer|correct|right|relevant|relevance|selected|supporting|positive|best|winner|label)",
    re.IGNORECASE,
)
_LABEL_VALUE = re.compile(r"true|false|yes|no|-?\d?|[a-z]", re.IGNORECASE)

# These are matched against a name in snake case, and count only if the value is a number.
_RETRIEVAL_FIELD = re.compile(
    r"((original|orig|initial|retrieval|retriever|rerank|search|bm25)_)?rank|idx"
    r"|(\w+_)?(rerank(er|ing)?|retriev(al|er)|similarity|relevanc[ey]|bm25|qrels?)(_score)?"
)
_RETRIEVAL_FIELD_OF_DOCUMENTS = re.compile(
    r"((search|vector|dense|sparse|hybrid|cosine|match|rrf|ranking)_)?(score|distance)"
    r"|position|pos|order|index|rel"
)
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")
_TEXT_FIELDS = {"text", "content", "contents", "page_content", "passage", "snippet", "chunk", "document"}
_MIN_PASSAGE_WORDS = 5
_MAX_NUMBER_LENGTH = 40


def are_documents(items: Sequence[Any]) -> bool:
    """Whether the items are passages of text, whose `score` is a retriever's and not, say, a student's."""
    for item in items:
        for key, value in _leaves(item):
            is_text = isinstance(value, str)
            if is_text and (key.casefold() in _TEXT_FIELDS or len(value.split()) >= _MIN_PASSAGE_WORDS):
                return True
    return False


def hidden_fields(item: Any, in_documents: bool) -> list[str]:
    """Names the fields of an item that are hidden, at any depth."""
    return [key for key, value in _leaves(item) if _is_hidden(key, value, in_documents)]


def without_hidden_fields(item: Any, in_documents: bool, keep: Collection[str] = ()) -> Any:
    """Returns the item as a model may see it. Fields in `keep` stay, since a template asks for them."""
    if not isinstance(item, dict):
        return item
    visible = {}
    for key, value in item.items():
        if key not in keep and _is_hidden(key, value, in_documents):
            continue
        inner = without_hidden_fields(value, in_documents, keep)
        was_emptied = isinstance(value, dict) and value and not inner
        if key in keep or not was_emptied:
            visible[key] = inner
    return visible


def _leaves(item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, dict):
        for key, value in item.items():
            if isinstance(value, dict):
                yield from _leaves(value)
            else:
                yield key, value


def _is_hidden(key: str, value: Any, in_documents: bool) -> bool:
    label_field = _LABEL_FIELD.fullmatch(key)
    if label_field and (label_field["predicate"] or _LABEL_VALUE.fullmatch(cell_text(value))):
        return True
    name = _WORD_BOUNDARY.sub("_", key).strip("_").lower()
    if _RETRIEVAL_FIELD.fullmatch(name) or (in_documents and _RETRIEVAL_FIELD_OF_DOCUMENTS.fullmatch(name)):
        text = cell_text(value)
        return len(text) < _MAX_NUMBER_LENGTH and _NUMBER.fullmatch(text) is not None
    return False
