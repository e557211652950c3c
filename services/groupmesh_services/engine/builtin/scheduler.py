"""Continuous batching: requests join between any two tokens, and leave as they finish."""

import logging
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import grpc
import torch

from groupmesh.config.engine import EngineSettings
from groupmesh.errors import describe
from groupmesh.memory.advice import ENGINE_ADVICE
from groupmesh.memory.sizing import PREFILL_TOKENS
from groupmesh.models.architecture import cached_values, is_tuned, recurrent_bytes
from groupmesh.models.cuda import is_out_of_memory
from groupmesh.process.entry import warn_user
from groupmesh.process.hardware import return_freed_memory
from groupmesh.server.statuses import Refusal
from groupmesh.v1.engines_pb2 import EngineStatus
from groupmesh.vision.catalogue import TEXT_ONLY
from groupmesh.vision.encoder import tower_parameters
from groupmesh.vision.family import Family
from groupmesh_services.engine.builtin.encoder_runner import EncoderRunner
from groupmesh_services.engine.builtin.generic import GenericRunner
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.residency import Residency
from groupmesh_services.engine.builtin.runner import ModelRunner
from groupmesh_services.engine.builtin.sampler import sample
from groupmesh_services.engine.builtin.tuned import TunedRunner
from groupmesh_services.engine.builtin.turns import Turns

log = logging.getLogger(__name__)
# While teams share the engine, at most this much is prefilled between two decoding steps.
_CPU_CHUNK_TOKENS = 256


