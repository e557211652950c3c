"""Checks requests, and passes them to an engine of any kind with their weights in place."""

import asyncio
import math
from contextlib import aclosing
from pathlib import Path

import grpc
from prometheus_client import Gauge

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.config.algorithm import MAX_TOP_LOGPROBS
from groupmesh.engines import Engine, WeightsLost
from groupmesh.errors import GroupmeshError, describe
from groupmesh.formats.policies import PROBE_TOLERANCE, policy_folder, weights_file
from groupmesh.models.files import ModelLimits
from groupmesh.process import tracing
from groupmesh.protocol.sampling import MAX_GRAMMAR_BYTES
from groupmesh.server.access import caller
from groupmesh.server.statuses import Context, Refusal, as_status, require
from groupmesh.v1 import engines_pb2 as pb
from groupmesh.v1.engines_pb2_grpc import EngineServiceServicer
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion
from groupmesh_services.engine.downloads import fetch_media
from groupmesh_services.engine.media import check_media
from groupmesh_services.engine.policies import Policies
from groupmesh_services.server.multiplex import ManyServicer

MAX_WAITING = 4096
_REQUESTS = Gauge("groupmesh_engine_requests", "That wait or run")
_CACHE_USE = Gauge("groupmesh_engine_cache_use", "The share of the KV cache that is held")
# For models, such as state-space ones, that state no limit.
_DEFAULT_CONTEXT = 2**20


