"""An episode's tokens: the sequences that it sampled in, exactly as they were sampled."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import grpc

from groupmesh.errors import UserError
from groupmesh.models.chat import Context
from groupmesh.process.entry import warn_user
from groupmesh.protocol.seeds import derive_seed
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse

#: It is shown each response as it comes, and ends the sampling by giving it a finish reason.
Watch = Callable[[GenerateResponse], None]
Generate = Callable[[GenerateRequest, Watch | None], Awaitable[Sequence[GenerateResponse]]]


class OutOfBudget(Exception):
    """The episode has no tokens or turns left. Uncaught, it ends the episode, which is scored."""

    def __init__(self, reason: pb.FinishReason.ValueType) -> None:
        super().__init__("no turns left" if reason == pb.FINISH_REASON_TURNS else "no tokens left")
        self.reason = reason


class OverlongPrompt(UserError):
    """The first prompt is above `rollout.prompt_length`. Uncaught, it meets `data.overlong`."""


@dataclass(frozen=True)
class Generated:
    token_ids: list[int]
    logprobs: list[float]
    #: True if the budget ended it, and not a stop token.
    cut_off: bool
    #: For each token, the likeliest ids with their logprobs, if `chat` was asked for them.
    top: list[list[tuple[int, float]]] = field(default_factory=list)
    #: How many of the context's tokens the engine did not have to compute.
    cached_tokens: int = 0


@dataclass(frozen=True)
class Grammar:
    text: str
    #: Tells if some tokens fit it.
    allows: Callable[[Sequence[int]], bool]


@dataclass(eq=False)
class Thread:
    """One sequence, while it can still grow."""

    # It holds the context, so that a turn converts only its own tokens.
    request: GenerateRequest
    sequence: pb.Sequence | None = None
    prompt_length: int = 0
    busy: bool = False
    #: How many tokens and images it had before the call that it is busy with.
    settled: tuple[int, int] = (0, 0)
    #: True if it ends in a part of a reply that nobody was given, so no conversation can go on.
    is_broken: bool = False


@dataclass(frozen=True)
class Budget:
    prompt_length: int
    # The model's, if it states one.
    context_length: int | None = None


class TokenRecord:
    def __init__(
        self, trajectory: pb.Trajectory, first: GenerateRequest, budget: Budget, generate: Generate
    ) -> None:
        """`first` has all but the tokens. Its `max_tokens` bounds all that follows a prompt."""
        self._trajectory, self._first, self._budget = trajectory, first, budget
        self._generate = generate
        self._threads: list[Thread] = []
        self._calls = self._asides = 0
        self._engine = ""
        self.latest: Thread | None = None

    def new_thread(self) -> Thread:
        request = GenerateRequest()
        request.CopyFrom(self._first)
        return Thread(request)

    def fork(self, busy: Thread) -> Thread:
        """Starts another sequence from the tokens that a thread had before its current call."""
        fork = self.new_thread()
        fork.request.token_ids.extend(busy.request.token_ids[: busy.settled[0]])
        fork.request.media.extend(busy.request.media[: busy.settled[1]])
        fork.prompt_length = busy.prompt_length
        return fork

    def aside(self, sampling: dict[str, Any]) -> "TokenRecord":
        """Returns a record that nothing reads. A judge sees a whole episode, so its prompt may
        take up as much as a prompt and a response."""
        first = self.new_thread().request
        self._asides += 1
        first.seed = derive_seed(first.seed, "aside", self._asides)
        first.session, first.group, first.group_size = "", "", 0
        first.sampling.top_logprobs = 0
        set_sampling(first, sampling)
        whole = self._budget.prompt_length + first.sampling.max_tokens
        whole = min(whole, self._budget.context_length or whole)
        return TokenRecord(pb.Trajectory(), first, Budget(whole, whole), self._generate)

    def thread_of(self, token_ids: Sequence[int]) -> Thread:
        """Returns the longest sequence that these tokens extend, or else a new one."""
        extended = (
            thread
            for thread in self._threads
            if not thread.busy
            and thread.request.token_ids == token_ids[: len(thread.request.token_ids)]
        )
        return (
            max(extended, key=lambda t: len(t.request.token_ids), default=None) or self.new_thread()
        )

    async def sample(
        self,
        thread: Thread,
        context: Context,
        most: int | None,
        ends_at: Callable[[int], bool] | None = None,
        grammar: Grammar | None = None,
        top_logprobs: int = 0,
        chunk_tokens: int = 1,
    ) -> Generated:
        """Adds context and then a sample. If that fails, the thread is as it was.

        `ends_at` is shown each token as it comes, and may end the sample there. Dropping any that
        follow biases nothing, since that depends only on the tokens that stay.
        """
        request, known = thread.request, len(thread.request.token_ids)
        added, pictures = len(context.token_ids), len(request.media)
        room = self._room(thread, added)
        request.sampling.max_tokens = min(room, most or room)
        request.sampling.top_logprobs = max(self._first.sampling.top_logprobs, top_logprobs)
        request.seed = (
            derive_seed(self._first.seed, self._calls) if self._calls else self._first.seed
        )
        request.engine, request.grammar = self._engine, grammar.text if grammar else ""
        request.chunk_tokens = chunk_tokens if ends_at else 0
        request.token_ids.extend(context.token_ids)
        request.media.extend(context.media)
        for media in request.media[pictures:]:
            media.start += known
        if not thread.busy:  # Or this goes on with a reply that has begun.
            thread.settled = known, pictures
        self._calls, thread.busy = self._calls + 1, True
        try:
            whole = await self._whole(request, ends_at, grammar)
        except BaseException:
            del request.token_ids[known:], request.media[pictures:]
            raise
        finally:
            thread.busy = False

        if thread.sequence is None:
            thread.sequence = self._trajectory.sequences.add()
            thread.sequence.segments.add(token_ids=request.token_ids, media=request.media)
            thread.prompt_length = thread.prompt_length or added
            self._threads.append(thread)
        elif added:
            thread.sequence.segments.add(token_ids=context.token_ids, media=context.media)
        top = _likeliest(whole)
        thread.sequence.segments.append(self._segment(whole, top, request.grammar))
        request.token_ids.extend(whole.token_ids)
        self._engine, self.latest = whole.engine or self._engine, thread
        return Generated(
            list(whole.token_ids),
            list(whole.logprobs),
            whole.finish_reason == pb.FINISH_REASON_LENGTH,
            [listed[:top_logprobs] for listed in top] if top_logprobs else [],
            whole.cached_tokens,
        )

    async def _whole(
        self,
        request: GenerateRequest,
        ends_at: Callable[[int], bool] | None,
        grammar: Grammar | None,
    ) -> GenerateResponse:
        """Samples, and returns all responses as one."""

        def watch(chunk: GenerateResponse) -> None:
            assert ends_at
            kept = next((n for n, token in enumerate(chunk.token_ids, 1) if ends_at(token)), 0)
            if kept:
                top = kept * request.sampling.top_logprobs
                del chunk.token_ids[kept:], chunk.logprobs[kept:], chunk.routing_hashes[kept:]
                del chunk.top_token_ids[top:], chunk.top_logprobs[top:]
                chunk.finish_reason = pb.FINISH_REASON_STOP

        try:
            whole, *rest = await self._generate(request, watch if ends_at else None)
        except grpc.aio.AioRpcError as error:
            if grammar and (error.details() or "").startswith("grammar: "):
                raise UserError(error.details()) from None
            raise
        for chunk in rest:
            whole.ClearField("policy")
            whole.MergeFrom(chunk)
        if grammar and not whole.constrained:
            _warn_unconstrained()
        elif grammar and not grammar.allows(whole.token_ids):
            raise UserError("grammar: the engine gave up on it. Simplify the schema")
        return whole

    def _segment(
        self, whole: GenerateResponse, top: list[list[tuple[int, float]]], grammar: str
    ) -> pb.Segment:
        segment = pb.Segment(token_ids=whole.token_ids)
        sampled, grammars = segment.sampled, self._trajectory.grammars
        sampled.logprobs.extend(whole.logprobs)
        sampled.policy.CopyFrom(whole.policy)
        sampled.policy.ClearField("probe")
        sampled.finish_reason = whole.finish_reason
        if count := self._first.sampling.top_logprobs:
            sampled.top_token_ids.extend(token for listed in top for token, _ in listed[:count])
            sampled.top_logprobs.extend(value for listed in top for _, value in listed[:count])
        if len(whole.routing_hashes) == len(whole.token_ids):
            sampled.routing_hashes.extend(whole.routing_hashes)
        if whole.constrained:
            if grammar not in grammars:
                grammars.append(grammar)
            sampled.grammar = list(grammars).index(grammar) + 1
        return segment

    def _room(self, thread: Thread, added: int) -> int:
        limit = self._budget.prompt_length
        if not thread.prompt_length and added > limit:
            if self._threads:
                raise OutOfBudget(pb.FINISH_REASON_LENGTH)
            raise OverlongPrompt(
                f"the prompt has {added} tokens, and rollout.prompt_length is {limit}"
            )
        end = (thread.prompt_length or added) + self._first.sampling.max_tokens
        room = min(end, self._budget.context_length or end) - len(thread.request.token_ids) - added
        if room <= 0:
            raise OutOfBudget(pb.FINISH_REASON_LENGTH)
        return room


def set_sampling(request: GenerateRequest, named: dict[str, Any]) -> None:
    """Applies those of `temperature`, `top_p`, `top_k` and `seed` that a caller names."""
    for key, value in named.items():
        if key == "seed":
            request.seed = value % 2**63
        else:
            setattr(request.sampling, key, value)
    if request.sampling.top_p == 0:  # OpenAI allows it, and it leaves only the likeliest token.
        request.sampling.temperature, request.sampling.top_p = 0, 1


def _likeliest(whole: GenerateResponse) -> list[list[tuple[int, float]]]:
    pairs = list(zip(whole.top_token_ids, whole.top_logprobs, strict=True))
    width = len(pairs) // len(whole.token_ids) if pairs else 1
    return [pairs[start : start + width] for start in range(0, len(pairs), width)]


@cache
def _warn_unconstrained() -> None:
    warn_user("the engine has no `grammar` feature, so schemas and tool_choice are not enforced")
