"""Converts a request's images for vLLM: their pixels, and one placeholder for it to expand."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from groupmesh.formats.object_store import path_of
from groupmesh.media.store import MediaStore
from groupmesh.media.urls import data_url
from groupmesh.models.chat import ChatFormat
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.vision.family import Family
from groupmesh.vision.patches import VisualInput


class VllmImages:
    def __init__(self, model: Path, family: Family) -> None:
        self._family, self._chat = family, ChatFormat(model)
        self._prepared = lru_cache(maxsize=64)(self._prepare)

    def fields(self, request: GenerateRequest) -> dict[str, Any]:
        """Returns the token ids and images to send to vLLM. A bad request raises ValueError."""
        ids, parts = list(request.token_ids), []
        for media in reversed(request.media):
            expansion, url = self._prepared(request.media_uri, VisualInput.of(media))
            placeholder = request.token_ids[media.start]
            fits = expansion.count(placeholder) == media.count
            start = media.start - expansion.index(placeholder) if fits else -1
            if start < 0 or ids[start : start + len(expansion)] != expansion:
                raise ValueError(f"{media.digest} does not have the tokens that it needs")
            ids[start : start + len(expansion)] = [placeholder]
            parts.append({"type": "image_url", "url": url})
        return {"token_ids": ids, "content_parts": parts[::-1]}

    def _prepare(self, uri: str, visual: VisualInput) -> tuple[list[int], str]:
        if visual.mark.kind == "video":
            raise ValueError("vLLM would sample and time a video anew. Set engine.kind to builtin")
        frames, shape = MediaStore(path_of(uri)).frames(visual.mark)
        expansion = self._chat.encode_text(self._family.expand(shape, visual.max_pixels))
        return expansion, data_url(frames[0])
