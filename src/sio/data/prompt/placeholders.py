"""Turns a prompt file's message into a Jinja template that changes nothing but its placeholders."""

import json
import re
from collections.abc import Sequence

from jinja2 import Environment, TemplateError

from sio.support.errors import UserError

_TAG = re.compile(
    r"(\{%-? *raw *-?%\}.*?\{%-? *endraw *-?%\}"  # a raw block
    r"|\{\{(?!\{)[^{}]*\}\}"  # an expression
    r"|\{%-?\s*[a-z][^%]*%\}"  # a statement
    r"|\{#[^#]*#\})",  # a comment
    re.DOTALL,
)
_COLUMN_NAME = re.compile(r"\w[\w ./#-]*")
_HYPHENATED_NAME = re.compile(r"\w+([-/]\w+)+")  # Jinja would subtract or divide
_SPECIAL_TO_JINJA = re.compile(r"\{(?=[{%#\r]|\Z)|\r\n?")
_RESERVED_NAMES = ("row", "self", "true", "false", "none", "not")


def placeholders_in(text: str) -> list[str]:
    """Returns what stands in each `{{ }}` that is a placeholder. `{{"label": 1}}` is text."""
    contents = (tag[2:-2].strip() for tag in _TAG.findall(text) if tag.startswith("{{"))
    return [content for content in contents if _COLUMN_NAME.fullmatch(content) or _is_expression(content)]


def is_template(text: str) -> bool:
    return bool(placeholders_in(text)) or "{%" in text


def as_jinja(text: str, inputs: Sequence[str] = ()) -> str:
    """Converts a message. With `inputs`, its one placeholder stands for that column, whatever its name."""
    if inputs and not len(inputs) == len(set(placeholders_in(text))) == 1:
        raise UserError("The prompt's last user message names its own columns. Leave --input out.")
    pieces = []
    for index, piece in enumerate(_TAG.split(text)):
        is_tag = index % 2 == 1
        pieces.append(_convert_tag(piece, inputs) if is_tag else escaped(piece))
    return _keep_final_newline("".join(pieces))


def as_literal(text: str) -> str:
    """Returns a template that renders as exactly this text."""
    return _keep_final_newline(escaped(text))


def placeholder(column: str) -> str:
    """Returns the Jinja expression that prints this column."""
    if column.isidentifier() and column.lower() not in _RESERVED_NAMES:
        return "{{ " + column + " }}"
    return "{{ row[" + json.dumps(column, ensure_ascii=False) + "] }}"


def escaped(text: str) -> str:
    """Protects the braces that Jinja would take for tags, and the line ends that it would change."""

    def by_code_points(match: re.Match[str]) -> str:
        return "{{ " + str(list(map(ord, match[0]))) + " | characters }}"

    return _SPECIAL_TO_JINJA.sub(by_code_points, text)


def _convert_tag(tag: str, inputs: Sequence[str]) -> str:
    if not tag.startswith("{{"):
        return tag
    names = placeholders_in(tag)
    if not names:
        return escaped(tag)
    (name,) = inputs or names
    if inputs or _HYPHENATED_NAME.fullmatch(name) or not _is_expression(name):
        return placeholder(name)
    return tag


def _keep_final_newline(source: str) -> str:
    """Jinja drops the last newline of a template, so it gets a second one."""
    return source + "\n" if source.endswith("\n") else source


def _is_expression(text: str) -> bool:
    try:
        Environment().parse("{{" + text + "}}")
    except (TemplateError, RecursionError):
        return False
    return True
