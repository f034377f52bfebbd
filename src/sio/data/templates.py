"""A task's template: Jinja over a row's cells, in a sandbox."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sio.data.tables import cell_text
from sio.support.errors import UserError

_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=cell_text)


def render(source: str, cells: Mapping[str, Any], place: str) -> str:
    template = _compiled(source)
    try:
        return template.render({"row": cells, **cells}).strip()
    except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"The task's template failed on {place}: {error}. Its columns: {', '.join(cells)}."
        ) from None


@cache
def names_in(source: str) -> frozenset[str]:
    """Every column that the template may read."""
    _compiled(source)
    tree = _JINJA.parse(source)
    names = meta.find_undeclared_variables(tree)
    if "row" in names:
        names |= {node.attr for node in tree.find_all(nodes.Getattr)}
        names |= {node.value for node in tree.find_all(nodes.Const)}
    return frozenset(names)


@cache
def _compiled(source: str) -> Template:
    try:
        return _JINJA.from_string(source)
    except TemplateError as error:
        raise UserError(f"The task's template is not valid Jinja: {error}.") from None
