"""Storage in an S3 bucket, for machines that share no disk.

Programs read and write local files. `s3://BUCKET/KEY` has its copy at `CACHE/s3/BUCKET/KEY`, so a
path says where its object is. Whoever writes a file calls `push`, and whoever reads one calls
`pull` first. For any other path those two do nothing, and the other functions use the disk.
"""

import errno
import fcntl
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlparse

from groupmesh.errors import GroupmeshError, UserError, describe

T = TypeVar("T")
log = logging.getLogger(__name__)
#: A folder's commit: it is written after the other files, and removed before them.
MANIFEST = "manifest.json"
_TRANSFERS = 8
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_is_patient = True


class StoreUnavailable(GroupmeshError):
    """The object store does not answer."""


def fail_in_outages() -> None:
    """Makes this process's calls raise StoreUnavailable. By default they wait for the store."""
    global _is_patient
    _is_patient = False


def _cache() -> Path:
    return Path(os.environ.get("GROUPMESH_CACHE") or "/tmp/groupmesh-cache")


def key_of(path: Path) -> str | None:
    """Returns BUCKET/KEY, or None for a path that stands for no object, as hidden ones do not."""
    whole, root = os.path.abspath(path), f"{_cache()}/s3/"
    key = whole.removeprefix(root)
    return key if whole.startswith(root) and "/." not in key else None


def path_of(uri: str) -> Path:
    if uri.startswith("s3://"):
        if "/." in uri or not (parts := uri.removeprefix("s3://").split("/"))[0]:
            raise UserError(f"{uri!r:.200} is not s3://BUCKET/KEY, with no name that begins with .")
        return _cache().joinpath("s3", *parts)
    if (parsed := urlparse(uri)).scheme != "file":
        raise UserError(f"{uri:.200}: only file:// and s3:// are supported")
    return Path(unquote(parsed.path))


def uri_of(path: Path) -> str:
    return f"s3://{key}" if (key := key_of(path)) else path.resolve().as_uri()


def location(text: str) -> Path:
    """Reads the value of a flag such as `--storage`, which is a folder or an S3 URL."""
    return path_of(text) if "://" in text else Path(text).resolve()


def push(path: Path, to: Path | None = None) -> None:
    """Stores a file, or a folder's files. `to` stores a file as another path's object."""
    if not key_of(path):
        return
    if not path.is_dir():
        return _upload(path, to or path)
    files = [file for file in path.rglob("*") if file.is_file() and key_of(file)]
    _each(lambda file: _upload(file, file), [file for file in files if file != path / MANIFEST])
    if path / MANIFEST in files:
        push(path / MANIFEST)


def pull(path: Path, source: Path | None = None, *, force: bool = False) -> bool:
    """Makes a file equal its object, or that of `source`, and returns whether it exists.

    A file stays as it is if the object has not changed since this machine last moved it, so a
    writer here is not disturbed. `force` replaces it all the same.
    """
    if not key_of(path):
        return path.exists()
    found = _objects(source or path, "").get("")
    return _download(path, source or path, found and found["ETag"], force)


def pull_folder(folder: Path) -> None:
    if key_of(folder):
        tags = {folder / name: found["ETag"] for name, found in _objects(folder, "/").items()}
        files = {*tags, *(file for file in folder.rglob("*") if file.is_file() and key_of(file))}
        _each(lambda file: _download(file, file, tags.get(file), force=False), list(files))


def exists(path: Path) -> bool:
    return "" in _objects(path, "") if key_of(path) else path.exists()


def sizes(folder: Path) -> dict[str, int]:
    """Returns the size of each file below the folder, by its path from there. Links are left."""
    if key_of(folder):
        return {name: found["Size"] for name, found in _objects(folder, "/").items()}
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                found[path.relative_to(folder).as_posix()] = path.lstat().st_size
    return found


def size_of(path: Path) -> int:
    if not key_of(path):
        return path.stat().st_size
    if not (found := _objects(path, "").get("")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri_of(path))
    return int(found["Size"])


def changed_at(folder: Path) -> float:
    """Returns when a folder's files were last written, in seconds since the epoch."""
    if not key_of(folder):
        return folder.lstat().st_mtime
    return max((o["LastModified"].timestamp() for o in _objects(folder, "/").values()), default=0)


def children(folder: Path) -> list[str]:
    """Returns the names of a folder's files and folders."""
    if key_of(folder):
        return [name.rstrip("/") for name in _objects(folder, "/", Delimiter="/")]
    return os.listdir(folder) if folder.is_dir() else []


