"""The layout of a run's directory, and the description in its run.json."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from groupmesh.config import Config
from groupmesh.errors import UserError, describe
from groupmesh.formats.storage import read_manifest, write_manifest

#: Maps each dotted key that a resume changed to its values `from` and `to`.
Change = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class RunDescription:
    config: Config
    dataset_digest: str
    #: The digests of the files of code that the config names.
    code: dict[str, str] = field(default_factory=dict)
    #: One for each resume that changed something. The trainer gives them their steps.
    changes: list[Change] = field(default_factory=list)
    #: The slot at which the first epoch of the present rows begins.
    first_slot: int = 0
    #: The slots that had been passed over then.
    carried: list[int] = field(default_factory=list)
    #: The step of the run in `start_from` that this one branched from.
    start_step: int | None = None


class RunDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.description = root / "run.json"
        self.dataset = root / "dataset"
        self.train_rows = self.dataset / "train.jsonl"
        self.eval_rows = self.dataset / "eval.jsonl"
        self.media = root / "media"
        self.metrics = root / "metrics.jsonl"
        self.ledger = root / "ledger.jsonl"
        self.evaluations = root / "eval.jsonl"
        self.eval_episodes = root / "evaluations"
        self.changes = root / "changes.jsonl"
        self.start = root / "start"
        self.checkpoints = root / "checkpoints"
        self.weights = root / "weights"
        self.episodes = root / "episodes"
        self.redis = root / "redis"
        self.logs = root / "logs"
        self.status = root / "status.json"
        self.mesh = root / "mesh.json"

    def contents(self) -> list[Path]:
        """Returns what a run would overwrite."""
        records = (self.metrics, self.ledger, self.evaluations, self.changes)
        folders = (self.dataset, self.checkpoints, self.weights, self.episodes, self.redis)
        return [path for path in (*records, *folders, self.start) if path.exists()]

    def read(self) -> RunDescription:
        try:
            stored = read_manifest(self.description)
            later = {
                key: stored[key]
                for key in ("code", "changes", "first_slot", "carried", "start_step")
                if key in stored
            }
            config = Config.model_validate(stored["config"])
            return RunDescription(config, stored["dataset_digest"], **later)
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self.root} is not a run's directory: it has no run.json") from None
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{self.description} cannot be read: {describe(error)}") from None

    def write(self, run: RunDescription) -> None:
        write_manifest(self.description, vars(run) | {"config": run.config.model_dump(mode="json")})

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self.root.exists()
        with exclusive(self.root, "output_dir", "run"):
            try:
                yield
            except UserError:
                # A first attempt that was refused leaves nothing behind.
                if is_new and not self.description.exists():
                    shutil.rmtree(self.root, ignore_errors=True)
                raise


@contextmanager
def exclusive(folder: Path, key: str, user: str) -> Iterator[None]:
    """The kernel drops the lock with its process, so a crash leaves nothing to clean up."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"{key}: cannot write to {folder}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{key}: another {user} is using {folder}") from None
        yield
