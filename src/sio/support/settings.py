"""This module defines the base class of all settings, and reads settings from TOML and from flags."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sio.support.errors import UserError
from sio.support.files import check_size, read_text, user_path

_MAX_DIFFERENCES_SHOWN = 4


class Settings(BaseModel):
    """A group of settings, which cannot be changed once it is made. Unknown keys and NaN are refused."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates `values`, and raises a `UserError` that names each wrong setting."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(" ".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def of(cls, **values: object) -> Self:
        """Like `parse`, from keywords. None leaves a setting at its default."""
        return cls.parse(without_none(**values))

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with these changes. A nested group keeps the keys that are not changed."""
        return self.parse(merge(self.model_dump(), changes))

    @classmethod
    def _explain(cls, error: Mapping[str, Any]) -> str:
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            keys = cls._dotted_keys()
            in_another_group = [known for known in keys if known.endswith(f".{key}")]
            suggestions = in_another_group or difflib.get_close_matches(key, keys, n=1)
            hint = f" Did you mean '{suggestions[0]}'?" if suggestions else ""
            return f"Unknown setting '{key}'.{hint}"
        message = error["msg"].removeprefix("Value error, ").removesuffix(".")
        return f"Setting '{key}': {message}." if key else f"{message}."

    @classmethod
    def _dotted_keys(cls) -> list[str]:
        keys = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings):
                keys += [f"{name}.{key}" for key in field.default._dotted_keys()]
        return keys


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges nested mappings key by key. Where two layers set the same key, the later one wins."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_are_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_are_tables else value
    return merged


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Describes the first few settings that differ. Returns "" if none does."""
    before = dict(_flatten(old))
    after = dict(_flatten(new))
    changes = [
        f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return "; ".join(changes[:_MAX_DIFFERENCES_SHOWN])


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under its dotted key. A list of tables is keyed by position."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def without_none(**values: Any) -> dict[str, Any]:
    """Returns the keyword arguments that are not None."""
    return {key: value for key, value in values.items() if value is not None}


def find_toml(name: str | Path, shipped: Path, what: str) -> Path:
    """Returns the user's file, or else the one of that name in `shipped`. An error calls it a `what`."""
    for path in (user_path(name), shipped / f"{name}.toml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob("*.toml")))
    raise UserError(f"No {what} '{name}'. Give a TOML file, or one of: {names}.")


def read_toml(path: Path) -> dict[str, Any]:
    if path.is_file():
        check_size(path)
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def read_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Reads assignments such as `optimizer.epochs=2`. A value is TOML, and a bare word is text."""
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


def unflatten_keys(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"optimizer.epochs": 2}` into `{"optimizer": {"epochs": 2}}`."""
    layers = []
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(value)
    return merge(*layers)
