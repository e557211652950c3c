"""What a model makes of images and video. See docs/vision.md."""

from groupmesh.media.store import Shape
from groupmesh.vision.family import Family

__all__ = ["Family", "Shape"]
