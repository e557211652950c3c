"""Teams and the hashes of their tokens. They live in a file, which Redis's loss leaves alone."""

import asyncio
import fcntl
import hashlib
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from groupmesh.formats import object_store
from groupmesh.formats.storage import read_manifest, write_manifest
from groupmesh.rpc import credentials
from groupmesh.server.access import Caller
from groupmesh.server.statuses import Refusal
from groupmesh.v1 import teams_pb2 as pb

DEFAULTS = {"weight": 1.0, "max_runs": 16, "max_requests": 16384, "max_bytes": 10**12}


def _digest(secret: str) -> str:
    """A fast hash will do, since secrets are long and random."""
    return hashlib.sha256(secret.encode()).hexdigest()


class TeamRegistry:
    def __init__(self, storage: Path | None) -> None:
        self._path = storage / "teams.json" if storage else None
        self._seen: object = None
        self._content: dict[str, Any] = {"teams": {}, "tokens": {}}
        self.is_remote = bool(storage and object_store.key_of(storage))
        self._is_known, self._pulling = not self.is_remote, asyncio.Lock()
        self._pulled_at = -math.inf

    def teams(self) -> list[pb.Team]:
        return [
            pb.Team(name=name, **given) for name, given in sorted(self._read()["teams"].items())
        ]

    def team(self, name: str) -> pb.Team:
        if (given := self._read()["teams"].get(name)) is None:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no {name}")
        return pb.Team(name=name, **given)

    def tokens(self) -> list[pb.Token]:
        return [pb.Token(**given) for given in self._read()["tokens"].values()]

    async def look_up(self, secret: str) -> Caller | None:
        if self.is_remote and _digest(secret) not in self._read()["tokens"]:
            await self._refresh()  # Another replica may just have made it.
        if (given := self._read()["tokens"].get(_digest(secret))) is None:
            if not self._is_known:
                raise Refusal(grpc.StatusCode.UNAVAILABLE, "tokens cannot be checked now")
            return None
        token = pb.Token(**given)
        return Caller(token.role, self.team(token.team) if token.team else pb.Team(), token)

    async def keep_fresh(self) -> None:
        """Follows an object store's copy. In an outage, the last one stays good."""
        while True:
            await self._refresh()
            await asyncio.sleep(1)

    async def _refresh(self) -> None:
        assert self._path
        asked = time.monotonic()
        async with self._pulling:
            if self._pulled_at < asked:
                self._pulled_at = time.monotonic()
                try:
                    await asyncio.to_thread(object_store.pull, self._path)
                    self._is_known = True
                except object_store.StoreUnavailable:
                    self._is_known = False

    def set_team(self, team: pb.Team) -> None:
        with self._changing() as content:
            content["teams"][team.name] = {
                key: getattr(team, key) or value for key, value in DEFAULTS.items()
            }

    def create_token(
        self, team: str, role: pb.Role.ValueType, ttl: int = 0
    ) -> tuple[pb.Token, str]:
        given: dict[str, Any] = {
            "id": secrets.token_hex(6),
            "team": team,
            "role": pb.Role.Name(role),
        }
        given |= {"expires": math.ceil(time.time()) + ttl} if ttl else {}
        secret = credentials.new_token()
        with self._changing() as content:
            content["tokens"][_digest(secret)] = given
        return pb.Token(**given), secret

    def revoke(self, identifier: str) -> None:
        with self._changing() as content:
            kept = {
                key: given for key, given in content["tokens"].items() if given["id"] != identifier
            }
            if kept == content["tokens"]:
                raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no token {identifier!r:.40}")
            content["tokens"] = kept

    def _read(self) -> dict[str, Any]:
        """Reads the file again if it is new, since another replica may have changed it."""
        if self._path and self._path.exists():
            status = self._path.stat()
            if (seen := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._seen:
                self._content, self._seen = read_manifest(self._path), seen
        return self._content

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Any]]:
        if not self._path:
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, "the coordinator has no --storage")
        with self._path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            object_store.pull(self._path)
            self._seen = None
            content = {key: dict(self._read()[key]) for key in ("teams", "tokens")}
            yield content
            if self.is_remote:  # What the store has not taken must not count here.
                write_manifest(draft := self._path.with_suffix(".next"), content)
                object_store.push(draft, to=self._path)
                object_store.pull(self._path)
            else:
                write_manifest(self._path, content)
            self._seen = None
