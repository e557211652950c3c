"""The `external` section, for agents that talk to the OpenAI-compatible endpoint."""

from typing import Literal

from pydantic import Field

from groupmesh.config.section import Count, FilePath, Positive, Section, Text


class External(Section):
    command: list[Text] = Field(default_factory=list)
    """What the `command` agent runs for each episode. `python` is the one that runs groupmesh."""
    folder: FilePath = Field(default=".", validate_default=True)
    """Where it runs."""
    parallel: Count = 32
    """Commands that one worker runs at once."""
    idle_seconds: Positive = 300.0
    """An episode with no request for this long is abandoned, and sampled again."""
    sampling: Literal["refuse", "override"] = "refuse"
    """What to do when a request names its own `temperature`, `top_p` or `seed`."""
