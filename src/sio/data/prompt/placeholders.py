"""A last user message as a Jinja template that changes nothing but its placeholders."""

import json
import re
from collections.abc import Sequence

from jinja2 import Environment, TemplateError

from sio.support.errors import UserError

_TAG = re.compile(
    r"(\{%-? *raw *-?%\}.*?\{%-? *endraw *-?%\}|\{\{(?!\{)[^{}]*\}\}|\{%-?\s*[a-z][^%]*%\}|\{#[^#]*#\})", re.S
)
_COLUMN = re.compile(r"\w[\w ./#-]*")
_EATEN = re.compile(r"\{(?=[{%#\r]|\Z)|\r\n?")


def names_in_braces(text: str) -> list[str]:
    """What stands in each `{{ }}` that is a placeholder. `{{"label": 1}}` is text."""
    inner = (tag[2:-2].strip() for tag in _TAG.findall(text) if tag.startswith("{{"))
    return [name for name in inner if _COLUMN.fullmatch(name) or _is_expression(name)]


def as_jinja(text: str, inputs: Sequence[str] = ()) -> str:
    """With `inputs`, its one placeholder stands for that column, whatever it is called."""
    if inputs and not len(inputs) == len(set(names_in_braces(text))) == 1:
        raise UserError("The prompt's last user message names its own columns. Leave --input out.")

    def converted(tag: str) -> str:
        if not tag.startswith("{{"):
            return tag
        if not (names := names_in_braces(tag)):
            return escaped(tag)
        (name,) = inputs or names
        hyphenated = re.fullmatch(r"\w+([-/]\w+)+", name)
        return placeholder(name) if inputs or hyphenated or not _is_expression(name) else tag

    source = "".join(converted(own) if n % 2 else escaped(own) for n, own in enumerate(_TAG.split(text)))
    return source + "\n" * source.endswith("\n")  # Jinja drops the last


def placeholder(column: str) -> str:
    plain = column.isidentifier() and column.lower() not in ("row", "self", "true", "false", "none", "not")
    return f"{{{{ {column if plain else f'row[{json.dumps(column, ensure_ascii=False)}]'} }}}}"


def escaped(text: str) -> str:
    """Jinja would take some braces for tags, and change line ends."""
    return _EATEN.sub(lambda own: f"{{{{ {list(map(ord, own[0]))} | characters }}}}", text)


def _is_expression(text: str) -> bool:
    try:
        Environment().parse(f"{{{{{text}}}}}")
    except (TemplateError, RecursionError):
        return False
    return True
