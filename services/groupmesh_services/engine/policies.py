"""Tracks an engine's weights. They load on first use, so an engine that restarted heals itself."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from statistics import fmean

import grpc

from groupmesh import rpc
from groupmesh.engines import Engine
from groupmesh.errors import describe
from groupmesh.formats.policies import policy_folder, weights_files
from groupmesh.server.statuses import Refusal
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion, Sampling
from groupmesh_services.engine.downloads import Downloads

log = logging.getLogger(__name__)
Key = tuple[str, str]
_IDLE_ADAPTERS = 4
_REFUSED_SECONDS = 30


def key_of(policy: PolicyVersion) -> Key:
    return policy.uri, policy.digest


def is_adapter(policy: PolicyVersion) -> bool:
    return bool(policy.uri) and policy.kind == WEIGHTS_KIND_LORA


class Policies:
    """Swaps an engine's weights: adapters beside running requests, and all else after those end."""

    def __init__(self, engine: Engine, least_tolerance: float = 0) -> None:
        self._engine, self._least_tolerance = engine, least_tolerance
        # What the adapters sit on: the base model, or a run's full weights. None if unknown.
        self._whole: PolicyVersion | None = PolicyVersion()
        self._adapters: OrderedDict[Key, PolicyVersion] = OrderedDict()
        self._verified: set[Key] = set()
        self._users: Counter[Key] = Counter()
        self._changing = asyncio.Lock()
        self._idle, self._awake = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._awake.set()
        self._draining, self._downloads = False, Downloads()
        # The last weights that failed their probe, and until when that verdict stands.
        self._refused: tuple[Key, float, Refusal | None] = ("", ""), 0.0, None

    @property
    def uris(self) -> list[str]:
        return [p.uri for p in (self._whole, *self._adapters.values()) if p and p.uri]

    @property
    def asleep(self) -> bool:
        return not self._awake.is_set()

    @asynccontextmanager
    async def using(self, wanted: PolicyVersion) -> AsyncIterator[PolicyVersion]:
        """Holds weights loaded during the block, and yields the version that really samples."""
        while (policy := self._ready(wanted)) is None:
            await self._downloads.fetch(wanted, self.uris)
            await self._awake.wait()
            # Shielded, so that a caller who leaves does not stop a load half-way.
            await asyncio.shield(self._prepare(wanted))
        key = key_of(policy)
        self._users[key] += 1
        self._idle.clear()
        try:
            yield policy
        finally:
            self._users.subtract([key])
            if not self._users[key]:
                del self._users[key]
            if not self._users:
                self._idle.set()

    def forget(self, policy: PolicyVersion) -> None:
        self._verified.discard(key_of(policy))
        if is_adapter(policy):
            self._adapters.pop(key_of(policy), None)
        else:
            self._whole = None

    async def sleep(self) -> None:
        async with self._changing:
            if not self.asleep:
                async with self._drained():
                    await self._engine.sleep()
                    self._awake.clear()

    async def wake(self) -> None:
        async with self._changing:
            if self.asleep:
                await self._engine.wake()
                self._verified.clear()  # Some engines wake with the weights from the disk.
                self._awake.set()

    def _ready(self, wanted: PolicyVersion) -> PolicyVersion | None:
        whole, key = self._whole, key_of(wanted)
        if self._draining or self.asleep or whole is None:
            return None
        if is_adapter(wanted):
            if whole.uri or key not in self._adapters or key not in self._verified:
                return None
            self._adapters.move_to_end(key)
            return wanted
        policy = whole if _supersedes(whole, wanted) else wanted
        is_loaded = key_of(whole) == key_of(policy)
        return (
            policy if is_loaded and (not policy.uri or key_of(policy) in self._verified) else None
        )

    async def _prepare(self, wanted: PolicyVersion) -> None:
        async with self._changing:
            if self.asleep or self._ready(wanted):
                return
            key, until, refusal = self._refused
            if key == key_of(wanted) and time.monotonic() < until and refusal:
                raise refusal  # Or each of a step's requests would load it again.
            if self._whole and not is_adapter(wanted) and _supersedes(self._whole, wanted):
                wanted = self._whole
            try:
                await self._load(wanted)
                await self._verify(wanted)
            except Refusal as failure:
                if failure.code == grpc.StatusCode.DATA_LOSS:
                    self._refused = key_of(wanted), time.monotonic() + _REFUSED_SECONDS, failure
                raise
            except Exception as error:
                missing = isinstance(error, FileNotFoundError)
                code = grpc.StatusCode.NOT_FOUND if missing else grpc.StatusCode.FAILED_PRECONDITION
                raise Refusal(code, f"cannot load the weights: {describe(error)}") from error

    async def _load(self, wanted: PolicyVersion) -> None:
        whole = PolicyVersion() if is_adapter(wanted) else wanted
        if wanted.uri and wanted.uri not in self.uris:
            weights_files(policy_folder(wanted), wanted.kind)[0].stat()
        if self._whole is None or key_of(self._whole) != key_of(whole):
            async with self._drained():
                self._whole = None
                self._verified.clear()
                await self._engine.load(
                    whole, policy_folder(whole) if whole.uri else self._engine.model
                )
                self._whole = whole
        if is_adapter(wanted) and key_of(wanted) not in self._adapters:
            idle = [key for key in self._adapters if key not in self._users]
            for key in idle[: max(len(idle) - _IDLE_ADAPTERS + 1, 0)]:
                if key not in self._users and (old := self._adapters.pop(key, None)):
                    self._verified.discard(key)
                    await self._engine.unload(old)
            await self._engine.load(wanted, policy_folder(wanted))
            self._adapters[key_of(wanted)] = wanted

    async def _verify(self, policy: PolicyVersion) -> None:
        """Checks weights by sampling their probe, since vLLM can report a load that did nothing."""
        probe = policy.probe

        async def likeliest(length: int) -> float:
            sampling = Sampling(temperature=0, top_p=1, max_tokens=1)
            request = GenerateRequest(
                token_ids=probe.token_ids[:length], sampling=sampling, policy=policy
            )
            async with aclosing(self._engine.generate(request)) as responses:
                return (await anext(responses)).logprobs[0]

        if probe.lengths:
            found = await rpc.gather(map(likeliest, probe.lengths))
            gap = fmean(abs(a - b) for a, b in zip(found, probe.logprobs, strict=True))
            log.info("step %d of %s: the probe differs by %.5f", policy.step, policy.run, gap)
            tolerance = max(probe.tolerance, self._least_tolerance)
            if not gap <= tolerance:
                self.forget(policy)
                raise Refusal(
                    grpc.StatusCode.DATA_LOSS,
                    f"the engine does not have the weights of step {policy.step}: its logprobs are "
                    f"{gap:.3f} from the trainer's, and rounding explains {tolerance:g}",
                )
        self._verified.add(key_of(policy))

    @asynccontextmanager
    async def _drained(self) -> AsyncIterator[None]:
        self._draining = True
        try:
            await self._idle.wait()
            yield
        finally:
            self._draining = False


def _supersedes(loaded: PolicyVersion, wanted: PolicyVersion) -> bool:
    """Returns whether `loaded` is a later step of the run. Going back to `wanted` would thrash."""
    same_line = (loaded.run, loaded.attempt) == (wanted.run, wanted.attempt)
    return bool(loaded.uri and wanted.run) and same_line and loaded.step > wanted.step
