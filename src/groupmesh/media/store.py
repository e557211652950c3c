"""A folder in which each image and video is stored once, named by its digest.

An image is kept as it came. A video is kept as one PNG of its sampled frames, from top to bottom,
so that every reader sees the same frames and none has to decode video.
"""

import hashlib
import io
import json
import secrets
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groupmesh.config.vision import Vision
from groupmesh.formats import object_store
from groupmesh.formats.storage import commit
from groupmesh.media import decoding
from groupmesh.media.marks import DIGEST, Mark

_FRAME_PIXELS = 2**19
_TURNED = (5, 6, 7, 8)  # EXIF orientations that swap the sides.
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class Shape:
    width: int
    height: int
    frames: int = 1
    #: The rate of the frames that were kept. None for an image.
    fps: float | None = None


class MediaStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add_image(self, image: Any) -> Mark:
        """Stores an image, given as a file's bytes or a Pillow image, and returns its mark."""
        if not isinstance(image, bytes):
            shown = _shown(image)
            return self._add(Mark("image", _digest(shown)), lambda: as_png(shown))

        def checked() -> bytes:
            decoding.as_shown(decoding.open_image(io.BytesIO(image)))
            return image

        return self._add(Mark("image", _digest(image)), checked)

    def add_video(self, video: bytes | Sequence[Any], settings: Vision) -> Mark:
        """Stores a video, given as a file's bytes or as frames at `video_fps`. Returns its mark."""
        fps, most = settings.video_fps, settings.video_frames
        pixels = min(settings.max_pixels or _FRAME_PIXELS, decoding.MAX_PIXELS // most)
        sources = [video] if isinstance(video, bytes) else video

        def sampled() -> bytes:
            if isinstance(video, bytes):
                return _strip(*decoding.video_frames(video, fps, most, pixels))
            count = min(len(video), most)
            chosen = (video[len(video) * index // count] for index in range(count))
            opened = (
                decoding.open_image(io.BytesIO(f)) if isinstance(f, bytes) else f for f in chosen
            )
            frames = [decoding.within(decoding.as_shown(frame), pixels) for frame in opened]
            return _strip(frames, fps * count / len(video))

        digests = (_digest(s if isinstance(s, bytes) else _shown(s)) for s in sources)
        described = json.dumps([*digests, isinstance(video, bytes), fps, most, pixels])
        return self._add(Mark("video", _digest(described.encode())), sampled)

    def shape(self, mark: Mark) -> Shape:
        with self._open(mark) as image:
            return _shape(mark, image)

    def frames(self, mark: Mark) -> tuple[list[Any], Shape]:
        """Returns the RGB frames and their shape. An image is one frame."""
        with self._open(mark) as image:
            shape, whole = _shape(mark, image), decoding.as_shown(image)
        tops = range(0, shape.height * shape.frames, shape.height)
        return [whole.crop((0, top, shape.width, top + shape.height)) for top in tops], shape

    def path(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise ValueError(f"{digest!r:.80} is not a digest")
        return self.folder / digest

    def take_from(self, other: "MediaStore") -> None:
        for file in other.folder.iterdir() if other.folder.is_dir() else ():
            if not (path := self.folder / file.name).exists():
                commit(Path(shutil.move(file, self._draft())), path)
            object_store.push(path)

    def fetch(self, marks: Iterable[Mark]) -> None:
        """Brings the files from an object store, so that reading them later does not wait."""
        for path in (self.path(mark.digest) for mark in marks):
            if not path.exists():
                object_store.pull(path)

    def _open(self, mark: Mark) -> Any:
        try:
            if not (path := self.path(mark.digest)).exists():
                object_store.pull(path)
            return decoding.open_image(path)
        except FileNotFoundError:
            raise ValueError(f"no {mark.kind} is stored as {mark.digest}") from None

    def _add(self, mark: Mark, content: Callable[[], bytes]) -> Mark:
        if not (path := self.path(mark.digest)).exists():
            checked = content()
            (draft := self._draft()).write_bytes(checked)
            commit(draft, path)
        if not object_store.exists(path):
            object_store.push(path)
        return mark

    def _draft(self) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f".{secrets.token_hex(8)}"


def as_png(image: Any, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=3, **options)
    return file.getvalue()


def _shown(image: Any) -> Any:
    decoding.check_size(*image.size)
    return decoding.as_shown(image)


def _digest(source: Any) -> str:
    """Hashes bytes, or a decoded image's pixels, because encoders change."""
    if not isinstance(source, bytes):
        source = repr(source.size).encode() + source.tobytes()
    return hashlib.sha256(source).hexdigest()


def _strip(frames: Sequence[Any], fps: float) -> bytes:
    width, height = frames[0].size
    strip = decoding.library("PIL.Image").new("RGB", (width, height * len(frames)))
    for index, frame in enumerate(frames):
        strip.paste(frame.resize((width, height)), (0, index * height))
    note = decoding.library("PIL.PngImagePlugin").PngInfo()
    note.add_text("frames", str(len(frames)))
    note.add_text("fps", repr(fps))
    return as_png(strip, pnginfo=note)


def _shape(mark: Mark, image: Any) -> Shape:
    width, height = image.size
    if mark.kind == "image":
        is_turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _TURNED
        return Shape(height, width) if is_turned else Shape(width, height)
    frames, fps = int(image.info.get("frames", 0)), float(image.info.get("fps", 0))
    if not 0 < frames <= height or not fps > 0:
        raise ValueError(f"{mark.digest} is not a video")
    return Shape(width, height // frames, frames, fps)
