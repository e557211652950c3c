"""The `external` section, for agents that talk to the HTTP endpoint."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from groupmesh.config.section import Count, FilePath, Positive, Section, Text, as_list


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
    """What to do when a request names its own `temperature`, `top_p`, `top_k` or `seed`."""
    untrained_models: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)
    """A request with one of these as its `model`, such as a judge's, is not trained on."""
    anthropic: bool | None = None
    """Whether the command's Anthropic clients are pointed at the endpoint. Unset: unless the
    worker has a key or an address of its own for them."""
