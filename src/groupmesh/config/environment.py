"""The `environment` key."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from groupmesh.config.section import FilePath, Positive, Section, Text, checked_options, in_file
from groupmesh.errors import suggest


class TextArenaOptions(Section):
    game: Text
    """A game for one player, such as `GuessTheNumber-v0`. A row's `game` overrides it."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the game. A row's `settings` are added to them."""


class OpenEnvOptions(Section):
    url: Annotated[Text, Field(pattern=r"^(http|ws)s?://\S+$")]
    """The server's address, without `/ws`."""
    action_key: Text | None = None
    """The action's field that takes the reply. Unset: its only field, if that is text. Otherwise
    the model writes the whole action, under the server's schema."""
    observation_key: Text | None = None
    """The observation's field that the model sees. Unset: its only field, or else all as JSON."""
    reset: dict[str, Any] = Field(default_factory=dict)
    """Arguments for `reset`, beside the row's `seed`."""


class VerifiersOptions(Section):
    taskset: Text
    """The id of an installed taskset."""
    python: FilePath
    """The Python of the virtual environment that has `verifiers`, `uv` and the taskset."""
    env: dict[str, Any] = Field(default_factory=dict)
    """The rest of verifiers' `[env]` block, such as `agent.harness` and `agent.runtime`."""


BUILT_IN: dict[str, type[Section]] = {
    "textarena": TextArenaOptions,
    "openenv": OpenEnvOptions,
    "verifiers": VerifiersOptions,
}


class Environment(Section):
    name: Text
    """`file.py:Class`, `textarena`, `openenv` or `verifiers`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """A built-in's options, or the class's constructor parameters."""
    timeout: Positive = 60.0
    """Seconds for one `reset` or `step`. An environment that takes longer is ended."""
    parallel: Annotated[int, Field(ge=1, le=4096)] = 64
    """Episodes that one worker plays at once. Each has a process, or a session of a server."""

    @model_validator(mode="after")
    def _resolve(self, info: ValidationInfo) -> Self:
        if self.name in BUILT_IN:
            self.options = checked_options(BUILT_IN[self.name], self.options, info)
        elif own := in_file(self.name, info):
            self.name = own
        else:
            advice = f"{suggest(self.name, BUILT_IN)}, or file.py:Class"
            raise ValueError(f"unknown environment {self.name!r}. {advice}")
        return self


EnvironmentOrName = Annotated[
    Environment | None,
    BeforeValidator(lambda given: {"name": given} if isinstance(given, str) else given),
]
