"""The base class of engines. See docs/engines.md."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from pathlib import Path

from groupmesh.v1.engines_pb2 import EngineStatus
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.types_pb2 import PolicyVersion

__all__ = ["Engine", "WeightsLost"]


class WeightsLost(Exception):
    """Raise it from `generate`, before any token, to have the weights loaded again."""


class Engine(ABC):
    """Requests reach it checked, and with their weights loaded. Its methods must not block."""

    #: Set it if the engine takes fewer tokens than the model's config.json says.
    context_length: int | None = None
    #: Those of `top_k`, `top_logprobs` and `prompt_logprobs` that it implements. A request that
    #: sets another is refused. Without `grammar` among them, it samples freely.
    features: frozenset[str] = frozenset()

    def __init__(self, model: Path) -> None:
        """It is also given `engine.options`, by keyword."""
        self.model = model

    async def start(self) -> None:  # noqa: B027 (optional, as are the others)
        """Loads the base model."""

    @abstractmethod
    async def load(self, policy: PolicyVersion, folder: Path) -> None:
        """Adds an adapter, while requests run.

        Or replaces all weights, while none does, and forgets any cache. For a policy with no `uri`,
        `folder` is the base model's.
        """

    async def unload(self, policy: PolicyVersion) -> None:  # noqa: B027
        """May drop an adapter, which no request is using."""

    @abstractmethod
    def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        """Samples as generation.proto says. The last response has a finish reason."""

    async def status(self) -> EngineStatus:
        """Reports `waiting`, `cache_use` and `cache_bytes` where known, and raises if it is
        broken."""
        return EngineStatus()

    async def sleep(self) -> None:  # noqa: B027
        """Gives memory back. No request is running."""

    async def wake(self) -> None:  # noqa: B027
        """Undoes `sleep`, and keeps the same weights."""

    async def close(self) -> None:  # noqa: B027
        """Cleans up, as the process is about to end."""
