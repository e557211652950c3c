"""What the APIs' requests have in common. What cannot be honoured is refused by name."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

import grpc
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from groupmesh.config.algorithm import MAX_TOP_LOGPROBS
from groupmesh.formats.json_text import strict_json
from groupmesh.media.intake import Intake, kind_of, text_of
from groupmesh.server.statuses import Refusal
from groupmesh.tools import ToolCall, dialect

Json = dict[str, Any]
_MOST_VALUES = 2**19


def bad(parameter: str, problem: str) -> Refusal:
    return Refusal(grpc.StatusCode.INVALID_ARGUMENT, f"{parameter:.100}: {problem}")


def out_of_room(reason: str) -> Refusal:
    return Refusal(grpc.StatusCode.OUT_OF_RANGE, f"messages: {reason}")


def read_body(body: bytes) -> Json:
    # Each value takes far more memory and time than its two bytes.
    if len(body) > _MOST_VALUES and sum(map(body.count, b",[{")) > _MOST_VALUES:
        raise bad("body", f"has more than {_MOST_VALUES:,} commas and brackets")
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise bad("body", f"is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise bad("body", "must be a JSON object")
    return given


def text_as(wrap: Callable[[str], Any]) -> BeforeValidator:
    """Lets a string stand for the longer form of a value."""
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value)


def _whole_characters(value: Any) -> Any:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_whole_characters)]
Parts = Annotated[list[Any], text_as(lambda text: [text])]
MaxTokens = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=1024)]],
    Field(max_length=16),
    text_as(lambda text: [text]),
]


class Part(BaseModel):
    """Is a part of a request. Clients send back what they were given, so it may have more keys."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Body(Part):
    #: These keys change nothing in a reply.
    ignored: ClassVar[tuple[str, ...]] = ()
    #: These are taken only with these values.
    only: ClassVar[dict[str, list[Any]]] = {}

    model: Text = ""
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None

    @classmethod
    def read(cls, given: Json) -> Self:
        known = {*cls.model_fields, *cls.ignored, *cls.only}
        for key, value in given.items():
            if value is not None and key not in known:
                raise bad(key, "is not supported. Leave it out")
            if key in cls.only and value not in (None, *cls.only[key]):
                raise bad(key, f"only {' or '.join(map(json.dumps, cls.only[key]))} is supported")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise bad(".".join(map(str, first["loc"])), first["msg"]) from None

    def sampling(self) -> Json:
        named = {key: getattr(self, key, None) for key in ("temperature", "top_p", "top_k", "seed")}
        return {key: value for key, value in named.items() if value is not None}


def content_text(where: str, parts: list[Any], intake: Intake | None) -> str:
    """Joins a message's parts. With an intake, it stores the images, which takes time."""
    if not intake and any(map(kind_of, parts)):
        raise bad(where, "only text parts, except in a vision model's episode")
    try:
        return text_of(parts, intake).encode(errors="replace").decode()
    except ValueError as error:
        raise bad(where, str(error)) from None


def call_entry(where: str, identifier: str | None, name: str, arguments: Any) -> Json:
    """Builds an item of a message's `tool_calls`, as chat templates take it."""
    try:
        value = strict_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise bad(where, f"arguments: {error}") from None
    return dialect.call_entry(ToolCall(name, value), identifier)


def function_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    function = {key: value for key, value in function.items() if value not in ("", None)}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
