"""A task's template: Jinja over a row's cells, in a sandbox, with a limit on its work."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from sio.data.tables import cell_text
from sio.support.errors import UserError

MAX_STEPS, MAX_CHARACTERS = 200_000, 20_000_000
"""For one row: the loop passes and calls, and the size of all that they make."""

_STEP = MAX_CHARACTERS // MAX_STEPS
_WIDE_FIELD = re.compile(r"\{[^{}]*:[^{}]{0,8}(\d{7}|\{)|%[^\s%]{0,40}?(\d{7}|\*)")
_left: ContextVar[int] = ContextVar("left", default=MAX_CHARACTERS)


def render(source: str, cells: Mapping[str, Any], place: str) -> str:
    template = _compiled(source)
    _left.set(MAX_CHARACTERS)
    try:
        return "".join(map(_paid, template.generate({"row": cells, **cells})))
    except Exception as error:  # a template can call most methods of a cell, and fail as they do
        raise UserError(
            f"The task's template failed on {place}: {error}. Its columns: {', '.join(cells)}."
        ) from None


@cache
def names_in(source: str) -> frozenset[str]:
    """Every column that the template may read."""
    _compiled(source)
    tree = _metered(source)
    names = meta.find_undeclared_variables(tree)
    if "row" in names:
        names |= {node.attr for node in tree.find_all(nodes.Getattr)}
        names |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return frozenset(names)


@cache
def _compiled(source: str) -> Template:
    _left.set(MAX_CHARACTERS)  # constants are worked out now
    try:
        return _SANDBOX.from_string(_metered(source))
    except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
        raise UserError(f"The task's template is not valid Jinja: {error}.") from None


def _metered(source: str) -> nodes.Template:
    return _Meter().visit(_SANDBOX.parse(source)).set_environment(_SANDBOX)


def _spend(amount: int) -> None:
    _left.set(_left.get() - max(0, amount))
    if _left.get() < 0:
        raise TemplateError(f"it is over the limit of {MAX_STEPS:,} steps or {MAX_CHARACTERS:,} characters")


def _paid(value: Any) -> Any:
    _spend(_size(value))
    return value


def _size(value: Any) -> int:
    if isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
        return sum(map(_size, inner)) + len(value)
    return value.bit_length() if isinstance(value, int) else len(value) if isinstance(value, Sized) else 1


def _passes(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        _spend(_STEP)
        yield value


def _foresee(name: str, subject: Any, *arguments: Any) -> None:
    """Pays beforehand for the calls that can make much more than they are given."""
    numbers = [n for n in arguments if isinstance(n, int)]
    widest = max([*numbers, *(len(text) for text in arguments if isinstance(text, str))], default=0)
    _spend(_STEP)
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"):
        _spend(widest)
    elif name == "replace" and isinstance(subject, str) and arguments:
        _spend(subject.count(str(arguments[0])) * widest)
    elif name in ("indent", "expandtabs") and isinstance(subject, str):
        _spend((subject.count("\n") + subject.count("\t") + 1) * widest)
    elif name in ("join", "wordwrap") and arguments:
        sizes = [len(own) for own in (subject, *arguments) if isinstance(own, Sized)]
        _spend(math.prod(sizes))
    elif name == "tojson":
        _spend(widest * _size(subject))
    elif name.startswith("format") and isinstance(subject, str) and _WIDE_FIELD.search(subject):
        _spend(MAX_CHARACTERS)
    elif name == "round":
        _spend(max(map(abs, numbers), default=0) ** 2)


class _Characters:
    """Text by its code points. It is no `str`, which would be trimmed as a cell is."""

    def __init__(self, codes: Iterable[int]) -> None:
        self.text = "".join(map(chr, codes))

    def __str__(self) -> str:
        return self.text


class _Meter(NodeTransformer):
    """Charges for each pass of a loop, and for what the sandbox's own hooks never see."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_passes", [], [], None, None)
        grows = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        if grows and getattr(node, "ctx", "load") == "load":
            return nodes.Filter(node, "_paid", [], [], None, None)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            undefined=StrictUndefined, finalize=lambda value: _paid(cell_text(value)), optimized=False
        )
        del self.globals["lipsum"]
        self.filters = {name: _charged(name, own) for name, own in self.filters.items()}
        self.filters |= {"_paid": _paid, "_passes": _passes, "characters": _Characters}

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _foresee("format", left)
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            _spend((_size(left) * right if operator == "**" else _size(left) + _size(right)) ** 2 // _STEP)
        elif operator == "*":
            count, other = (left, right) if isinstance(left, int) else (right, left)
            _spend(count * _size(other) if isinstance(count, int) and isinstance(other, Sized) else 0)
        return _paid(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        _foresee(getattr(function, "__name__", ""), owner, *args, *kwargs.values())
        return _paid(super().call(context, function, *args, **kwargs))


def _charged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        _foresee(name, *args[hasattr(function, "jinja_pass_arg") :], *kwargs.values())
        return _paid(function(*args, **kwargs))

    return charged


_SANDBOX = _Sandbox()
