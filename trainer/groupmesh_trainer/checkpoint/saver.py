"""Writes a checkpoint's files while training goes on."""

import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from groupmesh.formats import object_store
from groupmesh.formats.storage import fsync, read_manifest, write_manifest
from groupmesh.models.tensor_files import TensorFiles, write_tensors
from groupmesh.runs.checkpoints import Checkpoint, commit_checkpoint, prune_checkpoints
from groupmesh.runs.curves import best_steps
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.records import read_record
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.checkpoint.disk import whole_or_absent
from groupmesh_trainer.distributed import parts
from groupmesh_trainer.model.optimizer import Optimizer
from groupmesh_trainer.model.policy import Policy

_OTHER_RANKS_SECONDS = 7200
_Pieces = tuple[dict[str, Tensor], dict[str, list[int]]]


class Saver:
    """Saves one checkpoint at a time, so that at most one copy of the state is in memory.

    There is no random state to save: dropout is off, and shuffles are seeded by the step.
    """

    def __init__(self, models: Sequence[tuple[Policy, Optimizer]], keep: int) -> None:
        """`models` are the policy, and the critic if there is one."""
        self._models, self._policy, self._keep = models, models[0][0], keep
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(
        self,
        folder: Path,
        version: PolicyVersion,
        note: dict[str, Any] | None = None,
        with_optimizer: bool = True,
        passed_over: Sequence[int] = (),
    ) -> None:
        """Copies the state, and leaves the writing to a thread. Every rank has to call this.

        A checkpoint with a `note` is the caller's to delete, and prunes no other.
        """
        self.wait()
        policy, ranks = self._policy, self._policy.ranks
        if ranks.rank and not policy.grid:
            return
        count = ranks.count if policy.grid else 1
        if policy.grid:
            ranks.barrier()  # FSDP's own groups would not wait long for a rank that still writes.
        weights, state = policy.gather(exact=True), {"parts": count} | (note or {})
        state |= {"passed_over": list(passed_over)} if passed_over else {}
        pieces: dict[str, _Pieces] = {}
        for (model, optimizer), prefix in zip(
            self._models, ("", "critic-") * with_optimizer, strict=False
        ):
            moments, own = optimizer.named_state()
            pieces[f"{prefix}optimizer-{ranks.rank}"] = _copy_pieces(moments, model)
            state |= {"critic": own} if prefix else own
            if prefix:
                pieces[f"critic-weights-{ranks.rank}"] = _copy_pieces(model.parameters, model)

        def write() -> None:
            # Not the run's own folder, in case that has been deleted.
            folder.mkdir(parents=bool(object_store.key_of(folder)), exist_ok=True)
            with whole_or_absent(folder):
                digests = self._write_own(folder, weights, pieces)
                if ranks.rank:
                    write_manifest(_receipt(folder, ranks.rank), {"files": digests})
                    object_store.push(_receipt(folder, ranks.rank))
                    return
                digests |= _digests_of_others(folder, count)
                self._commit(folder, version, state, digests)
            if note:
                return
            # A later step may be better, but until it is committed the best so far has to stay.
            evaluated = read_record(RunDirectory(folder.parent.parent).evaluations)
            best = best_steps(line for line in evaluated if line["step"] <= version.step)
            prune_checkpoints(folder, version.step, self._keep, best)

        self._writing = self._thread.submit(write)

    def restore(self, checkpoint: Checkpoint, with_optimizer: bool = True) -> None:
        """Reads this rank's parts, whatever the layout of the ranks that wrote the checkpoint."""

        def files(pattern: str) -> list[Path]:
            names = [name for name in checkpoint.files if re.fullmatch(pattern, name)]
            # Shorter names come first, so that rank 2 is before rank 10.
            names.sort(key=lambda name: (len(name), name))
            return [checkpoint.fetch(name) for name in names]

        self._policy.restore(files(r"weights/.*\.safetensors"))
        if not with_optimizer:
            return
        self._models[0][1].restore(TensorFiles(files(r"optimizer-.*")), checkpoint.state)
        # A run that has only now turned to PPO begins with a new critic.
        for critic, optimizer in self._models[1:] if "critic" in checkpoint.state else ():
            critic.restore(files(r"critic(\.|-weights-).*"))
            optimizer.restore(TensorFiles(files("critic-optimizer-.*")), checkpoint.state["critic"])

    def check(self) -> bool:
        """Returns whether the last write is over, and raises what it raised."""
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write_own(
        self, folder: Path, weights: dict[str, Tensor], pieces: dict[str, _Pieces]
    ) -> dict[str, str]:
        """Stores this rank's files, and returns their digests by their paths in the folder."""
        written = self._policy.write(folder / "weights", weights)
        weights.clear()
        digests = {f"weights/{name}": digest for name, digest in written.items()}
        while pieces:
            name, (tensors, offsets) = pieces.popitem()
            file = folder / f"{name}.safetensors"
            digests[file.name] = write_tensors(file, tensors, offsets)
        for name in digests:
            fsync(folder / name)
            object_store.push(folder / name)
            object_store.evict(folder / name)
        return digests

    def _commit(
        self, folder: Path, version: PolicyVersion, state: dict[str, Any], digests: dict[str, str]
    ) -> None:
        of_weights = {Path(n).name: d for n, d in digests.items() if n.startswith("weights/")}
        self._policy.seal(folder / "weights", version, of_weights)
        commit_checkpoint(folder, version.step, state, digests)


def _copy_pieces(tensors: Mapping[str, Tensor], model: Policy) -> _Pieces:
    """Copies to the host the parts of which this rank has the first copy, with their offsets."""
    own = {name: x for name, x in tensors.items() if parts.is_first_copy(x, model.ranks.rank)}
    copies = {name: model.offload.host_copy(x).detach() for name, x in own.items()}
    return copies, {name: parts.offsets_of(x) for name, x in own.items() if model.grid}


def _receipt(folder: Path, rank: int) -> Path:
    return folder / f"written-{rank}.json"


def _digests_of_others(folder: Path, count: int) -> dict[str, str]:
    """Waits for other ranks' files. A collective would share the process group with training."""
    deadline, digests = time.monotonic() + _OTHER_RANKS_SECONDS, dict[str, str]()
    for receipt in (_receipt(folder, rank) for rank in range(1, count)):
        while not object_store.pull(receipt):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{receipt} never came. Do all nodes share the run's storage?")
            time.sleep(0.2 if object_store.key_of(folder) else 0.02)
        digests |= read_manifest(receipt)["files"]
        object_store.remove(receipt)
    return digests
