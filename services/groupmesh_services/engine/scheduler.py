"""Continuous batching: requests join between any two tokens, and leave as they finish."""

import logging
import math
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import grpc
import torch

from groupmesh.errors import describe
from groupmesh.models.weights import Weights
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_services.engine.job import Job
from groupmesh_services.engine.runner import Runner, TokenIds
from groupmesh_services.engine.sampler import sample
from groupmesh_services.statuses import Refusal

log = logging.getLogger(__name__)
# Bounds a prefill's activations, and how long it holds up the rows that are running.
_PREFILL_TOKENS = 2048


class Scheduler:
    """Serves one policy at a time, with its adapter merged, and takes requests in order."""

    def __init__(
        self,
        runner: Runner,
        weights_of: Callable[[PolicyVersion], Weights],
        max_requests: int,
        max_cache_tokens: int,
    ) -> None:
        self._runner = runner
        self._weights_of = weights_of
        self._max_requests = max_requests
        self._max_cache_tokens = max_cache_tokens
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._loaded: tuple[str, str] | None = None
        self._stopped = False

    def submit(self, job: Job) -> None:
        """Any thread may call this."""
        self._arrivals.put(job)

    def stop(self) -> None:
        self._arrivals.put(None)

    def run(self) -> None:
        while not self._stopped:
            self.advance()

    @torch.inference_mode()
    def advance(self) -> None:
        """One token for every request that fits. With nothing to do, it sleeps."""
        self._receive(wait=not (self._running or self._waiting))
        continuing = [job.last_token for job in self._running]
        joining = self._admit()
        self._running += joining
        if not self._running:
            return
        try:
            logits = [self._runner.step(continuing)] if continuing else []
            if joining:
                logits.append(self._runner.add([job.prompt for job in joining]))
            tokens, logprobs = sample(torch.cat(logits), self._running)
            if not math.isfinite(sum(logprobs)):
                raise FloatingPointError("the model's logits are not finite")
            for job, token, logprob in zip(self._running, tokens, logprobs, strict=True):
                job.accept(token, logprob)
        except Exception as error:
            log.exception("a batch failed")
            for job in self._running:
                job.fail(Refusal(grpc.StatusCode.INTERNAL, f"engine: {describe(error)}"))
        self._drop_finished()

    def _receive(self, wait: bool) -> None:
        with suppress(queue.Empty):
            while job := self._arrivals.get(block=wait):
                self._waiting.append(job)
                wait = False
            self._stopped = True

    def _admit(self) -> list[Job]:
        joining: list[Job] = []
        prompts: set[TokenIds] = set()
        while self._waiting:
            job, batch = self._waiting[0], self._running + joining
            if job.done:
                self._waiting.popleft()
                continue
            if batch and not self._fits(job, batch):
                break
            prefill = sum(map(len, prompts)) + len(job.prompt)
            if prompts and job.prompt not in prompts and prefill > _PREFILL_TOKENS:
                break
            self._waiting.popleft()
            if self._load(job):
                joining.append(job)
                prompts.add(job.prompt)
            self._receive(wait=False)  # The rest of a step arrives while its weights load.
        return joining

    def _fits(self, job: Job, batch: list[Job]) -> bool:
        longest = max(other.full_length for other in (job, *batch))
        return (
            (job.policy.uri, job.policy.digest) == self._loaded
            and len(batch) < self._max_requests
            and (len(batch) + 1) * longest <= self._max_cache_tokens
        )

    def _load(self, job: Job) -> bool:
        """Weights load on first use, so that an engine that has restarted heals itself."""
        wanted = (job.policy.uri, job.policy.digest)
        if wanted != self._loaded:
            try:
                weights = self._weights_of(job.policy)
                self._loaded = None
                self._runner.load(weights)
            except Exception as error:
                log.warning("cannot load %s: %s", job.policy.uri, error)
                missing = isinstance(error, FileNotFoundError)
                code = grpc.StatusCode.NOT_FOUND if missing else grpc.StatusCode.FAILED_PRECONDITION
                job.fail(Refusal(code, f"cannot load the weights: {describe(error)}"))
                return False
            self._loaded = wanted
        return True

    def _drop_finished(self) -> None:
        """The last rows fill the gaps, so that few move in the cache."""
        alive = [row for row, job in enumerate(self._running) if not job.done]
        if len(alive) == len(self._running):
            return
        staying = set(alive)
        movers = (row for row in alive if row >= len(alive))
        order = [row if row in staying else next(movers) for row in range(len(alive))]
        self._runner.keep(order)
        self._running = [self._running[row] for row in order]