def read_range(path: Path, start: int, end: int) -> bytes:
    """Reads a part of the path's object, and keeps no copy."""
    return bytes(_call(lambda s3: s3.cat_file(key_of(path), start=start, end=end)))


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there. A folder's manifest goes first."""
    if key := key_of(path):
        bucket, _, prefix = key.partition("/")
        names = [prefix + rest for rest in _objects(path, "", Delimiter="/") if not rest]
        inside = sorted(_objects(path, "/"), key=lambda name: name != MANIFEST)
        names += [f"{prefix}/{name}" for name in inside]

        def delete(name: str) -> None:
            _call(lambda s3: s3.call_s3("delete_object", Bucket=bucket, Key=name))

        _each(delete, names[:1])
        _each(delete, names[1:])
    _remove_here(path)


def evict(path: Path) -> None:
    """Frees this machine's copy of what the store holds."""
    if key_of(path):
        _remove_here(path)


def _remove_here(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            (path / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    if key_of(path):
        _remove_here(_mark_of(path))


def _upload(path: Path, target: Path) -> None:
    with _mark(path) as mark:
        _call(lambda s3: s3.put_file(str(path), key_of(target)))
        stored = _objects(target, "").get("", {})
        mark.write_text(f"{key_of(target)} {stored.get('ETag')}")


def _download(path: Path, source: Path, tag: str | None, force: bool) -> bool:
    with _mark(path) as mark:
        known, wanted = mark.read_text(), f"{key_of(source)} {tag}"
        if known == wanted and path.exists() and not force:
            return True
        if tag:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{secrets.token_hex(8)}")
            try:
                _call(lambda s3: s3.get_file(key_of(source), str(draft)))
                draft.replace(path)
                mark.write_text(wanted)
                return True
            except FileNotFoundError:
                log.debug("%s has just been removed", uri_of(source))
            finally:
                draft.unlink(missing_ok=True)
        # Without a mark it is a new file, which somebody here is about to push.
        if (known and not exists(source)) or force:
            path.unlink(missing_ok=True)
            mark.write_text("")
        return False


def _mark_of(path: Path) -> Path:
    return _cache() / "marks" / str(key_of(path))


@contextmanager
def _mark(path: Path) -> Iterator[Path]:
    """Locks the note of which object a local file last equalled."""
    (mark := _mark_of(path)).parent.mkdir(parents=True, exist_ok=True)
    with mark.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield mark


def _objects(path: Path, separator: str, **options: Any) -> dict[str, Any]:
    """Lists what follows the path and the separator. With no separator, that is its own object.

    Asking for a missing object by name would be refused to one who may list only a prefix.
    """
    bucket, _, key = str(key_of(path)).partition("/")
    prefix, found = key and key + separator, {}
    options = options | {"Bucket": bucket, "Prefix": prefix} | ({} if separator else {"MaxKeys": 1})
    while True:
        page = _call(lambda s3: s3.call_s3("list_objects_v2", **options))
        for entry in (*page.get("Contents", ()), *page.get("CommonPrefixes", ())):
            name = (entry.get("Key") or entry["Prefix"]).removeprefix(prefix)
            if "/." not in f"/{name}" and not name.startswith("/"):  # A team names its keys.
                found[name] = entry
        if not (separator and page.get("IsTruncated")):
            return found
        options["ContinuationToken"] = page["NextContinuationToken"]


def _each(work: Callable[[T], object], items: list[T]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as threads:
        list(threads.map(work, items))


def _call(work: Callable[[Any], T]) -> T:
    s3, pause = _client(), 0.0
    while True:
        try:
            return work(s3)
        except Exception as error:
            if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
                raise UserError(
                    f"the object store refuses: {describe(error)}. See AWS_ACCESS_KEY_ID, "
                    "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
                ) from None
            if isinstance(error, FileNotFoundError) or getattr(error, "errno", 0) in _DISK_ERRORS:
                raise
            outage = StoreUnavailable(f"the object store does not answer: {describe(error)}")
            if not _is_patient:
                raise outage from None
            if not pause:
                log.warning("%s. The work waits for it", outage)
        time.sleep(pause := min(2 * pause + 0.2, 2))


@cache
def _client() -> Any:
    if find_spec("s3fs") is None:
        raise UserError("storage in S3 needs s3fs: pip install 'groupmesh[s3]'")
    import fsspec

    (root := _cache()).mkdir(mode=0o700, parents=True, exist_ok=True)
    if root.stat().st_uid not in (os.getuid(), 0):
        raise UserError(f"{root} belongs to another user. Set GROUPMESH_CACHE, on every machine")
    once = {"retries": {"total_max_attempts": 1}}
    s3 = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=once)
    s3.retries = 2
    return s3
