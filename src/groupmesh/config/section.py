"""What every part of the config has in common."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from groupmesh.errors import suggest
from groupmesh.formats.text_files import WrittenFloat


class KeyProblem(ValueError):
    """A mistake in one key, named relative to the section whose check found it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class Section(BaseModel):
    # Every process imports every section, and most use few. Only the manual reads the docstrings.
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # A heading with nothing under it.
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise KeyProblem(str(key), f"unknown key. {suggest(str(key), cls.model_fields)}")
        return given


def first_problem(error: ValidationError) -> tuple[str, str]:
    """Returns the dotted key and a plain description of the first thing that is wrong."""
    detail = error.errors()[0]
    parts = [str(part) for part in detail["loc"] if not str(part).startswith("<")]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        parts.append(cause.key)
    if cause is not None:
        problem = str(cause)
    elif detail["type"] == "missing":
        problem = "is required"
    else:
        wanted = "should hold keys and values" if detail["type"] == "model_type" else detail["msg"]
        problem = f"{wanted.removeprefix('Input ')}, not {detail['input']!r:.80}"
    return ".".join(parts), problem


def checked_options(
    section: type[Section], options: dict[str, Any], info: ValidationInfo
) -> dict[str, Any]:
    """Validates the `options` of a built-in, and returns them with their defaults filled in."""
    try:
        return section.model_validate(options, context=info.context).model_dump()
    except ValidationError as error:
        key, problem = first_problem(error)
        raise KeyProblem(f"options.{key}", problem) from None


def check_name(key: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise KeyProblem(key, f"unknown name {name!r}. {suggest(name, known)}")


def absolute(path: str, info: ValidationInfo) -> str:
    """Resolves a path against the config file's folder. A stored config has no relative paths."""
    folder = (info.context or {}).get("folder", ".")
    return os.path.abspath(Path(folder, os.path.expanduser(path)))


def folder_or_hub_name(name: str, info: ValidationInfo) -> str:
    path = absolute(name, info)
    is_path = name.startswith((".", "/", "~")) or (info.context and os.path.isdir(path))
    return path if is_path else name


def _as_written(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return value.text
    return str(value) if type(value) is int else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def as_entries(given: Any) -> Any:
    """Returns a list of entries, in which a bare name becomes {name: ...}."""
    return [{"name": entry} if isinstance(entry, str) else entry for entry in as_list(given)]


Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_written)]
Url = Annotated[Text, Field(pattern=r"^https?://\S+$")]
FilePath = Annotated[Text, AfterValidator(absolute)]
ModelName = Annotated[Text, AfterValidator(folder_or_hub_name)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_boolean)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NotNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]


def in_file(name: str, info: ValidationInfo) -> str | None:
    """Returns `file.py:name` with the file's whole path, or None for any other form."""
    match = re.fullmatch(r"(.+\.py)(:\w+)", name)
    return absolute(match[1], info) + match[2] if match else None
