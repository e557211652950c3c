"""Writes a Hugging Face model's weights a few layers at a time, so that it is never whole."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from groupmesh.formats.policies import weights_file
from groupmesh.models.files import stored_quantization
from groupmesh.models.tensor_files import write_tensors
from groupmesh.models.weights import Weights
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_FULL

_FILE_BYTES = 2**30


def save_model(model: Any, weights: Weights, source: Path, target: Path) -> None:
    """Writes the model with these parameters. They are named as in `source`, unless that was
    unpacked: transformers 5.17 would then lose the experts."""
    from transformers.core_model_loading import revert_weight_conversion

    target.mkdir(exist_ok=True)
    model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
    model.config.save_pretrained(target)
    model.generation_config.save_pretrained(target)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    buffers = {name: value for name, value in model.state_dict().items() if name not in parameters}
    parts = list(_parts(dict(model.named_parameters()) | buffers))
    index, size = dict[str, str](), 0
    for number, names in enumerate(parts):
        tensors = {name: buffers[name] if name in buffers else weights[name] for name in names}
        if not stored_quantization(source):
            tensors = revert_weight_conversion(model, tensors)
        write_tensors(file := weights_file(target, WEIGHTS_KIND_FULL, number, len(parts)), tensors)
        index |= dict.fromkeys(tensors, file.name)
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(parts) > 1:
        content = {"metadata": {"total_size": size}, "weight_map": index}
        (target / "model.safetensors.index.json").write_text(json.dumps(content, indent=1))


def _parts(tensors: dict[str, Tensor]) -> Iterator[list[str]]:
    """Yields each file's names. A layer stays whole, since its tensors may be stored joined."""
    part: list[str] = []
    for _, group in itertools.groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        layer = list(group)
        if part and sum(tensors[name].nbytes for name in (*part, *layer)) > _FILE_BYTES:
            yield part
            part = []
        part += layer
    yield part
