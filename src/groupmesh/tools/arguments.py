"""Reads a tool's parameters for `qwen_xml`, in which only the schema tells text from JSON."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from groupmesh.formats.json_text import strict_json
from groupmesh.tools.parsing import ToolCall

_MAX_DEPTH = 4


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    function: dict[str, Any] = tool.get("function", tool)
    return function


def properties_of(parameters: Any) -> dict[str, Any]:
    found = parameters.get("properties") if isinstance(parameters, dict) else None
    return found if isinstance(found, dict) else {}


def alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """Returns the schemas of which a value must fit one, with references followed."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return [{}]
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        options = [target]
    elif isinstance(schema.get("type"), list):
        options = [schema | {"type": name} for name in schema["type"]]
    if not isinstance(options, list):
        return [schema]
    return [found for option in options[:16] for found in alternatives(option, root, depth + 1)]


def takes_text(schema: dict[str, Any]) -> bool:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return any(isinstance(value, str) for value in values)
    return bool(schema.get("type", "string") == "string")


def typed(call: ToolCall, tools: Sequence[Any]) -> ToolCall:
    """Reads as JSON each value whose parameter takes no text, and `null` where it is allowed."""
    offered = (f for f in map(function_of, tools) if f.get("name") == call.name)
    parameters = next(offered, {}).get("parameters") or {}
    arguments = dict(call.arguments)
    for key, schema in properties_of(parameters).items():
        if isinstance(text := arguments.get(key), str):
            options = alternatives(schema, parameters)
            is_null = text == "null" and any(option.get("type") == "null" for option in options)
            if is_null or not any(map(takes_text, options)):
                with suppress(ValueError):
                    arguments[key] = strict_json(text)
    return ToolCall(call.name, arguments)
