"""Passes requests to the scheduler's thread."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import torch
from llguidance import LLMatcher

from groupmesh.config import Config
from groupmesh.engines import Engine
from groupmesh.errors import GroupmeshError, describe
from groupmesh.memory.advice import ENGINE_ADVICE
from groupmesh.models.cuda import out_of_memory_errors, use_device
from groupmesh.models.grammars import GrammarError, Grammars
from groupmesh.models.loading import load_model, one_thread, pick_device, pick_dtype
from groupmesh.protocol.sampling import FEATURES
from groupmesh.server.statuses import Refusal
from groupmesh.v1.engines_pb2 import EngineStatus
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh.vision.catalogue import family_of
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.scheduler import Scheduler

log = logging.getLogger(__name__)


class BuiltInEngine(Engine):
    features = FEATURES

    def __init__(self, model: Path, config: Config, index: int = 0) -> None:
        super().__init__(model)
        self._config, self._index = config, index
        # One thread does all of the torch work, because each that computes gets its own pool.
        self._thread = ThreadPoolExecutor(1)
        self._grammars = Grammars.of(model)
        self._running: asyncio.Future[None] | None = None

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self.scheduler = await loop.run_in_executor(self._thread, self._build)
        self._running = loop.run_in_executor(self._thread, self.scheduler.run)

    async def load(self, policy: PolicyVersion, folder: Path) -> None:
        """Does nothing: the scheduler's thread loads the weights with their first request."""

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[GenerateResponse | Refusal] = asyncio.Queue()
        matcher = await self._matcher(request.grammar)
        job = Job(
            request, lambda sent: loop.call_soon_threadsafe(results.put_nowait, sent), matcher
        )
        self.scheduler.submit(job)
        try:
            while True:
                if isinstance(result := await results.get(), Refusal):
                    raise result
                yield result
        finally:
            job.done = True

    async def status(self) -> EngineStatus:
        if self._running and self._running.done() and (error := self._running.exception()):
            raise GroupmeshError(f"the scheduler stopped: {describe(error)}")
        return self.scheduler.status()

    async def sleep(self) -> None:
        await self._between_batches(self.scheduler.release_memory)

    async def close(self) -> None:
        if self._running:
            self.scheduler.stop()
            await asyncio.wait([self._running])

    async def _matcher(self, grammar: str) -> LLMatcher | None:
        """Compiles outside the scheduler's thread, so that a large grammar holds up no batch."""
        try:
            return await asyncio.to_thread(self._grammars.matcher, grammar) if grammar else None
        except GrammarError as error:
            raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, f"grammar: {error}") from None

    async def _between_batches(self, work: Callable[[], Any]) -> None:
        await asyncio.wrap_future(self.scheduler.call(work))

    @one_thread()
    def _build(self) -> Scheduler:
        use_device(device := pick_device(self._index))
        family = family_of(self.model, self._config.vision.family)
        dtype = pick_dtype(self._config.dtype, device)
        with out_of_memory_errors("the engine", ENGINE_ADVICE):
            model = load_model(
                self.model, dtype, torch.device("cpu"), multimodal=family is not None
            )
            with torch.inference_mode():
                scheduler = Scheduler(model, self._config.engine, family, device)
                scheduler.residency.load_base()
        log.info("sampling on %s in %s, with %s", device, dtype, scheduler.path)
        return scheduler
