"""One Generate request while it is being sampled."""

import copy
from collections.abc import Callable

import grpc
import numpy as np
from llguidance import LLMatcher

from groupmesh.models.grammars import GrammarError
from groupmesh.server.statuses import Refusal
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse
from groupmesh.v1.types_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from groupmesh.vision.encoder import EncodedInputs
from groupmesh.vision.patches import VisualInput, with_patches
from groupmesh_services.engine.builtin.sampler import Draw
from groupmesh_services.engine.policies import key_of


class Job:
    def __init__(
        self,
        request: GenerateRequest,
        deliver: Callable[[GenerateResponse | Refusal], object],
        matcher: LLMatcher | None = None,
    ) -> None:
        self._matcher, self.mask = matcher, matcher.compute_bitmask() if matcher else None
        self.prompt = with_patches(request.token_ids, request.media)
        self.media_uri, self.visuals = request.media_uri, list(map(VisualInput.of, request.media))
        #: Filled just before its prefill.
        self.encoded: EncodedInputs = {}
        self.policy = request.policy
        self.weights = key_of(request.policy)
        #: Cached keys and values are shared only within a scope.
        self.scope = (*self.weights, request.team)
        self.team, self.weight = request.team, request.team_weight or 1.0
        self.queued_at = 0.0
        #: Until the prefix cache turns out not to keep its parts.
        self.is_chunked = bool(request.team and not request.media)
        self.temperature = request.sampling.temperature
        self.top_p, self.top_k = request.sampling.top_p, request.sampling.top_k
        self.top_logprobs = request.sampling.top_logprobs
        #: This many of the prompt's last tokens are still to be scored.
        self.to_score = request.prompt_logprobs
        self.random = np.random.default_rng(request.seed)
        self.full_length = len(self.prompt) + request.sampling.max_tokens
        self.last_token = -1
        self.cached_tokens = 0
        #: Tokens that were computed in chunks, and so only seem to have been cached.
        self.prefilled = 0
        # Also set from the server's thread, when the caller goes away.
        self.done = False
        self._given, self._sampled = len(self.prompt), list[int]()
        self._stop_ids = frozenset(request.stop_token_ids)
        self._chunk_tokens = request.chunk_tokens
        self._left = request.sampling.max_tokens
        self._chunk = GenerateResponse()
        self._deliver = deliver

    def accept_scores(self, logprobs: list[float]) -> None:
        self._chunk.prompt_logprobs.extend(logprobs)
        self.to_score -= len(logprobs)
        if not self.to_score and not self._left:
            self.done, self._chunk.finish_reason = True, FINISH_REASON_LENGTH
            self._deliver(self._chunk)

    def accept(self, draw: Draw, routing_hash: int | None = None) -> None:
        chunk, token = self._chunk, draw.token
        chunk.token_ids.append(token)
        chunk.logprobs.append(draw.logprob)
        if routing_hash is not None:
            chunk.routing_hashes.append(routing_hash)
        if self.top_logprobs:
            chunk.top_token_ids.extend(draw.top_token_ids)
            chunk.top_logprobs.extend(draw.top_logprobs)
        self.last_token = token
        self._sampled.append(token)
        self._left -= 1
        if token in self._stop_ids:
            chunk.finish_reason = FINISH_REASON_STOP
        elif not self._left:
            chunk.finish_reason = FINISH_REASON_LENGTH
        elif self._matcher:
            self._matcher.consume_token(token)
            self.mask = self._matcher.compute_bitmask()
            if self._matcher.is_error():
                error = GrammarError.of(self._matcher.get_error())
                self.fail(Refusal(grpc.StatusCode.INVALID_ARGUMENT, f"grammar: {error}"))
                return
        if chunk.finish_reason:
            self.done = True
            chunk.cached_tokens = max(min(self.cached_tokens, self._given) - self.prefilled, 0)
        if chunk.finish_reason or len(chunk.token_ids) == self._chunk_tokens:
            self._chunk = GenerateResponse()
            self._deliver(chunk)

    def preempt(self) -> None:
        """Makes what it has sampled part of its prompt, so that it can go on in another row."""
        self.prompt, self._sampled = (*self.prompt, *self._sampled), []

    def first_part(self, length: int) -> "Job":
        """Returns a job that scores a start of the prompt: what is wanted of it, or one token."""
        part = copy.copy(self)
        part.prompt = self.prompt[:length]
        part.to_score = max(length - (len(self.prompt) - self.to_score), 1)
        return part

    def fail(self, refusal: Refusal) -> None:
        self.done = True
        self._deliver(refusal)
