"""The JSON schemas that bind plans, reflections and evaluations, so that they always parse."""

import json
from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]
# A weak model may not end a text by itself, and then the reply would be cut off.
_ANALYSIS_CHARACTERS, _LABEL_CHARACTERS = 300, 120
_ID = {"type": "string", "pattern": "^[A-Za-z0-9_-]{1,16}$"}
_OUTPUT = {"type": "string", "pattern": r"^\$\{[A-Za-z0-9_-]{1,16}\}$"}
_DEFINITIONS = ("$defs", "definitions")


def _object(optional: tuple[str, ...] = (), /, **properties: Any) -> Schema:
    required = [key for key in properties if key not in optional]
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _text(characters: int) -> Schema:
    return {"type": "string", "maxLength": characters}


def _parameters(tools: Mapping[str, Any], is_loose: bool) -> tuple[dict[str, Schema], Schema]:
    """Returns a reference to each tool's parameters, and the definitions behind them. Any value
    may be a step's output. With `is_loose` only the parameters' names are bound."""
    references, definitions = {}, {}
    for number, (name, tool) in enumerate(tools.items()):
        place = f"#/$defs/t{number}"
        given = json.loads(
            json.dumps(tool["parameters"]).replace('"$ref": "#', f'"$ref": "{place}')
        )
        properties = {
            key: {} if is_loose else {"anyOf": [value, _OUTPUT]}
            for key, value in given.get("properties", {}).items()
        }
        kept = () if is_loose else _DEFINITIONS
        definitions[f"t{number}"] = {key: given[key] for key in kept if key in given} | {
            "type": "object",
            "properties": properties,
            "required": [key for key in given.get("required", ()) if key in properties],
            "additionalProperties": bool(
                given.get("additionalProperties", "properties" not in given)
            ),
        }
        references[name] = {"$ref": place}
    return references, {"$defs": definitions}


def plan(tools: Mapping[str, Any], max_steps: int, is_loose: bool = False) -> Schema:
    references, definitions = _parameters(tools, is_loose)
    steps = [
        _object(
            ("name", "description", "dependencies"),
            id=_ID,
            name=_text(_LABEL_CHARACTERS),
            description=_text(_LABEL_CHARACTERS),
            tool={"const": name},
            parameters=parameters,
            dependencies={"type": "array", "items": _ID, "maxItems": max_steps},
        )
        for name, parameters in references.items()
    ]
    listed = {"type": "array", "items": {"anyOf": steps}, "minItems": 1, "maxItems": max_steps}
    selected = {"type": "array", "items": {"enum": list(tools)}, "maxItems": len(tools)}
    return _object(("tools",), steps=listed, tools=selected) | definitions


def reflection(tools: Mapping[str, Any], is_loose: bool = False) -> Schema:
    references, definitions = _parameters(tools, is_loose)
    analysis = _text(_ANALYSIS_CHARACTERS)
    retries = [
        _object(
            analysis=analysis,
            suggested_action={"const": "retry"},
            tool={"const": name},
            parameters=parameters,
        )
        for name, parameters in references.items()
    ]
    ending = _object(analysis=analysis, suggested_action={"enum": ["replan", "stop"]})
    return {"type": "object", "anyOf": [*retries, ending]} | definitions


EVALUATION = _object(
    answer={"type": "string"}, score={"type": "number", "minimum": 0, "maximum": 1}
)
