"""A rank's part of a tensor, which is all of it unless the tensor is a DTensor."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from groupmesh.errors import GroupmeshError
from groupmesh.models.tensor_files import TensorFiles


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Returns the full tensor, all-gathering it if it is sharded. Every rank has to call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def offsets_of(tensor: Tensor) -> list[int]:
    if isinstance(tensor, DTensor):
        (chunk,) = tensor.__create_chunk_list__()
        return list(chunk.offsets)
    return [0] * tensor.ndim


def place_of(tensor: Tensor) -> tuple[slice, ...]:
    """Returns the index of this rank's part in the full tensor."""
    spans = zip(offsets_of(tensor), local_part(tensor.detach()).shape, strict=True)
    return tuple(slice(start, start + size) for start, size in spans)


def is_first_copy(tensor: Tensor, rank: int) -> bool:
    """Tells if no lower rank holds the same part. Each element has one first copy."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    mesh = tensor.device_mesh
    places = zip(tensor.placements, mesh.get_coordinate() or (), strict=True)
    return 0 in mesh.mesh and not any(at for how, at in places if how.is_replicate())


def is_fully_sharded(tensor: Tensor) -> bool:
    """Tells if FSDP manages the parameter, and so adds up its gradient across ranks."""
    names = tensor.device_mesh.mesh_dim_names or () if isinstance(tensor, DTensor) else ()
    return any(name.endswith("fsdp") for name in names)


def shaped_like(part: Tensor, tensor: Tensor) -> Tensor:
    """Wraps a local part, with no copy, as `tensor` wraps its own."""
    if not isinstance(tensor, DTensor):
        return part
    mesh, placements = tensor.device_mesh, tensor.placements
    return DTensor.from_local(part, mesh, placements, shape=tensor.shape, stride=tensor.stride())


@torch.no_grad()
def read_part(tensor: Tensor, files: TensorFiles, name: str) -> None:
    """Fills this rank's part from files that any layout may have written."""
    if files.shape(name) != tensor.shape:
        raise GroupmeshError(f"{name} is stored as {files.shape(name)}, and is {tensor.shape}")
    files.read_into(local_part(tensor), name, offsets_of(tensor))
