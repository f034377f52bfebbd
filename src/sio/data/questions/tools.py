"""Recognises tool definitions in any API's shape, and gives them the shape of Chat Completions."""

from collections.abc import Sequence
from typing import Any

from sio.data.questions.items import Items

_FUNCTION_FIELDS = {
    "name": "name",
    "description": "description",
    "parameters": "parameters",
    "input_schema": "parameters",  # Anthropic
    "inputSchema": "parameters",  # MCP
    "strict": "strict",
}
_SCHEMA_FIELDS = {"parameters", "input_schema", "inputSchema"}


def are_tools(lists: Sequence[Items | None]) -> bool:
    """Whether most items are tools. Some must have parameters, since anything can have a name."""
    values = [value for items in lists if items for value in items.values]
    tools = list(filter(is_tool, values))
    has_schema = any("function" in tool or tool.keys() & _SCHEMA_FIELDS for tool in tools)
    return has_schema and 2 * len(tools) > len(values)


def is_tool(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def as_tool(value: dict[str, Any]) -> dict[str, Any]:
    """Keeps a tool that has the right shape. Of any other, keeps the name, description and parameters.

    The rest, such as MCP's icons and annotations, is meant for a client and not for a model.
    """
    function = value.get("function", value)
    if "function" in value and function.keys().isdisjoint({"input_schema", "inputSchema"}):
        return value
    fields = {_FUNCTION_FIELDS[key]: field for key, field in function.items() if key in _FUNCTION_FIELDS}
    return {"type": "function", "function": fields}
