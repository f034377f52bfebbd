"""The base of every group of settings, and the TOML files that hold them."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sio.support.errors import UserError
from sio.support.files import read_text, user_path


class Settings(BaseModel):
    """Immutable and bounded. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(" ".join(cls._explain(problem) for problem in error.errors())) from None

    @classmethod
    def of(cls, **values: object) -> Self:
        """From keywords, where None leaves a setting at its default."""
        return cls.parse(given(**values))

    def replace(self, **changes: Any) -> Self:
        return self.parse(merge(self.model_dump(), changes))

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            near = [known for known in cls._keys() if known.endswith(f".{key}")]
            near = near or difflib.get_close_matches(key, cls._keys(), n=1)
            return f"Unknown setting '{key}'." + (f" Did you mean '{near[0]}'?" if near else "")
        message = problem["msg"].removeprefix("Value error, ").removesuffix(".")
        return f"Setting '{key}': {message}." if key else f"{message}."

    @classmethod
    def _keys(cls) -> list[str]:
        keys = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings):
                keys += [f"{name}.{key}" for key in field.default._keys()]
        return keys


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, table by table."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if nested else value
    return merged


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The first few settings that differ, in words. Empty if none does."""
    was, now = dict(_leaves(old)), dict(_leaves(new))
    keys = [key for key in was | now if was.get(key) != now.get(key)]
    return "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in keys[:4])


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def given(**values: Any) -> dict[str, Any]:
    """The arguments that the caller did not leave out."""
    return {key: value for key, value in values.items() if value is not None}


def find_toml(name: str | Path, shipped: Path, what: str) -> Path:
    """A user's file, or the shipped one of that name."""
    for path in (user_path(name), shipped / f"{name}.toml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob("*.toml")))
    raise UserError(f"No {what} '{name}'. Give a TOML file, or one of: {names}.")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def read_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """`optimizer.epochs=2` as a key and a value. Values are TOML, and a bare word is text."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"A setting is KEY=VALUE, such as optimizer.epochs=2, not '{assignment}'.")
        try:
            values[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key.strip()] = text.strip()
    return values


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    layers = []
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(value)
    return merge(*layers)
