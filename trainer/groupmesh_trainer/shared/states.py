"""Saved states are the checkpoints of a run with no loop, so all that reads a run reads them."""

import hashlib
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from groupmesh.config import Config
from groupmesh.formats import object_store
from groupmesh.formats.policies import read_policy
from groupmesh.formats.storage import read_manifest
from groupmesh.runs.checkpoints import Checkpoint, checkpoint_in, versions
from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.server.links import refuse_links, unlinked
from groupmesh.server.names import check_run
from groupmesh.server.statuses import Refusal, require
from groupmesh.v1 import adapters_pb2 as pb

_NAME = re.compile(r"(teams/[^/]+/runs/[^/]+)/(checkpoints|weights)/[0-9]{1,18}-[0-9a-f]{1,64}")
_KEPT_FOR_SAMPLING = 32


def lora_of(config: Config) -> pb.LoraSettings:
    lora = config.trainer.lora
    require(lora, "that run trains all weights, and the shared trainer only adapters")
    assert lora
    return pb.LoraSettings(rank=lora.rank, alpha=lora.alpha, targets=lora.targets, seed=config.seed)


def run_of(state: str) -> str:
    require(match := _NAME.fullmatch(state), f"{state!r:.200} is not the name of a saved state")
    assert match
    return check_run(match[1])


def label_id(label: str, has_optimizer: bool) -> str:
    """Ends the name of a state's folder, as an attempt ends that of a run's checkpoint."""
    return hashlib.sha256(f"{has_optimizer} {label}".encode()).hexdigest()[:16]


class States:
    """Every method may wait for the storage."""

    def __init__(self, storage: Path) -> None:
        self._storage = storage

    def directory(self, run: str) -> RunDirectory:
        return RunDirectory(unlinked(self._storage / run))

    def config(self, run: str) -> Config | None:
        refuse_links(description := self.directory(run).description)
        return self.directory(run).read().config if object_store.pull(description) else None

    def begin(self, run: str, config: Config) -> None:
        """Makes the run's directory."""
        unlinked((directory := self.directory(run)).dataset).mkdir(parents=True, exist_ok=True)
        unlinked(directory.train_rows).touch()
        object_store.push(directory.train_rows)
        directory.write(RunDescription(config, hashlib.sha256().hexdigest()))
        object_store.push(directory.description)

    def new_folder(self, run: str, kind: str, step: int, suffix: str) -> Path:
        (parent := unlinked(self.directory(run).root / kind)).mkdir(exist_ok=True)
        object_store.remove(folder := unlinked(parent / f"{step}-{suffix}"))
        return folder

    def labelled(self, run: str, suffix: str = "") -> list[pb.SavedState]:
        """Returns the run's checkpoints, the oldest first, and removes those that have expired."""
        if not (config := self.config(run)):
            return []
        folders = [
            f for _, f in versions(self.directory(run).checkpoints) if f.name.endswith(suffix)
        ]
        found = filter(None, (self._read(folder, config) for folder in folders))
        return sorted(found, key=lambda state: (state.policy.step, state.created))

    def get(self, name: str) -> pb.SavedState:
        config = self.config(name.rsplit("/", 2)[0])
        if not (state := config and self._read(self._storage / name, config)):
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no saved state {name}")
        return state

    def checkpoint(self, name: str) -> Checkpoint:
        refuse_links(folder := self._storage / name)
        require(folder.parent.name == "checkpoints", "a state without a label is only for sampling")
        if not (found := checkpoint_in(folder)):
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"{name} is missing or damaged")
        return found

    def remove(self, name: str) -> None:
        object_store.remove(unlinked(self._storage / name))

    def thin_out(self, run: str) -> None:
        for _, folder in versions(unlinked(self.directory(run).weights))[_KEPT_FOR_SAMPLING:]:
            object_store.remove(folder)

    def _read(self, folder: Path, config: Config) -> pb.SavedState | None:
        refuse_links(folder)
        weights, note = folder, dict[str, Any]()
        with suppress(OSError, ValueError, KeyError, TypeError):
            if folder.parent.name == "checkpoints":
                object_store.pull(folder / object_store.MANIFEST)
                weights, note = (
                    folder / "weights",
                    read_manifest(folder / object_store.MANIFEST)["state"],
                )
            if 0 < note.get("expires", 0) < time.time():
                object_store.remove(folder)
                return None
            object_store.pull(weights / object_store.MANIFEST)
            return pb.SavedState(
                name=folder.relative_to(self._storage).as_posix(),
                policy=read_policy(weights),
                has_optimizer="scaler" in note,
                lora=lora_of(config),
                **{
                    key: note[key]
                    for key in note.keys() & {"label", "created", "expires", "metadata"}
                },
            )
        return None
