"""Computes contexts, from as far on as the prefix cache holds them."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from groupmesh.vision.encoder import EncodedInputs, embed, positions
from groupmesh.vision.patches import Token
from groupmesh_services.engine.builtin.decoder import Batch, Decoder, FusedAdapter
from groupmesh_services.engine.builtin.operations import Prefill
from groupmesh_services.engine.builtin.prefix_cache import BLOCK, PrefixCache
from groupmesh_services.engine.builtin.recurrent import RecurrentStates, State
from groupmesh_services.engine.policies import Key

EncodedByScope = Mapping[Hashable, EncodedInputs]


class Context(NamedTuple):
    scope: tuple[str, str, str]
    tokens: tuple[Token, ...]

    def without_last(self, count: int) -> "Context":
        return Context(self.scope, self.tokens[: len(self.tokens) - count])


class End(NamedTuple):
    """What goes on from a context."""

    #: [tokens, hidden size], of its last token or tokens.
    hidden: Tensor
    #: For a model with linear attention.
    state: State | None


class Start(NamedTuple):
    """A prefix that has been computed."""

    span: Tensor
    end: End


class Computed(NamedTuple):
    #: The keys and values after the start.
    suffix: Tensor
    end: End
    #: How many tokens were not cached.
    new: int


class Prefiller:
    """With linear attention, a context resumes only where a state was kept: at the end of an
    earlier prompt or sample. States then take half of the cache's budget."""

    def __init__(
        self,
        decoder: Decoder,
        adapters: Mapping[Key, FusedAdapter],
        recurrent: RecurrentStates | None,
        budget_bytes: int,
    ) -> None:
        self._decoder, self._adapters, self._recurrent = decoder, adapters, recurrent
        for_states = budget_bytes // 2 if recurrent else 0
        self._blocks = PrefixCache(budget_bytes - for_states)
        self._states: LRUCache[Context, State] = LRUCache(for_states, _size_of)
        self.tokens = 0

    @property
    def bytes(self) -> int:
        return self._blocks.bytes + int(self._states.currsize)

    def clear(self) -> None:
        self._blocks.clear()
        self._states.clear()

    def cached_length(self, context: Context, last: int = 1) -> int:
        """Returns how many tokens need not be computed, given that the `last` ones must be."""
        return self._cached(context, last)[1]

    def _cached(self, context: Context, last: int) -> tuple[list[Tensor], int]:
        """Returns the context's cached blocks, and how many of their tokens can be reused."""
        blocks = self._blocks.find(*(context if self._recurrent else context.without_last(last)))
        length = min(sum(block.shape[2] for block in blocks), len(context.tokens) - last)
        if not self._recurrent:
            return blocks, length
        scope, tokens = context.scope, context.tokens[:length]
        kept = (known.tokens for known in self._states if known.scope == scope)
        starts = (
            len(known)
            for known in kept
            if known[-8:] == tokens[: len(known)][-8:] and known == tokens[: len(known)]
        )
        return blocks, max(starts, default=0)

    def compute(
        self,
        contexts: Sequence[Context],
        encoded: EncodedByScope,
        starts: Sequence[Start | None] = (),
        wanted: Sequence[int] = (),
    ) -> list[Computed]:
        """Prefills the contexts in one pass, and keeps the hidden states of their last tokens:
        one, or as many as `wanted` says."""
        if not contexts:
            return []
        starts, wanted = starts or [None] * len(contexts), wanted or [1] * len(contexts)
        prefills = list(map(self._from_cache, contexts, starts, wanted))
        lengths, decoder = [prefill.new for prefill in prefills], self._decoder
        self.tokens += sum(lengths)
        embedded, places, adapters = [], [], []
        for (scope, tokens), new in zip(contexts, lengths, strict=True):
            adapters += [self._adapters.get(scope[:2])] * new
            embedded.append(embed(decoder.embed, tokens[-new:], encoded[scope], decoder.device))
            places.append(positions(tokens, encoded[scope], decoder.axes)[:, -new:])
        recurrence = None
        if self._recurrent:
            known = map(Context.without_last, contexts, lengths)
            recurrence = self._recurrent.for_prefill([*map(self._state_at, known, starts)], lengths)
        attend = decoder.operations.for_prefill(prefills)
        batch = Batch(attend, decoder.places_of(adapters), recurrence)
        ends = zip(itertools.accumulate(lengths), wanted, strict=True)
        hidden = decoder.hidden(torch.cat(embedded), torch.cat(places, 1).to(decoder.device), batch)
        hidden = hidden[[index for end, last in ends for index in range(end - last, end)]]
        self.remember(contexts, [prefill[:2] for prefill in prefills])
        states: Sequence[State | None] = [None] * len(contexts)
        if recurrence:
            states = recurrence.ends
            for context, state in zip(contexts, recurrence.before_last, strict=True):
                self.remember_state(context.without_last(1), state)
        return [
            Computed(prefill.suffix, End(own, state), prefill.new)
            for prefill, own, state in zip(prefills, hidden.split([*wanted]), states, strict=True)
        ]

    def remember(self, contexts: Sequence[Context], spans: Sequence[Sequence[Tensor]]) -> bool:
        """Caches the contexts whose last values are finite, and returns whether all were."""
        lasts = [torch.cat([piece[-1, :, -1:] for piece in pieces], 1) for pieces in spans]
        are_finite = (
            torch.stack([last.isfinite().all() for last in lasts]).tolist() if lasts else []
        )
        for context, pieces in itertools.compress(zip(contexts, spans, strict=True), are_finite):
            self._store(context, pieces)
        return all(are_finite)

    def remember_state(self, context: Context, state: State) -> None:
        if context.tokens and _size_of(state) <= self._states.maxsize:
            self._states[context] = state

    def _from_cache(self, context: Context, start: Start | None, last: int) -> Prefill:
        """Returns room for the context's keys and values, which holds those that are cached."""
        prefix = start.span if start else self._decoder.empty_span(0)
        given = prefix.shape[2]
        suffix = self._decoder.empty_span(len(context.tokens) - given)
        blocks, cached = self._cached(context, last)
        if (known := max(cached, given)) > given:
            found = torch.cat(blocks[given // BLOCK :], 2)[:, :, given % BLOCK :]
            suffix[:, :, : known - given] = found[:, :, : known - given]
        return Prefill(prefix, suffix, len(context.tokens) - known)

    def _state_at(self, known: Context, start: Start | None) -> State:
        assert self._recurrent
        if start and start.end.state and start.span.shape[2] == len(known.tokens):
            return start.end.state
        return self._states[known] if known.tokens else self._recurrent.zeros()

    def _store(self, context: Context, pieces: Sequence[Tensor]) -> None:
        def block_at(position: int) -> Tensor:
            parts = []
            for piece in pieces:
                parts.append(piece[:, :, max(position, 0) : max(position + BLOCK, 0)])
                position -= piece.shape[2]
            return torch.cat(parts, 2)

        self._blocks.store(context.scope, context.tokens, block_at)


def _size_of(state: State) -> int:
    return state.matrices.nbytes + state.recent.nbytes
