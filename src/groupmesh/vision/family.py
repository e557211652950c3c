"""The adapter for one family of models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupmesh.media.store import Shape


class Family(ABC):
    """Only `encode` may import torch. `max_pixels` is None for the model's own limit.

    Raise ValueError for a shape that the model cannot take.
    """

    #: The token that the chat template writes for a part of each kind, `image` or `video`.
    placeholders: dict[str, str]
    #: Of the rotary positions. With more than one, define `positions`.
    axes: int = 1

    def __init__(self, folder: Path) -> None:
        """The model's folder, which may hold no weights."""
        self.folder = folder

    @abstractmethod
    def expand(self, shape: Shape, max_pixels: int | None) -> str:
        """The text that replaces the placeholder. It repeats it once for each row of `encode`."""

    @abstractmethod
    def encode(self, model: Any, frames: list[Any], shape: Shape, max_pixels: int | None) -> Any:
        """A tensor of [placeholders, hidden size], from RGB Pillow images."""

    def processor_options(self, max_pixels: int | None) -> dict[str, Any]:
        """With which the model's own processor, in vLLM, sizes an image as `expand` does."""
        return {}

    def positions(self, shape: Shape, max_pixels: int | None) -> Sequence[Sequence[int]] | None:
        """Each placeholder's position on each axis, from 0. None counts on as text does."""
        return None
