"""Relays Generate streams, and continues on another engine when one breaks."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc
from grpc import StatusCode

from groupmesh import rpc
from groupmesh.process import tracing
from groupmesh.server.access import Caller, caller
from groupmesh.server.statuses import Context, Refusal, as_status, refusal_for, require
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.types_pb2 import FINISH_REASON_STOP, WEIGHTS_KIND_FULL
from groupmesh_services.gateway.admission import Admission
from groupmesh_services.gateway.pool import Member, Pool
from groupmesh_services.gateway.router import EngineState, Placement
from groupmesh_services.gateway.run_engines import Lane, RunEngines
from groupmesh_services.gateway.usage import Meter
from groupmesh_services.server.multiplex import ManyServicer
from groupmesh_services.server.resuming import go_on_after

MAX_NAME_CHARACTERS = 512
MAX_REQUESTS = 65536
_ATTEMPTS = 4
# A token of context costs an engine about this much of one that is sampled.
_CONTEXT_COST = 0.25
_WAIT_FOR_AN_ENGINE_SECONDS = 2
_ENGINE_FAULTS = (
    StatusCode.UNAVAILABLE,
    StatusCode.INTERNAL,
    StatusCode.UNKNOWN,
    StatusCode.CANCELLED,
)
# Another engine may do better, though this one is not to blame.
_WORTH_ANOTHER = (*_ENGINE_FAULTS, StatusCode.RESOURCE_EXHAUSTED, StatusCode.DATA_LOSS)
Write = Callable[[GenerateResponse], Awaitable[None]]


@dataclass
class _Relay:
    """One request, and how far it has come over all the engines that it has been on."""

    request: GenerateRequest
    pool: Pool
    write: Write
    traceparent: str
    deadline: float | None
    sampled: int = 0
    was_refused: bool = False
    last: GenerateResponse | None = None


class Gateway(ManyServicer):
    def __init__(
        self,
        pool: Pool,
        max_requests: int = MAX_REQUESTS,
        model: str = "",
        coordinator: str | None = None,
    ) -> None:
        """`model` is for requests that name none. Without it they go to any engine."""
        self.pool, self.meter, self._model = pool, Meter(), model
        # As of each team's latest request.
        self._weights: dict[str, float] = {}
        self._quotas: dict[str, int] = {}
        self._max_requests = max_requests
        self._shared = self._make_lane(pool)
        self.admission = self._shared.admission
        self.run_engines = RunEngines(coordinator, self._make_lane) if coordinator else None

    def _make_lane(self, pool: Pool) -> Lane:
        limits = self._max_requests, self._weights, self._quotas
        lane = Lane(pool, Admission(lambda: pool.capacity, *limits))
        pool.on_change = lane.admission.admit
        return lane

    async def _lane_for(self, request: GenerateRequest) -> Lane:
        policy = request.policy
        if self.run_engines and request.team and policy.run and policy.kind == WEIGHTS_KIND_FULL:
            return await self.run_engines.lane(policy.run)
        return self._shared

    def charge_to(self, who: Caller, request: GenerateRequest) -> None:
        """Engines go by the request's team to keep caches and weights apart."""
        request.team = team = who.team.name
        request.team_weight = who.team.weight
        if team:
            self._weights[team], self._quotas[team] = who.team.weight, who.team.max_requests
        if request.policy.run:
            who.check(request.policy.run)

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        async with as_status(context):
            longest = max(len(request.session), len(request.group), len(request.engine))
            require(longest <= MAX_NAME_CHARACTERS, "session, group or engine is too long")
            require(0 <= request.group_size <= 4096, "group_size must be from 0 to 4,096")
            _check_lengths(request)
            self.charge_to(caller(), request)
            remaining = context.time_remaining()
            deadline = None if remaining is None else time.monotonic() + remaining
            await self.generate(request, context.write, rpc.incoming_traceparent(context), deadline)

    async def generate(
        self, request: GenerateRequest, write: Write, traceparent: str, deadline: float | None
    ) -> None:
        sampling, context = request.sampling, len(request.token_ids)
        team, most = request.team, min(max(sampling.max_tokens, 0), 2**20)
        request.model = request.model or self._model
        with tracing.span(f"text_completion {request.model}", traceparent) as span:
            lane = await self._lane_for(request)
            relay = _Relay(request, lane.pool, write, span.traceparent, deadline)
            limit = lane.pool.context_length(request.model)
            require(
                context < limit,
                f"the prompt has {context} tokens, and the model's context is {limit}",
            )
            scored = min(max(request.prompt_logprobs, 0), context)
            await lane.admission.enter(team, most + scored + int(_CONTEXT_COST * context))
            try:
                await self._relay(relay)
            except Refusal:
                relay.was_refused = not relay.sampled
                raise
            finally:
                cached = relay.last.cached_tokens if relay.last else 0
                lane.admission.leave(team, most - relay.sampled + int(_CONTEXT_COST * cached))
                if not relay.was_refused:
                    self.meter.add(team, context, cached, relay.sampled)
            assert relay.last
            stopped = relay.last.finish_reason == FINISH_REASON_STOP
            span.set(
                {
                    "gen_ai.operation.name": "text_completion",
                    "gen_ai.request.model": request.model,
                    "gen_ai.request.max_tokens": most,
                    "gen_ai.request.temperature": sampling.temperature,
                    "gen_ai.response.finish_reasons": ("stop" if stopped else "length",),
                    "gen_ai.usage.input_tokens": context,
                    "gen_ai.usage.output_tokens": relay.sampled,
                }
            )

    async def _relay(self, relay: _Relay) -> None:
        request, pool = relay.request, relay.pool
        tried: list[EngineState] = []
        failure: Refusal | None = None
        while len(tried) < _ATTEMPTS and (placement := await self._place(pool, request, tried)):
            member = pool.members[placement.engine.address]
            relayed: list[int] = []
            try:
                await self._stream(member, relay, relayed)
                member.breaker.succeeded()
                return
            except Refusal as refusal:
                if refusal.code not in _WORTH_ANOTHER:
                    raise
                failure = refusal
                if refusal.code in _ENGINE_FAULTS:
                    member.breaker.failed(time.monotonic())
                    pool.refresh(member)
            finally:
                pool.router.release(placement)
            tried.append(placement.engine)
            if relayed:
                go_on_after(request, relayed)
        raise failure or self._no_engine(pool, request.model)

    async def _place(
        self, pool: Pool, request: GenerateRequest, tried: list[EngineState]
    ) -> Placement | None:
        router, started = pool.router, time.monotonic()
        placement = router.place(request, request.policy.uri, started, tried)
        if placement is None and not tried:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_AN_ENGINE_SECONDS):
                    while placement is None:
                        await pool.changed.wait()
                        placement = router.place(request, request.policy.uri, time.monotonic())
        return placement

    def _no_engine(self, pool: Pool, model: str) -> Refusal:
        """Callers wait out UNAVAILABLE, which a model that nobody serves must not cause."""
        served = {member.state.status.model for member in pool.members.values()}
        if model and served and "" not in served and model not in served:
            return Refusal(StatusCode.NOT_FOUND, f"no engine serves {model:.200}")
        return Refusal(StatusCode.UNAVAILABLE, "no engine is available")

    async def _stream(self, member: Member, relay: _Relay, relayed: list[int]) -> None:
        """Adds to `relayed` the tokens that reach the caller before the last response."""
        request, metadata = relay.request, rpc.trace_metadata(relay.traceparent)
        timeout = relay.deadline and relay.deadline - time.monotonic()
        stream = member.generation.Generate(request, timeout=timeout, metadata=metadata)
        member.streams.add(stream)
        try:
            while True:
                if (response := await stream.read()).finish_reason:
                    response.engine = member.state.name
                await relay.write(response)
                relay.sampled += len(response.token_ids)
                if response.finish_reason:  # Whoever it is written to may have given it one.
                    relay.last = response
                    return
                relayed += response.token_ids
        except grpc.aio.AioRpcError as error:
            failure = refusal_for(error)
            if error.code() == StatusCode.CANCELLED:
                failure = Refusal(StatusCode.UNAVAILABLE, "the engine has been taken out")
        finally:
            member.streams.discard(stream)
            stream.cancel()
        raise failure


def _check_lengths(request: GenerateRequest) -> None:
    """Bounds all that an engine would walk through, the prompt aside."""
    lists = {
        "stop_token_ids": (request.stop_token_ids, 1024),
        "media": (request.media, 4096),
        "model": (request.model, 4096),
        "policy.uri": (request.policy.uri, 4096),
        "policy.probe": (request.policy.probe.token_ids, 2**17),
    }
    for name, (given, most) in lists.items():
        require(len(given) <= most, f"{name} is longer than {most:,}")
