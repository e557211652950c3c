"""Checks Generate requests, and passes them to the scheduler's thread."""

import asyncio
import math
from typing import Any

from groupmesh.config.schema import Engine as EngineSettings
from groupmesh.models.loading import is_plain_decoder
from groupmesh.models.weights import BaseWeights
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.generation_pb2_grpc import GenerationServiceServicer
from groupmesh_services.engine.generic import GenericRunner
from groupmesh_services.engine.job import Job
from groupmesh_services.engine.scheduler import Scheduler
from groupmesh_services.engine.tuned import TunedRunner
from groupmesh_services.serving import Context
from groupmesh_services.statuses import Refusal, as_status, require

# For models, such as state-space ones, that state no limit.
_DEFAULT_CONTEXT = 2**20


class Engine(GenerationServiceServicer):
    def __init__(self, model: Any, settings: EngineSettings, revision: str = "") -> None:
        config = model.config.get_text_config()
        self._revision = revision
        self._vocabulary = model.get_input_embeddings().num_embeddings
        self._context = getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT
        self.runner = TunedRunner(model) if is_plain_decoder(model.config) else GenericRunner(model)
        self.scheduler = Scheduler(
            self.runner,
            BaseWeights(model).under,
            settings.max_requests,
            settings.cache_mb * 2**20 // (_cached_values(config) * model.dtype.itemsize),
        )

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        async with as_status(context):
            self._check(request)
            loop = asyncio.get_running_loop()
            results: asyncio.Queue[GenerateResponse | Refusal] = asyncio.Queue()
            job = Job(
                request, self._context, lambda r: loop.call_soon_threadsafe(results.put_nowait, r)
            )
            self.scheduler.submit(job)
            try:
                while True:
                    result = await results.get()
                    if isinstance(result, Refusal):
                        raise result
                    await context.write(result)
                    if result.finish_reason:
                        return
            finally:
                job.done = True

    def _check(self, request: GenerateRequest) -> None:
        ids, sampling = request.token_ids, request.sampling
        require(ids, "the prompt is empty")
        require(
            len(ids) < self._context,
            f"the prompt has {len(ids)} tokens, and the model's context is {self._context}",
        )
        require(
            min(ids) >= 0 and max(ids) < self._vocabulary,
            f"token ids must be from 0 to {self._vocabulary - 1}",
        )
        require(
            sampling.temperature == 0 or 1e-4 <= sampling.temperature < math.inf,
            "temperature must be 0, or at least 0.0001",
        )
        require(0 < sampling.top_p <= 1, "top_p must be above 0 and at most 1")
        require(sampling.max_tokens > 0, "max_tokens must be at least 1")
        require(
            request.policy.base_revision in ("", self._revision),
            f"the policy's base model is {request.policy.base_revision:.64}, not this engine's",
        )


def _cached_values(config: Any) -> int:
    """Keys and values for one token. It is an estimate for models with unusual attention."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * kv_heads * width)
