"""The parts of a request that OpenAI's two APIs share. Responses has them one level less deep."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from groupmesh.agents import ToolChoice
from groupmesh_services.server.apis.reading import Json, Part, Text, bad, text_as

# They are about the caller's own records, or hints that a model here has no setting for.
IGNORED = (
    "user",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
)
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


class _Flattened(Part):
    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        inner = given.get(str(given.get("type"))) if isinstance(given, dict) else None
        return inner | {"type": given["type"]} if isinstance(inner, dict) else given


class Named(_Flattened):
    type: Literal["function"]
    name: Text


class _Choice(_Flattened):
    type: Literal["auto", "none", "required", "function", "allowed_tools"] = "auto"
    name: Text = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[Named] = Field(default_factory=list)

    def of(self, tools: list[Json], parallel: bool) -> tuple[list[Json], ToolChoice]:
        """Returns the tools that the model is shown, and what it may do with them."""
        if self.type == "none":
            return [], ToolChoice()
        if self.type == "function":
            return tools, ToolChoice(True, (self.name,), parallel=False)
        names = tuple(tool.name for tool in self.tools)
        return tools, ToolChoice("required" in (self.type, self.mode), names, parallel)


Choice = Annotated[_Choice, text_as(lambda word: {"type": word}), Field(default_factory=_Choice)]


class Format(_Flattened):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")

    def constraint(self, where: str) -> Json | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise bad(where, "json_schema needs a `schema`")
        return {"text": None, "json_object": {"type": "object"}}.get(self.type, self.schema_)
