"""A tool's JSON Schema. Its patterns are JavaScript's, which Python's `re` cannot all read."""

from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry

from groupmesh.errors import UserError
from groupmesh.tools.tool import ToolSpec

_FORMATS = FormatChecker(())


@_FORMATS.checks("regex", raises=regex.error)
def _is_pattern(value: object) -> bool:
    return not isinstance(value, str) or bool(regex.compile(value))


def _match(validator: Any, pattern: str, value: object, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def validator_of(spec: ToolSpec) -> Any:
    draft: Any = validator_for(spec.parameters, Draft202012Validator)
    try:
        draft.check_schema(spec.parameters, format_checker=_FORMATS)
    except SchemaError as error:
        raise UserError(f"tools: the schema of {spec.name}: {error.message}") from None
    # With an empty registry, a reference to a URL is never fetched.
    return extend(draft, {"pattern": _match})(spec.parameters, registry=Registry())
