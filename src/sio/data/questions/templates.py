"""Renders a task's template, which is Jinja over a row's cells, and finds out what it reads."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import Template, TemplateError, meta, nodes

from sio.data.questions import sandbox
from sio.support.errors import UserError


def render(source: str, cells: Mapping[str, Any], place: str) -> str:
    """Renders the template for one row. `place` names the row in an error."""
    template = _compile(source)
    try:
        return sandbox.render(template, {"row": cells, **cells})
    except Exception as error:  # a template can call most methods of a cell, and fail as they do
        raise UserError(
            f"The task's template failed on {place}: {error}. Its columns: {', '.join(cells)}."
        ) from None


@cache
def names_in(source: str) -> frozenset[str]:
    """Returns the name of every column that the template may read."""
    tree = _parse(source)
    names = meta.find_undeclared_variables(tree)
    if "row" in names:
        names |= _attributes_and_strings(tree)
    return frozenset(names)


@cache
def fields_in(source: str) -> frozenset[str]:
    """Returns the name of every field of an item that the template may ask for. Its prose asks for none."""
    names = _attributes_and_strings(_parse(source))
    words = {word for name in names for word in re.findall(r"\w+", name)}  # as in "metadata.score"
    return frozenset(names | words)


@cache
def names_only_printed(source: str) -> frozenset[str]:
    """Returns the names that the template uses only as a plain `{{ name }}`."""
    tree = _parse(source)
    uses = Counter(node.name for node in tree.find_all(nodes.Name))
    printed: Counter[str] = Counter()
    for output in tree.find_all(nodes.Output):
        printed.update(node.name for node in output.nodes if isinstance(node, nodes.Name))
    return frozenset(name for name in printed if printed[name] == uses[name])


def _attributes_and_strings(tree: nodes.Template) -> set[str]:
    attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
    return attributes | {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}


def _parse(source: str) -> nodes.Template:
    _compile(source)  # it explains any error
    return sandbox.parse(source)


@cache
def _compile(source: str) -> Template:
    try:
        return sandbox.compile_template(source)
    except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
        raise UserError(f"The task's template is not valid Jinja: {error}.") from None