class Scheduler:
    """Takes requests as `Turns` says. Any thread may call `submit`, `call`, `status` and `stop`."""

    def __init__(
        self, model: Any, settings: EngineSettings, family: Family | None, device: torch.device
    ) -> None:
        """Takes a model that is on the host. `residency` brings its weights to the device."""
        axes = family.axes if family else 1
        self.runner: ModelRunner = (
            TunedRunner(model, device, settings.prefix_cache_mb * 2**20, axes)
            if is_tuned(model.config)
            else GenericRunner(model, device, axes)
        )
        tower = set(tower_parameters(model)) if family else ()
        self.residency = Residency(model, self.runner, device, tower)
        self.vision = EncoderRunner(model, family, self.residency) if family else None
        self._max_requests = settings.max_requests
        token_bytes = cached_values(model.config) * model.dtype.itemsize
        self._max_cache_tokens = max(settings.cache_mb * 2**20 // token_bytes, 1)
        # A row's recurrent state takes the room of so many tokens, and its prompt's as much.
        self._state_tokens: int = 2 * recurrent_bytes(model.config) // token_bytes
        self._arrivals: queue.SimpleQueue[Job | Callable[[], None] | None] = queue.SimpleQueue()
        self._waiting = Turns()
        self._chunk_tokens = _CPU_CHUNK_TOKENS if device.type == "cpu" else PREFILL_TOKENS
        self._step_seconds = 0.0
        self._running: list[Job] = []
        self._errands: list[Callable[[], None]] = []
        self._stopped = False

    @property
    def path(self) -> str:
        return self.runner.path

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def call(self, work: Callable[[], None]) -> Future[None]:
        """Runs `work` in the scheduler's thread, once no request is running."""
        outcome: Future[None] = Future()

        def errand() -> None:
            try:
                work()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._arrivals.put(errand)
        return outcome

    def stop(self) -> None:
        self._arrivals.put(None)

    def status(self) -> EngineStatus:
        return EngineStatus(
            waiting=len(self._waiting),
            cache_use=min(self._reserved(list(self._running)) / self._max_cache_tokens, 1),
            cache_bytes=self.runner.cache_bytes(),
        )

    def release_memory(self) -> None:
        self.residency.release()
        if self.vision:
            self.vision.encoder.forget()
        torch.cuda.empty_cache()
        return_freed_memory()

    def run(self) -> None:
        while not self._stopped:
            self.advance()

    @torch.inference_mode()
    def advance(self) -> None:
        """Samples one token for every request that fits. With nothing to do, it blocks."""
        self._receive(wait=not (self._running or self._waiting or self._errands))
        while self._errands and not self._running:
            self._errands.pop(0)()
        started, team = time.monotonic(), self._waiting.next_team(self._running)
        joining, has_prefilled = ([], False) if team is None else self._admit(team)
        decoded = list(self._running)
        self._compute(joining)
        seconds = time.monotonic() - started
        if team is not None and has_prefilled:
            # A GPU does not say where one part ends, so the step is taken to cost as the last did.
            step = min(self._step_seconds, seconds) if decoded else 0
            self._waiting.charge_prefill(team, seconds - step)
            seconds = step
        if decoded:
            self._waiting.charge_step(decoded, seconds)
            self._step_seconds = seconds

    def _compute(self, joining: list[Job]) -> None:
        continuing = [job.last_token for job in self._running]
        if scoring := [job for job in joining if job.to_score]:
            self._score(scoring)
            joining = [job for job in joining if not job.done]
        self._running += joining
        if not self._running:
            return
        try:
            logits = [self.runner.step(continuing)] if continuing else []
            logits += [self.runner.add(joining)] if joining else []
            draws = sample(torch.cat(logits) if joining else logits[0], self._running)
        except Exception as error:
            log.exception("a batch failed")
            refusal = self._refusal_after(error, len(self._running))
            for job in self._running:
                job.fail(refusal)
            self._running = []
            self.runner.clear()
            return
        for job in joining:
            job.encoded = {}
        routing = self.runner.routing()
        for row, (job, draw) in enumerate(zip(self._running, draws, strict=True)):
            if math.isfinite(draw.logprob):
                job.accept(draw, routing[row] if routing else None)
            else:
                job.fail(_not_finite())
        self._drop_finished()

    def _score(self, jobs: list[Job]) -> None:
        """Gives the jobs their prompts' logprobs. A failure leaves the running rows as they are."""
        try:
            scores = self.runner.score(jobs).cpu().split([job.to_score for job in jobs])
        except Exception as error:
            log.exception("a batch failed")
            refusal = self._refusal_after(error, len(jobs) + len(self._running))
            for job in jobs:
                job.fail(refusal)
            return
        for job, own in zip(jobs, scores, strict=True):
            if own.isfinite().all():
                job.accept_scores(own.tolist())
            else:
                job.fail(_not_finite())

    def _refusal_after(self, error: Exception, count: int) -> Refusal:
        """Returns the refusal for a failed batch. Out of memory, it halves later batches."""
        if not is_out_of_memory(error):
            return Refusal(grpc.StatusCode.INTERNAL, f"engine: {describe(error)}")
        if count == 1:
            reason = f"the engine ran out of memory with one request. {ENGINE_ADVICE}"
            return Refusal(grpc.StatusCode.FAILED_PRECONDITION, reason)
        self._max_requests = count // 2
        reason = f"the engine ran out of memory with {count} requests, and now takes {count // 2}"
        warn_user(f"{reason}. {ENGINE_ADVICE}")
        return Refusal(grpc.StatusCode.UNAVAILABLE, reason)

    def _receive(self, wait: bool) -> None:
        with suppress(queue.Empty):
            while arrival := self._arrivals.get(block=wait):
                if isinstance(arrival, Job):
                    self._waiting.push(arrival)
                else:
                    self._errands.append(arrival)
                wait = False
            self._stopped = True

    def _admit(self, team: str) -> tuple[list[Job], bool]:
        """Returns the team's jobs that join, and whether any work is done for the team."""
        joining: list[Job] = []
        prefills: dict[Any, int] = {}
        most = self._chunk_tokens if self._waiting.has_rivals(team) else PREFILL_TOKENS
        while waiting := self._waiting.queue_of(team):
            job, batch = waiting[0], self._running + joining
            if job.done:
                waiting.popleft()
                continue
            if batch and not self._fits(job, batch):
                if not (row := self._waiting.to_preempt(job, self._running, len(joining))):
                    break
                self._drop_finished(also=row)
                row.preempt()
                self._waiting.push(row, first=True)
                continue
            if (key := (job.scope, job.prompt, job.to_score and id(job))) not in prefills:
                cost = self.runner.to_prefill(job)
                if prefills and sum(prefills.values()) + cost > most:
                    break
                prefills[key] = cost
                if job.is_chunked and cost > most + 1:
                    if self._load(job, batch):
                        self._prefill_chunk(job, cost, most)
                    break
            waiting.popleft()
            if self._load(job, batch) and self._encode_media(job):
                joining.append(job)
            self._receive(wait=False)  # The rest of a step arrives while its weights load.
        return joining, bool(prefills)

    def _prefill_chunk(self, job: Job, left: int, tokens: int) -> None:
        """Computes the next tokens of a long prompt into the prefix cache."""
        length = len(job.prompt) - left + tokens + 1
        part, is_wanted = job.first_part(length), length > len(job.prompt) - job.to_score
        try:
            scores = self.runner.score([part]).cpu()
        except Exception as error:
            log.exception("a batch failed")
            job.fail(self._refusal_after(error, 1 + len(self._running)))
            return
        if not scores.isfinite().all():
            job.fail(_not_finite())
        elif is_wanted:
            job.accept_scores(scores.tolist())
        gained = left - self.runner.to_prefill(job)
        job.is_chunked, job.prefilled = gained > 0, job.prefilled + max(gained, 0)

    def _fits(self, job: Job, batch: list[Job]) -> bool:
        return (
            self.residency.admits(job)
            and len(batch) < self._max_requests
            and self._reserved([job, *batch]) <= self._max_cache_tokens
        )

    def _reserved(self, batch: list[Job]) -> int:
        longest = max((job.full_length for job in batch), default=0)
        return len(batch) * (longest + self._state_tokens)

    def _load(self, job: Job, batch: list[Job]) -> bool:
        try:
            self.residency.prepare(job, {other.weights for other in batch})
        except Exception as error:
            log.warning("cannot load %s: %s", job.policy.uri, error)
            missing = isinstance(error, FileNotFoundError)
            code = grpc.StatusCode.NOT_FOUND if missing else grpc.StatusCode.FAILED_PRECONDITION
            reason = (
                f"out of memory. {ENGINE_ADVICE}" if is_out_of_memory(error) else describe(error)
            )
            job.fail(Refusal(code, f"cannot load the weights: {reason}"))
            return False
        return True

    def _encode_media(self, job: Job) -> bool:
        if not job.visuals:
            return True
        try:
            if not self.vision:
                raise ValueError(TEXT_ONLY)
            job.encoded = self.vision.of(job)
        except Exception as error:
            is_bad = isinstance(error, ValueError)
            code = grpc.StatusCode.INVALID_ARGUMENT if is_bad else grpc.StatusCode.INTERNAL
            job.fail(Refusal(code, f"media: {error if is_bad else describe(error)}"))
        return not job.done

    def _drop_finished(self, also: Job | None = None) -> None:
        """Removes finished rows. The last rows fill the gaps, so that few move in the KV cache."""
        alive = [row for row, job in enumerate(self._running) if not job.done and job is not also]
        if len(alive) == len(self._running):
            return
        staying = set(alive)
        movers = (row for row in alive if row >= len(alive))
        order = [row if row in staying else next(movers) for row in range(len(alive))]
        self.runner.keep(order)
        self._running = [self._running[row] for row in order]


def _not_finite() -> Refusal:
    """That is the fault of a job's weights, so neither of the engine nor of the other rows."""
    return Refusal(grpc.StatusCode.FAILED_PRECONDITION, "the logits are not finite")
