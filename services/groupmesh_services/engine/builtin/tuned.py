"""The runner of the tuned path: continuous batching, in which rows join and leave any time.

A row's KV cache is a prefix, which it shares with the other samples of its prompt, and its own
suffix. Without compiled kernels, prefixes are empty.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from groupmesh.memory.sizing import SCORED_ROWS
from groupmesh.models.architecture import is_plain_decoder, recurrent_layers
from groupmesh.models.cuda import is_out_of_memory, passes_check, step_aside, to_device
from groupmesh.models.weights import Adapter, Weights
from groupmesh.vision.encoder import EncodedInput, positions
from groupmesh.vision.patches import VisualInput
from groupmesh_services.engine.builtin.decoder import Decoder, FusedAdapter, Step
from groupmesh_services.engine.builtin.graphs import Graphs, compare_with_eager
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.kv_cache import KVCache
from groupmesh_services.engine.builtin.llama_decoder import LlamaDecoder
from groupmesh_services.engine.builtin.prefill import Context, EncodedByScope, End, Prefiller, Start
from groupmesh_services.engine.builtin.recurrent import RecurrentStates
from groupmesh_services.engine.builtin.sampler import log_probs_of
from groupmesh_services.engine.builtin.transformers_decoder import TransformersDecoder
from groupmesh_services.engine.builtin.triton_operations import TritonOperations
from groupmesh_services.engine.policies import Key

_REMEMBERED_PREFIXES = 256
# New prompts that start alike for this long are computed one after another, through the cache.
_WORTH_WAITING = 64
# Suffixes get room for up to so many tokens at a time.
_SPARE_LENGTH = 256
_GRAPHS = "CUDA graphs"


@dataclass
class _Row:
    prompt: Context
    prefix: Context
    # A sibling that arrives later goes on from it.
    prompt_end: End
    # The first sampled token's position id. Images may take fewer positions than tokens.
    position: int
    sampled: list[int]
    # Equal for rows with the same prompt and the same tokens so far.
    lineage: Hashable


class TunedRunner:
    def __init__(
        self, model: Any, device: torch.device, prefix_cache_bytes: int, axes: int = 1
    ) -> None:
        kind = LlamaDecoder if is_plain_decoder(model.config) else TransformersDecoder
        self._decoder: Decoder = kind(model, device, axes)
        self.parameters_in_model = [self._decoder.embedding_name]  # A vision family looks at it.
        self._shares_prefixes = self._decoder.operations.reads_prefixes
        self._graphs: Graphs | None = None
        is_on_gpu = isinstance(self._decoder.operations, TritonOperations)
        self._may_try_graphs = is_on_gpu and self._decoder.suits_graphs
        self._lineages = itertools.count()
        self.adapters: dict[Key, FusedAdapter] = {}
        self._states: RecurrentStates | None = None
        if recurrent_layers(model.config):
            self._states = RecurrentStates(model.config, device, self._decoder.operations)
        self._prefiller = Prefiller(self._decoder, self.adapters, self._states, prefix_cache_bytes)
        self._rows: list[_Row] = []
        self._suffixes, self._prefixes = KVCache(8, masked=not self._shares_prefixes), KVCache(4)
        # For each prefix that is in `_prefixes`, in the same order.
        self._prefix_ends: dict[Context, End] = {}
        self._recent_prefixes: LRUCache[Context, None] = LRUCache(_REMEMBERED_PREFIXES)
        self._source_of: Sequence[int] = ()
        self._routing: Tensor | None = None

    @property
    def prefilled_tokens(self) -> int:
        return self._prefiller.tokens

    @property
    def path(self) -> str:
        return self._decoder.operations.name + (f", {_GRAPHS}" if self._graphs else "")

    def load(self, weights: Weights) -> None:
        self._decoder.load(weights)
        if self._may_try_graphs:
            self._may_try_graphs = False
            if passes_check(_GRAPHS, lambda: compare_with_eager(self._decoder)):
                self._graphs = Graphs(self._decoder)

    def attach(self, key: Key, adapter: Adapter) -> None:
        self.adapters[key] = self._decoder.fuse(adapter)

    def detach(self, key: Key) -> None:
        del self.adapters[key]

    def unload(self) -> None:
        if self._graphs:
            self._graphs.clear()
        self.adapters.clear()
        self._decoder.unload()

    def clear(self) -> None:
        self._prefiller.clear()
        self._routing = None
        if self._states:
            self._states.keep([])
        self._recent_prefixes.clear()
        self._rows, self._prefix_ends = [], {}
        self._suffixes.keep([])
        self._prefixes.keep([])

    def cache_bytes(self) -> int:
        running = self._suffixes.tensor.nbytes + self._prefixes.tensor.nbytes
        return running + self._prefiller.bytes + (self._states.bytes if self._states else 0)

    def to_prefill(self, job: Job) -> int:
        cached = self._prefiller.cached_length(Context(job.scope, job.prompt), 1 + job.to_score)
        return len(job.prompt) - cached

    def score(self, jobs: Sequence[Job]) -> Tensor:
        encoded: EncodedByScope = {job.scope: {} for job in jobs}
        # What several have in common, such as a group's prompt, goes through the cache.
        starts = Counter(Context(job.scope, job.prompt[: -1 - job.to_score]) for job in jobs)
        shared = [
            start
            for start, count in starts.items()
            if count > 1 and self._prefiller.cached_length(start) < len(start.tokens) - 1
        ]
        self._prefiller.compute(shared, encoded)
        contexts = [Context(job.scope, job.prompt[:-1]) for job in jobs]
        results = self._prefiller.compute(contexts, encoded, wanted=[j.to_score for j in jobs])
        hidden = torch.cat([result.end.hidden for result in results])
        targets = [token for job in jobs for token in job.prompt[-job.to_score :]]
        parts = (slice(start, start + SCORED_ROWS) for start in range(0, len(targets), SCORED_ROWS))
        owners = [job for job in jobs for _ in range(job.to_score)]
        return torch.cat(
            [log_probs_of(self._logits(hidden[p], owners[p]), targets[p]) for p in parts]
        )

    def add(self, jobs: Sequence[Job]) -> Tensor:
        prompts = [Context(job.scope, job.prompt) for job in jobs]
        encoded: dict[Hashable, dict[VisualInput, EncodedInput]] = {job.scope: {} for job in jobs}
        for job in jobs:
            encoded[job.scope] |= job.encoded
        prefix_of = {row.prompt: row.prefix for row in self._rows}
        ends = {row.prompt: row.prompt_end for row in self._rows}
        after = {row.prompt: row.position for row in self._rows}
        suffixes = {
            row.prompt: self._suffixes[n][:, :, : self._own(row)]
            for n, row in enumerate(self._rows)
        }
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in prefix_of]
        prefix_of |= {prompt: self._prefix_for(prompt) for prompt in new}
        computed = self._add_prefixes([prefix_of[prompt] for prompt in new], encoded)
        index_of = {prefix: index for index, prefix in enumerate(self._prefix_ends)}

        longer = [prompt for prompt in new if prompt != prefix_of[prompt]]
        starts = [
            Start(self._prefixes[index_of[p]], self._prefix_ends[p]) if p.tokens else None
            for p in map(prefix_of.__getitem__, longer)
        ]
        results = self._prefiller.compute(longer, encoded, starts)
        for prompt, result in zip(longer, results, strict=True):
            suffixes[prompt], ends[prompt], computed[prompt] = result
        for job, prompt in zip(jobs, prompts, strict=True):
            prefix = prefix_of[prompt]
            if prompt not in ends:
                suffixes[prompt], ends[prompt] = (
                    self._prefixes[index_of[prefix]][:, :, :0],
                    self._prefix_ends[prefix],
                )
            job.cached_tokens = len(job.prompt) - computed.pop(prompt, 0) - computed.pop(prefix, 0)
            if prompt not in after:
                after[prompt] = (
                    int(positions(job.prompt, job.encoded, self._decoder.axes).max()) + 1
                )
            self._rows.append(_Row(prompt, prefix, ends[prompt], after[prompt], [], prompt))
        longest = max(job.full_length - len(job.prompt) for job in jobs)
        self._suffixes.extend([suffixes[prompt] for prompt in prompts], min(longest, _SPARE_LENGTH))
        if self._states:
            self._states.extend([state for prompt in prompts if (state := ends[prompt].state)])
        return self._logits(torch.cat([ends[prompt].hidden for prompt in prompts]), jobs)

    def _logits(self, hidden: Tensor, jobs: Sequence[Job]) -> Tensor:
        adapted = self._decoder.places_of([self.adapters.get(job.weights) for job in jobs])
        return self._decoder.logits(hidden, adapted)

    def step(self, tokens: Sequence[int]) -> Tensor:
        suffixes, rows = self._suffixes, self._rows
        suffixes.reserve(len(rows), max(suffixes.lengths) + 1, _SPARE_LENGTH, suffixes[0])
        index_of = {prefix: index for index, prefix in enumerate(self._prefix_ends)}
        prefix_of = [index_of[row.prefix] for row in rows] if index_of else []
        # Samples that have not yet diverged are computed once.
        sources: dict[tuple[Hashable, int], int] = {}
        source_of = [
            sources.setdefault((row.lineage, token), len(sources))
            for row, token in zip(rows, tokens, strict=True)
        ]
        distinct = dict(zip(source_of, rows, strict=True)).values()
        step = Step(
            tokens=[token for _, token in sources],
            positions=[row.position + len(row.sampled) for row in distinct],
            adapters=[self.adapters.get(row.prompt.scope[:2]) for row in distinct],
            suffixes=suffixes,
            prefixes=self._prefixes,
            prefix_of=prefix_of,
            source_of=source_of,
            recurrence=self._states.for_step(source_of) if self._states else None,
        )
        logits = self._logits_after(step)
        self._source_of, self._routing = source_of, self._decoder.routing
        lineages = [next(self._lineages) for _ in sources]
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            row.sampled.append(token)
            row.lineage = lineages[source_of[index]]
            suffixes.lengths[index] += 1
        if len(logits) == len(rows):
            return logits
        return logits.index_select(0, to_device(source_of, logits.device))

    def routing(self) -> list[int] | None:
        if not self._decoder.has_experts:
            return None
        hashes = [] if self._routing is None else self._routing.tolist()
        self._routing = None
        stepped = [hashes[source] for source in self._source_of] if hashes else []
        return stepped + [0] * (len(self._rows) - len(stepped))

    def _logits_after(self, step: Step) -> Tensor:
        if self._graphs:
            try:
                return self._graphs.step(step)
            except Exception as error:
                if is_out_of_memory(error):
                    self._graphs.clear()
                    raise
                self._graphs = None
                step_aside(_GRAPHS, error)
        return self._decoder.step(step)

    def keep(self, rows: Sequence[int]) -> None:
        index_of = {prefix: index for index, prefix in enumerate(self._prefix_ends)}
        ended, spans = [], []
        for index in set(range(len(self._rows))) - set(rows):
            row = self._rows[index]
            pieces = [self._prefixes[index_of[row.prefix]]] if row.prefix.tokens else []
            ended.append(Context(row.prompt.scope, (*row.prompt.tokens, *row.sampled)))
            spans.append([*pieces, self._suffixes[index]])
            if self._states:
                self._prefiller.remember_state(ended[-1], self._states.copy_of(index))
        is_sound = self._prefiller.remember(ended, spans)
        if self._states:
            self._states.keep(rows)
        self._rows = [self._rows[index] for index in rows]
        self._suffixes.keep(rows)
        needed = {row.prefix for row in self._rows}
        self._prefixes.keep([index for prefix, index in index_of.items() if prefix in needed])
        self._prefix_ends = {
            prefix: end for prefix, end in self._prefix_ends.items() if prefix in needed
        }
        if not is_sound:
            self._suffixes.scrub()

    def _own(self, row: _Row) -> int:
        return len(row.prompt.tokens) - len(row.prefix.tokens)

    def _prefix_for(self, prompt: Context) -> Context:
        """Picks the shared prefix. For a later turn, that is the prompt its group began with."""
        if not self._shares_prefixes:
            return Context(prompt.scope, ())
        known = itertools.chain(self._prefix_ends, self._recent_prefixes)
        starts = (
            prefix
            for prefix in known
            if prefix.scope == prompt.scope and prefix.tokens == prompt.tokens[: len(prefix.tokens)]
        )
        prefix = max(starts, key=lambda found: len(found.tokens), default=prompt)
        self._recent_prefixes[prefix] = None
        return prefix

    def _add_prefixes(
        self, prefixes: Sequence[Context], encoded: EncodedByScope
    ) -> dict[Context, int]:
        """Prefills the shared prefixes that are new, and returns the tokens computed for each."""
        waiting = [
            prefix
            for prefix in dict.fromkeys(prefixes)
            if prefix.tokens and prefix not in self._prefix_ends
        ]
        counts = {}
        while waiting:
            wave: dict[Hashable, Context] = {}
            for prefix in waiting:
                cached = self._prefiller.cached_length(prefix)
                start = Context(prefix.scope, prefix.tokens[: cached + _WORTH_WAITING])
                wave.setdefault(prefix if self._states else start, prefix)
            results = self._prefiller.compute(list(wave.values()), encoded)
            self._prefixes.extend([span for span, _, _ in results])
            for prefix, (_, end, counts[prefix]) in zip(wave.values(), results, strict=True):
                self._prefix_ends[prefix] = end
            waiting = [prefix for prefix in waiting if prefix not in counts]
        return counts
