"""How a model is shown images and video."""

from typing import Annotated, Self

from pydantic import Field, ValidationInfo, model_validator

from groupmesh.config.section import Count, KeyProblem, Positive, Section, Text, absolute


class Vision(Section):
    max_pixels: Annotated[Count, Field(ge=1024)] | None = None
    """Larger images and frames are scaled down, which saves tokens. Unset: the model's own limit,
    and 524,288 for a frame."""
    video_fps: Annotated[Positive, Field(le=1000)] = 2.0
    """Frames taken from each second of a video."""
    video_frames: Annotated[Count, Field(le=1024)] = 16
    """The most frames of one video. A longer one is sampled evenly."""
    train_tower: bool = False
    """Train the vision tower and its projection too."""
    family: Text | None = None
    """Your own adapter, as `file.py:Class` or `module:Class`. Unset: by the model's type."""

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        source, colon, name = (self.family or ":").rpartition(":")
        if not colon:
            raise KeyProblem("family", "must be file.py:Class or module:Class")
        if source.endswith(".py"):
            self.family = f"{absolute(source, info)}:{name}"
        return self
