"""A folder of immutable weights, and the manifest that makes it a policy version."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from google.protobuf import json_format

from groupmesh.errors import GroupmeshError
from groupmesh.formats import object_store
from groupmesh.formats.storage import read_manifest, sha256, write_manifest
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion, WeightsKind

# How far rounding can move a probe, for each `dtype`. Another machine's `auto` may be any.
PROBE_TOLERANCE = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.15, "auto": 0.15}


def weights_file(folder: Path, kind: WeightsKind.ValueType, part: int = 0, parts: int = 1) -> Path:
    """Names a file of weights. Sharded ranks write one each, with whole tensors in it."""
    name = "adapter_model" if kind == WEIGHTS_KIND_LORA else "model"
    return folder / f"{name}{f'-{part + 1:05}-of-{parts:05}' * (parts > 1)}.safetensors"


def weights_files(folder: Path, kind: WeightsKind.ValueType) -> list[Path]:
    """Finds those that are on this machine."""
    parts = [] if kind == WEIGHTS_KIND_LORA else sorted(folder.glob("model-*.safetensors"))
    return parts or [weights_file(folder, kind)]


def seal_policy(
    folder: Path, policy: PolicyVersion, digests: Mapping[str, str] | None = None
) -> PolicyVersion:
    """Writes the manifest, which comes last. It holds no path, so that a run can be moved.

    `digests` are those of the files of weights, by name, if they are known.
    """
    described = json_format.MessageToDict(policy, preserving_proto_field_name=True)
    described["digest"] = _joined(digests or _digests(folder, policy.kind))
    write_manifest(folder / "manifest.json", {"policy": described})
    return read_policy(folder)


def read_policy(folder: Path) -> PolicyVersion:
    described = read_manifest(folder / "manifest.json")["policy"]
    return json_format.ParseDict(described | {"uri": object_store.uri_of(folder)}, PolicyVersion())


def policy_folder(policy: PolicyVersion) -> Path:
    return object_store.path_of(policy.uri)


def check_digest(policy: PolicyVersion, folder: Path) -> None:
    if _joined(_digests(folder, policy.kind)) != policy.digest:
        raise GroupmeshError(f"{folder} does not match its digest")


def _digests(folder: Path, kind: WeightsKind.ValueType) -> dict[str, str]:
    return {file.name: sha256(file) for file in weights_files(folder, kind)}


def _joined(digests: Mapping[str, str]) -> str:
    ordered = [digests[name] for name in sorted(digests)]
    return (
        ordered[0] if len(ordered) == 1 else hashlib.sha256("".join(ordered).encode()).hexdigest()
    )