class EngineServicer(ManyServicer, EngineServiceServicer):
    def __init__(
        self,
        engine: Engine,
        config: Config,
        limits: ModelLimits,
        storage: Path | None = None,
        takes_full_weights: bool = False,
    ) -> None:
        self._takes_full_weights = takes_full_weights
        self._storage = storage.resolve() if storage else None
        self._engine, self._config, self._vocabulary = engine, config, limits.vocabulary
        self._context = min(filter(None, (engine.context_length, limits.context, _DEFAULT_CONTEXT)))
        # A shared engine may round more coarsely than a team's trainer does.
        self._policies = Policies(engine, PROBE_TOLERANCE[config.dtype] if storage else 0)
        self._requests = 0

    async def watch(self) -> None:
        """Ends the process if the engine is beyond help, so that it can be started again."""
        while True:
            await asyncio.sleep(1)
            try:
                async with asyncio.timeout(2):
                    await self._engine.status()
            except GroupmeshError:
                raise
            except Exception:
                continue  # GetStatus reports it, and it may pass.

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        async with as_status(context):
            media = self._check_owner(request)
            self._check(request)
            if self._requests >= self._config.engine.max_requests + MAX_WAITING:
                raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "the engine's queue is full")
            self._requests += 1
            try:
                await fetch_media(media)
                with tracing.span("sample", rpc.incoming_traceparent(context)):
                    try:
                        await self._sample(request, context)
                    except WeightsLost:
                        await self._sample(request, context)
            except (Refusal, grpc.aio.AioRpcError):
                raise
            except Exception as error:
                raise Refusal(grpc.StatusCode.INTERNAL, f"engine: {describe(error)}") from error
            finally:
                self._requests -= 1

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        try:
            status = await self._engine.status()
        except Exception as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, describe(error))
        status.requests, status.capacity = self._requests, self._config.engine.max_requests
        _REQUESTS.set(status.requests)
        _CACHE_USE.set(status.cache_use)
        status.asleep, status.model = self._policies.asleep, self._config.model
        status.context_length = self._context
        status.policies[:] = self._policies.uris
        return pb.GetStatusResponse(status=status)

    async def Sleep(self, request: pb.SleepRequest, context: Context) -> pb.SleepResponse:
        async with as_status(context):
            await asyncio.shield(self._policies.sleep())
        return pb.SleepResponse()

    async def Wake(self, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        async with as_status(context):
            await asyncio.shield(self._policies.wake())
        return pb.WakeResponse()

    async def _sample(self, request: GenerateRequest, context: Context) -> None:
        room = self._context - len(request.token_ids)
        request.sampling.max_tokens = min(request.sampling.max_tokens, room)
        constrained = bool(request.grammar) and "grammar" in self._engine.features
        async with self._policies.using(request.policy) as policy:
            if policy is not request.policy:
                request.policy.CopyFrom(policy)
            try:
                async with aclosing(self._engine.generate(request)) as responses:
                    async for response in responses:
                        response.policy.CopyFrom(policy)
                        response.policy.ClearField("probe")
                        response.constrained = constrained
                        await context.write(response)
                        if response.finish_reason:
                            return
            except WeightsLost:
                self._policies.forget(policy)
                raise
        raise GroupmeshError("the sample ended without a finish reason")

    def _check_owner(self, request: GenerateRequest) -> list[Path]:
        """Refuses another team's files before reading any, so the answer reveals nothing. It
        returns the media's files."""
        if not caller().is_admin:
            raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "requests come through a gateway")
        media = check_media(request, self._storage) if request.media else []
        policy = request.policy
        if request.team and policy.uri:
            if not self._is_of_team(policy, request.team):
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "those weights are not the team's")
            is_taken = policy.kind == WEIGHTS_KIND_LORA or self._takes_full_weights
            require(is_taken, "shared engines take only adapters")
        return media

    def _is_of_team(self, policy: PolicyVersion, team: str) -> bool:
        uri = policy.uri
        is_plain = uri.startswith(("file://", "s3://")) and "%00" not in uri and uri.isprintable()
        if not (self._storage and is_plain):
            return False
        folder = policy_folder(policy)
        files = weights_file(folder, policy.kind), folder / "adapter_config.json"
        return all(file.resolve().is_relative_to(self._storage / team) for file in files)

    def _check(self, request: GenerateRequest) -> None:
        ids, sampling = request.token_ids, request.sampling
        require(ids, "the prompt is empty")
        require(
            len(ids) < self._context,
            f"the prompt has {len(ids)} tokens, and the model's context is {self._context}",
        )
        for tokens in (ids, request.policy.probe.token_ids):
            require(
                not tokens or (min(listed := tokens[:]) >= 0 and max(listed) < self._vocabulary),
                f"token ids must be from 0 to {self._vocabulary - 1}",
            )
        require(
            sampling.temperature == 0 or 0.01 <= sampling.temperature < math.inf,
            "temperature must be 0, or at least 0.01",
        )
        require(0 < sampling.top_p <= 1, "top_p must be above 0 and at most 1")
        require(
            sampling.max_tokens >= (0 if request.prompt_logprobs else 1),
            "max_tokens must be at least 1",
        )
        self._check_features(request)
        policy, probe = request.policy, request.policy.probe
        require(policy.uri or not policy.digest, "a policy with a digest needs a uri")
        require(
            len(probe.lengths) == len(probe.logprobs) <= 64
            and all(0 < n <= len(probe.token_ids) < self._context for n in probe.lengths),
            "the policy's probe is malformed",
        )
        require(request.chunk_tokens >= 0, "chunk_tokens cannot be negative")
        require(
            request.policy.base_revision in ("", self._config.model_revision),
            f"the policy's base model is {request.policy.base_revision:.64}, not this engine's",
        )

    def _check_features(self, request: GenerateRequest) -> None:
        most = {
            "top_k": (request.sampling.top_k, 2**31 - 1),
            "top_logprobs": (request.sampling.top_logprobs, MAX_TOP_LOGPROBS),
            "prompt_logprobs": (request.prompt_logprobs, len(request.token_ids) - 1),
        }
        for name, (value, limit) in most.items():
            if value:
                require(0 < value <= limit, f"{name} must be from 0 to {limit}")
                require(name in self._engine.features, f"this engine has no {name}")
        require(
            len(request.grammar.encode()) <= MAX_GRAMMAR_BYTES,
            f"grammar: it is above {MAX_GRAMMAR_BYTES >> 10} KiB",
        )
        require(
            not request.prompt_logprobs or not (request.media or request.chunk_tokens),
            "prompt_logprobs takes no media or chunk_tokens",
        )
