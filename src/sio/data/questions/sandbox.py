"""A Jinja sandbox that also limits a template's work, since a task file may come from anyone.

Each row has a budget of characters. Every value that a template makes is charged by its size, and every loop
pass or call by a fixed amount.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from sio.data.tables import cell_text

MAX_STEPS = 200_000
MAX_CHARACTERS = 20_000_000

_STEP_COST = MAX_CHARACTERS // MAX_STEPS
# A format field whose width has seven digits or more, or is itself computed.
_WIDE_FORMAT_FIELD = re.compile(r"\{[^{}]*:[^{}]{0,8}(\d{7}|\{)|%[^\s%]{0,40}?(\d{7}|\*)")
_budget: ContextVar[int] = ContextVar("budget", default=MAX_CHARACTERS)


def parse(source: str) -> nodes.Template:
    """Returns the template's syntax tree, with the charges added to it."""
    return _AddCharges().visit(_SANDBOX.parse(source)).set_environment(_SANDBOX)


def compile_template(source: str) -> Template:
    _budget.set(MAX_CHARACTERS)  # Jinja evaluates constant expressions while it compiles
    return _SANDBOX.from_string(parse(source))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    _budget.set(MAX_CHARACTERS)
    return "".join(map(_charge_for_value, template.generate(variables)))


def _charge(amount: int) -> None:
    _budget.set(_budget.get() - max(0, amount))
    if _budget.get() < 0:
        raise TemplateError(f"it is over the limit of {MAX_STEPS:,} steps or {MAX_CHARACTERS:,} characters")


def _charge_for_value(value: Any) -> Any:
    _charge(_size(value))
    return value


def _charge_for_loop(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        _charge(_STEP_COST)
        yield value


def _charge_before_call(name: str, subject: Any, *arguments: Any) -> None:
    """Some calls make far more than they are given, so they are charged before they can fill the memory."""
    numbers = [argument for argument in arguments if isinstance(argument, int)]
    lengths = [len(argument) for argument in arguments if isinstance(argument, str)]
    widest = max(numbers + lengths, default=0)
    _charge(_STEP_COST)
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"):
        _charge(widest)
    elif name == "replace" and isinstance(subject, str) and arguments:
        _charge(subject.count(str(arguments[0])) * widest)
    elif name in ("indent", "expandtabs") and isinstance(subject, str):
        _charge((subject.count("\n") + subject.count("\t") + 1) * widest)
    elif name in ("join", "wordwrap") and arguments:
        _charge(math.prod(len(value) for value in (subject, *arguments) if isinstance(value, Sized)))
    elif name == "tojson":
        _charge(widest * _size(subject))
    elif name.startswith("format") and isinstance(subject, str) and _WIDE_FORMAT_FIELD.search(subject):
        _charge(MAX_CHARACTERS)
    elif name == "round":
        _charge(max(map(abs, numbers), default=0) ** 2)


def _size(value: Any) -> int:
    if isinstance(value, list | tuple | dict):
        entries = value.values() if isinstance(value, dict) else value
        return sum(map(_size, entries)) + len(value)
    if isinstance(value, int):
        return value.bit_length()
    return len(value) if isinstance(value, Sized) else 1


def _charged_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    takes_context = hasattr(function, "jinja_pass_arg")

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        operands = args[1:] if takes_context else args
        _charge_before_call(name, *operands, *kwargs.values())
        return _charge_for_value(function(*args, **kwargs))

    return charged


class _Characters:
    """Text given by its code points. It is not a `str`, which would be trimmed as a cell is."""

    def __init__(self, code_points: Iterable[int]) -> None:
        self.text = "".join(map(chr, code_points))

    def __str__(self) -> str:
        return self.text


class _AddCharges(NodeTransformer):
    """Charges for what the sandbox's hooks never see: loops, `~`, and literal lists and dicts."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_charge_for_loop", [], [], None, None)
        builds_a_value = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        if builds_a_value and getattr(node, "ctx", "load") == "load":
            return nodes.Filter(node, "_charge_for_value", [], [], None, None)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            undefined=StrictUndefined,
            finalize=lambda value: _charge_for_value(cell_text(value)),
            optimized=False,
        )
        del self.globals["lipsum"]
        self.filters = {name: _charged_filter(name, function) for name, function in self.filters.items()}
        self.filters["_charge_for_value"] = _charge_for_value
        self.filters["_charge_for_loop"] = _charge_for_loop
        self.filters["characters"] = _Characters

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _charge_before_call("format", left)
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = _size(left) * right if operator == "**" else _size(left) + _size(right)
            _charge(bits**2 // _STEP_COST)  # multiplying long integers takes about quadratic time
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(repeated, Sized):
                _charge(count * _size(repeated))
        return _charge_for_value(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        _charge_before_call(getattr(function, "__name__", ""), subject, *args, *kwargs.values())
        return _charge_for_value(super().call(context, function, *args, **kwargs))


_SANDBOX = _Sandbox()
