"""A run's state in Redis. Each transition is one script in scripts/, on Redis's clock."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from redis.asyncio import Redis

from groupmesh.config import Config
from groupmesh.errors import UserError
from groupmesh.v1.runs_pb2 import Run, RunState
from groupmesh.v1.types_pb2 import Group, PolicyVersion
from groupmesh.v1.work_pb2 import STAGE_SAMPLE, STAGE_SCORE, Lease, Stage

FORMAT = 2
#: Of one run on a shared mesh. A script walks them all, while Redis does nothing else.
MAX_OPEN_SLOTS = 2**17
_RENDEZVOUS_BYTES = 2**27
ATTEMPTS = 3
# redis-py 8 gives a reply five seconds in all, which a large step's groups would always outlast.
_GROUPS_PER_REPLY = 32
_RESTORED = "groupmesh:restored"
QUEUES = {STAGE_SAMPLE: "sample", STAGE_SCORE: "score"}
Destination = Literal["sample", "score", "scored"]
Ending = Literal["succeeded", "failed", "cancelled"]
Submission = tuple[Lease, Destination, bytes]
_KEYS = (
    "meta",
    "sample",
    "score",
    "leases",
    "pending",
    "scored",
    "accepted",
    "setbacks",
    "hosts",
    "rendezvous",
    "engines",
    "logs",
)


@dataclass(frozen=True)
class ClaimedSlot:
    lease: Lease
    # How many workers have taken this slot and vanished.
    expiries: int
    stored: Group
    policy: PolicyVersion


class Standstill(NamedTuple):
    milliseconds: int
    hosts: int
    has_trainer: int
    to_sample: int
    sampling: int
    to_score: int
    scoring: int


class Store:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        sources = {f.stem: f.read_text() for f in Path(__file__).parent.glob("scripts/*.lua")}
        prelude = sources.pop("prelude")
        self._scripts = {name: redis.register_script(prelude + s) for name, s in sources.items()}

    async def create(
        self,
        run: str,
        request_id: str,
        directory: str,
        config: Config,
        revision: int = 0,
        ended: bool = False,
    ) -> None:
        await self.get(run)  # Refuses a newer format.
        # The index comes first: an extra name in it is harmless, and a missing one is not.
        if not ended:
            await self._redis.sadd(_active_key(run), run)
        await self._redis.zadd(_team_key(run, "runs"), {run: 0})
        nodes = (
            secrets.token_hex(8),
            config.trainer.max_nodes,
            int(1000 * max(config.recovery.deadline / 12, 3)),
        )
        described = directory, config.model_dump_json(), *nodes, revision
        state = "succeeded" if ended else "pending"
        await self._run("create", run, request_id, FORMAT, *described, state)

    async def delete(self, run: str) -> None:
        """Deletes the keys of a run that has ended.

        No script writes to one that is gone, `create` aside.
        """
        await self._redis.unlink(*(_key(run, name) for name in _KEYS))
        await self._redis.zrem(_team_key(run, "runs"), run)

    async def active_runs(self, team: str) -> list[str]:
        return [name.decode() for name in await self._redis.smembers(_active_key(team))]

    async def runs(self, team: str, after: str, count: int) -> list[str]:
        found = await self._redis.zrange(
            _team_key(team, "runs"), f"({after}", "+", bylex=True, offset=0, num=count
        )
        return [name.decode() for name in found]

    async def queued(self, run: str) -> dict[str, list[int]]:
        return {
            name: list(map(int, await self._redis.zrange(_key(run, name), 0, -1)))
            for name in QUEUES.values()
        }

    async def usage(self, team: str) -> dict[str, int]:
        return {
            k.decode(): int(n)
            for k, n in (await self._redis.hgetall(_team_key(team, "usage"))).items()
        }

    async def add_usage(self, team: str, counts: Mapping[str, int]) -> None:
        for key, count in counts.items():
            await self._redis.hincrby(_team_key(team, "usage"), key, count)

    async def restored_on(self) -> str | None:
        """Returns the server that was last made to agree with the storage. None if it is empty."""
        server = await self._redis.get(_RESTORED)
        return server.decode() if server else None

    async def mark_restored(self, server: str) -> None:
        await self._redis.set(_RESTORED, server)

    async def server_id(self) -> str:
        return str((await self._redis.info("server"))["run_id"])

    async def is_full(self) -> bool:
        memory = await self._redis.info("memory")
        return bool(
            0
            < memory["maxmemory"]
            < memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        )

    async def standstill(self, run: str) -> Standstill:
        return Standstill(*await self._run("waiting", run))

    async def fence(self, run: str) -> None:
        """Makes the run's trainer start again from its last checkpoint."""
        await self._run("fence", run)

    async def log(self, run: str, lines: Sequence[str]) -> None:
        await self._run("log", run, *lines)

    async def logs(self, run: str, after: str, count: int) -> list[tuple[str, str]]:
        found = await self._redis.xrange(
            _key(run, "logs"), f"({after}" if after else "-", count=count
        )
        return [(place.decode(), fields[b"line"].decode()) for place, fields in found]

    async def is_unproven(self, lease: Lease) -> bool:
        """Tells if the lease is current, and its stage has accepted no group yet."""
        return bool(await self._leased("blame", lease))

    async def get(self, run: str) -> Run | None:
        meta = await self._redis.hgetall(_key(run, "meta"))
        if not meta:
            return None
        if int(meta[b"format"]) > FORMAT:
            raise UserError(f"{run} is in Redis in a newer format. Upgrade groupmesh to open it")
        return Run(
            name=run,
            directory=meta[b"directory"],
            config_json=meta[b"config"],
            state=RunState.Value(f"RUN_STATE_{meta[b'state'].decode().upper()}"),
            step=int(meta.get(b"step", 0)),
            metrics=json.loads(meta.get(b"metrics", "{}")),
            error=meta.get(b"error", ""),
            user_error=meta.get(b"user_error") == b"1",
            policy=PolicyVersion.FromString(meta[b"policy"]) if b"policy" in meta else None,
        )

    async def creation(self, run: str) -> bytes | None:
        """Returns the id of the request that created the run last."""
        request_id: bytes | None = await self._redis.hget(_key(run, "meta"), "request_id")
        return request_id

    async def launch(self, run: str) -> bytes | None:
        """Changes whenever the run is created again, perhaps with another config."""
        launch: bytes | None = await self._redis.hget(_key(run, "meta"), "launch")
        return launch

    async def claim_run(self, run: str, host: str) -> str:
        """Returns the launch, or nothing if there is no place."""
        return str((await self._run("claim_run", run, host) or b"").decode())

    async def keep_run(
        self, run: str, host: str, launch: str, leave: bool, engines: bytes = b""
    ) -> int | None:
        """Returns the run's step, or None if the host has no place."""
        step = await self._run("keep_run", run, host, launch, int(leave), engines)
        return None if step is None else int(step)

    async def engines(self, run: str) -> list[bytes]:
        """Returns what each host that has a place last said of its engines."""
        return list(await self._run("engines", run))

    def lock(self, name: str) -> Any:
        return self._redis.lock(f"groupmesh:lock:{name}", timeout=300, blocking_timeout=30)

    async def forget(self, run: str, slot: int, stored: bytes) -> None:
        """Has a slot sampled again, because the file of its stored group is gone."""
        await self._run("forget", run, slot, stored)

    async def value(self, run: str, key: str) -> bytes:
        return bytes(await self._redis.hget(_key(run, "rendezvous"), key) or b"")

    async def swap(self, run: str, key: str, expected: bytes | None, value: bytes) -> bytes:
        condition = int(expected is not None), expected or b""
        if (
            held := await self._run("swap", run, key, *condition, value, _RENDEZVOUS_BYTES)
        ) is None:
            raise UserError(f"a run's rendezvous may hold {_RENDEZVOUS_BYTES >> 20} MiB")
        return bytes(held)

    async def finish(
        self,
        run: str,
        token: str,
        state: Ending,
        error: str = "",
        user_error: bool = False,
        reject: bool = False,
    ) -> bool:
        if not await self._run("finish", run, token, state, error, int(user_error), int(reject)):
            return False
        await self._redis.srem(_active_key(run), run)
        if await self._redis.hget(_key(run, "meta"), "state") in (b"pending", b"running"):
            await self._redis.sadd(_active_key(run), run)  # It has been created again.
        return True

    async def attach(self, run: str, token: str) -> int:
        """Returns the attempt's number, or 0 if the run is not running."""
        return int(await self._run("attach", run, token) or 0)

    async def sync(
        self,
        run: str,
        token: str,
        policy: PolicyVersion,
        metrics: Mapping[str, float],
        saved_slots: int,
        window: range,
        rows: Mapping[int, int],
        saved_step: int = 0,
        passed_over: Sequence[int] = (),
    ) -> bool:
        progress = (policy.step, policy.SerializeToString(), json.dumps(dict(metrics)))
        most_queued = 2 * max(len(window) + len(passed_over), MAX_OPEN_SLOTS)
        slots = (
            saved_slots,
            window.start,
            window.stop,
            saved_step,
            json.dumps(passed_over),
            most_queued,
        )
        chosen = (
            x for slot, row in rows.items() for x in (slot, Group(row=row).SerializeToString())
        )
        return bool(await self._run("sync", run, token, *progress, *slots, *chosen))

    async def claim(
        self, run: str, stage: Stage.ValueType, limit: int, seconds: float
    ) -> list[ClaimedSlot]:
        prefix = secrets.token_hex(12)
        rows = await self._run("claim", run, QUEUES[stage], limit, int(seconds * 1000), prefix)
        return [
            ClaimedSlot(
                Lease(run=run, stage=stage, slot=int(slot), token=token, seconds=seconds),
                expiries,
                Group.FromString(stored),
                PolicyVersion.FromString(policy),
            )
            for slot, token, expiries, stored, policy in rows
        ]

    async def renew(self, lease: Lease) -> bool:
        return bool(await self._leased("renew", lease, int(lease.seconds * 1000)))

    async def submit(self, run: str, submissions: Sequence[Submission]) -> list[bool]:
        """Stores the groups, and returns whether each is accepted."""
        arguments: list[Any] = []
        for lease, destination, group in submissions:
            arguments += [*_holder(lease), destination, group]
        return list(map(bool, await self._run("submit", run, *arguments)))

    async def release(self, lease: Lease, failed: bool) -> Group | None:
        """After the last attempt the lease stays held, and what is stored for it is returned."""
        outcome, *stored = await self._leased("release", lease, int(failed), ATTEMPTS)
        return Group.FromString(stored[0]) if outcome == b"exhausted" else None

    async def choose(
        self, run: str, step: int, size: int, candidates: list[int], due: int
    ) -> list[int]:
        """Returns the step's slots if they are ready, and stores the choice."""
        return list(await self._run("choose", run, step, size, due, json.dumps(candidates)))

    async def read(self, run: str, slots: Sequence[int]) -> list[bytes]:
        """Returns all of the slots' groups as they are stored, or none."""
        stored: list[Any] = []
        for first in range(0, len(slots), _GROUPS_PER_REPLY):
            part = slots[first : first + _GROUPS_PER_REPLY]
            stored += await self._redis.hmget(_key(run, "scored"), list(part))
        return [] if None in stored else stored

    async def _leased(self, script: str, lease: Lease, *arguments: Any) -> Any:
        return await self._run(script, lease.run, *_holder(lease), *arguments)

    async def _run(self, script: str, run: str, *arguments: Any) -> Any:
        return await self._scripts[script]([_key(run, name) for name in _KEYS], arguments)


def _holder(lease: Lease) -> tuple[str, int, str]:
    return QUEUES[lease.stage], lease.slot, lease.token


def _key(run: str, name: str) -> str:
    """The braces are a hash tag, which keeps a run's keys on one node of a Redis cluster."""
    return f"groupmesh:{{{run}}}:{name}"


def _team_key(run_or_team: str, name: str) -> str:
    return f"groupmesh:teams/{run_or_team.split('/')[1]}:{name}"


def _active_key(run_or_team: str) -> str:
    return _team_key(run_or_team, "active")
