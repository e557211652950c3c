"""The `tools` and `tool_calls` keys."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from groupmesh.config.section import (
    Count,
    FilePath,
    KeyProblem,
    Positive,
    Section,
    Text,
    absolute,
    as_list,
    checked_options,
)
from groupmesh.errors import suggest


class CalculatorOptions(Section):
    pass


class PythonOptions(Section):
    seconds: Positive = 10.0
    """How long one program may run."""
    memory_mb: Count = 512
    """The address space of each of its processes."""


class McpOptions(Section):
    command: list[Text] = Field(default_factory=list)
    """A program and its arguments, for a server that speaks over stdio."""
    folder: FilePath = Field(default=".", validate_default=True)
    """Where the command runs."""
    env: dict[str, Text] = Field(default_factory=dict)
    """Variables for the command. `$NAME` is read from the worker's own, which keeps secrets out
    of the run's files."""
    url: Text | None = None
    """A server that speaks streamable HTTP."""
    headers: dict[str, Text] = Field(default_factory=dict)
    """Sent to the URL. `$NAME` works here too."""
    only: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)
    """The tools to offer. Unset: all."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise KeyProblem("command", "or `url` is required, and not both")
        if self.env if self.url else self.headers:
            raise KeyProblem("env" if self.url else "headers", "would be ignored")
        return self


BUILT_IN: dict[str, type[Section]] = {
    "calculator": CalculatorOptions,
    "python": PythonOptions,
    "mcp": McpOptions,
}
_FILE = re.compile(r"(?P<file>.+\.(?:py|ya?ml))(?P<member>(?<=\.py):\w+)?")


class ToolEntry(Section):
    name: Text
    """A built-in tool, `file.py:function`, `file.py:Class`, `file.py` for all of its public
    functions, or verl's `tools.yaml`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """A built-in's options, a class's constructor parameters, or fixed arguments of a function."""
    blocking: bool = False
    """Give each call of an `async` tool its own thread, if it blocks in spite of being `async`."""

    @model_validator(mode="after")
    def _resolve(self, info: ValidationInfo) -> Self:
        if self.name in BUILT_IN:
            self.options = checked_options(BUILT_IN[self.name], self.options, info)
        elif match := _FILE.fullmatch(self.name):
            self.name = absolute(match["file"], info) + (match["member"] or "")
            if self.options and not match["file"].endswith(".py"):
                raise KeyProblem("options", "would be ignored. Put them in the YAML file")
        else:
            advice = suggest(self.name, BUILT_IN)
            raise ValueError(f"unknown tool {self.name!r}. {advice}, or file.py:name")
        return self


class ExampleMessage(Section):
    role: Literal["user", "assistant", "tool"]
    content: Text


class ToolCalls(Section):
    format: Literal["auto", "hermes", "llama_json", "qwen_xml"] = "auto"
    """How the model writes a call. `auto` is the one that the chat template uses."""
    prompted: bool = False
    """Describe the tools in the system prompt, even if the chat template supports tools."""
    timeout: Positive = 30.0
    """Seconds for one call."""
    max_output: Count = 4000
    """Characters of a tool's output that the model sees. The middle is left out."""
    max_parallel: Count = 16
    """Calls that one reply may make. Each further one is answered with an error."""
    examples: list[ExampleMessage] = Field(default_factory=list)
    """Worked examples: messages with a `role` and `content`, which the `tool` agent puts after
    the system prompt."""
