"""Says whether a run trains, and how it ended. `train` keeps that in the run's status.json."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from groupmesh.errors import describe
from groupmesh.formats.storage import read_manifest, write_manifest
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.records import parse_record

_LOCK = ".status.lock"
_TAIL_BYTES = 2**20


@dataclass(frozen=True)
class Status:
    #: `running`, `succeeded`, `failed` or `stopped`, or `unfinished` where nothing says which.
    state: str
    reason: str = ""

    @property
    def has_broken_off(self) -> bool:
        return self.state in ("failed", "stopped")


@contextmanager
def running(directory: RunDirectory) -> Iterator[None]:
    """Holds a lock while the run trains. The kernel drops it if the process is killed."""
    with (directory.root / _LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        write_manifest(directory.status, vars(ending := Status("running")))
        try:
            yield
            ending = Status("succeeded")
        except KeyboardInterrupt:
            ending = Status("stopped", "it was interrupted. The same command resumes it")
            raise
        except Exception as error:
            ending = Status("failed", describe(error))
            raise
        finally:
            with suppress(OSError):  # A full disk must not hide the error that ended the run.
                write_manifest(directory.status, vars(ending))


def status_of(directory: RunDirectory) -> Status:
    if _is_locked(directory):
        return Status("running")
    try:
        stored = read_manifest(directory.status)
        status = Status(str(stored["state"]), str(stored["reason"]))
    except (OSError, ValueError, KeyError):
        is_done = _last_step(directory) >= directory.read().config.trainer.steps
        return Status("succeeded" if is_done else "unfinished")
    if status.state == "running" and not _is_locked(directory):
        return Status("stopped", "`groupmesh train` was killed. The same command resumes it")
    return status


def _is_locked(directory: RunDirectory) -> bool:
    try:
        with (directory.root / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _last_step(directory: RunDirectory) -> int:
    with suppress(OSError), directory.metrics.open("rb") as file:
        file.seek(max(directory.metrics.stat().st_size - _TAIL_BYTES, 0))
        whole = [line for line in file if line.endswith(b"\n")]
        for line in parse_record(whole[-1:], directory.metrics, is_whole=False):
            return int(line["step"])
    return 0
