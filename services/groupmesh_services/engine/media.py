"""Checks that a request's images and videos are well described, and belong to its team."""

from pathlib import Path

import grpc

from groupmesh.formats.object_store import path_of
from groupmesh.media.store import MediaStore
from groupmesh.server.statuses import Refusal, require
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.vision.patches import places_of


def check_media(request: GenerateRequest, storage: Path | None) -> list[Path]:
    """Returns the media's files."""
    uri = request.media_uri
    require(uri.startswith(("file://", "s3://")), "media_uri must be a file:// or s3:// URI")
    require(all(item.max_pixels >= 0 for item in request.media), "max_pixels cannot be negative")
    try:
        places_of(request.token_ids, request.media)
        files = [MediaStore(path_of(uri)).path(item.digest).resolve() for item in request.media]
    except ValueError as error:
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, f"media: {error}") from None
    if request.team and not (
        storage and all(file.is_relative_to(storage / request.team) for file in files)
    ):
        raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "those media are not the team's")
    return files
