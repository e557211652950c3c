"""Encodes a request's images and videos, under the weights that it asks for."""

from functools import partial
from typing import Any

from groupmesh.formats.object_store import path_of
from groupmesh.media.store import MediaStore
from groupmesh.vision.encoder import EncodedInput, EncodedInputs, VisionEncoder
from groupmesh.vision.family import Family
from groupmesh.vision.patches import VisualInput
from groupmesh_services.engine.builtin.adapters import adapted
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.residency import Residency


class EncoderRunner:
    """Runs the vision encoder. While that is frozen, its cached outputs serve every version."""

    def __init__(self, model: Any, family: Family, residency: Residency) -> None:
        self.encoder, self._model, self._residency = VisionEncoder(model, family), model, residency

    def of(self, job: Job) -> EncodedInputs:
        version = job.weights if self._residency.trains_tower(job.weights) else None
        return {
            visual: self.encoder.kept(
                (job.media_uri, version, visual), partial(self._encode, job, visual)
            )
            for visual in job.visuals
        }

    def _encode(self, job: Job, visual: VisualInput) -> EncodedInput:
        with adapted(self._model, self._residency.tower_adapter(job.weights)):
            return self.encoder.encode(visual, MediaStore(path_of(job.media_uri)))
