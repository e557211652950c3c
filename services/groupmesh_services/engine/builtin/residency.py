"""Decides whether the runner holds one policy merged, or the base model with several adapters."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection

from groupmesh.models.weights import Adapter, BaseWeights, Weights
from groupmesh.v1.types_pb2 import WEIGHTS_KIND_LORA, PolicyVersion
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.runner import Runner
from groupmesh_services.engine.builtin.tuned import TunedRunner
from groupmesh_services.engine.policies import Key, is_adapter

_BASE: Key = ("", "")
# Merging costs as much as many tokens, so it waits until one policy has had the engine this long.
_ALONE_SECONDS = 30
_REMEMBERED = 16


class Residency:
    def __init__(
        self, base: BaseWeights, runner: Runner, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._base, self._runner, self._clock = base, runner, clock
        self._merged_tower: Weights = {}
        self._tuned = runner if isinstance(runner, TunedRunner) else None
        self._merged: Key | None = None
        self._merged_adapter: Adapter | None = None
        self._holds_full_weights = False
        # When each was last asked for, and by which run.
        self._asked: OrderedDict[Key, tuple[float, str]] = OrderedDict()
        self._shared_until = float("-inf")

    def load_base(self) -> None:
        """Also at the start, so that the first request does not wait for it."""
        self._runner.load(self._base.under(PolicyVersion()))
        self._merged, self._merged_adapter, self._merged_tower = _BASE, None, {}
        self._holds_full_weights = False

    def admits(self, job: Job) -> bool:
        """Whether it can run beside the rows that there are."""
        return job.weights == self._merged or (
            self._mixes(job.policy) and not self._holds_full_weights
        )

    def prepare(self, job: Job, in_use: Collection[Key]) -> None:
        now, key, adapters = self._clock(), job.weights, self._tuned.adapters if self._tuned else {}
        recent = {k: run for k, (at, run) in self._asked.items() if now - at < _ALONE_SECONDS}
        if key != self._merged and key not in adapters:
            # A run that moves on to its next version is still alone.
            others = any(run != job.policy.run for run in recent.values() if run)
            if in_use or key in recent or others:
                self._shared_until = now + _ALONE_SECONDS
            if (
                now < self._shared_until
                and self._mixes(job.policy)
                and not self._holds_full_weights
            ):
                self._add(job, in_use)
            elif self._tuned and self._tuned.leaves_adapters_apart and is_adapter(job.policy):
                self._alone_beside_base(job)
            else:
                self._merge(job)
        self._asked[key] = now, job.policy.run
        self._asked.move_to_end(key)
        if len(self._asked) > _REMEMBERED:
            self._asked.popitem(last=False)

    def trains_tower(self, key: Key) -> bool:
        """Of weights that have been prepared, as is the next."""
        if key == self._merged:
            return bool(self._merged_tower)
        return not self._unmerged(key).factors.keys().isdisjoint(self._base.tower)

    def tower_of(self, key: Key) -> Weights:
        """Where the vision tower differs from the base model's."""
        if key == self._merged:
            return self._merged_tower
        return self._base.changed_tower(self._base.merged(self._unmerged(key)))

    def _unmerged(self, key: Key) -> Adapter:
        assert self._tuned
        return self._tuned.adapters[key].adapter

    def release(self) -> None:
        """The next request loads its weights again."""
        self._merged = self._merged_adapter = None
        self._merged_tower = {}
        self._asked.clear()
        if self._tuned:
            self._tuned.unload()
        self._base.move_to_host()

    def _mixes(self, policy: PolicyVersion) -> bool:
        return bool(self._tuned) and (not policy.uri or policy.kind == WEIGHTS_KIND_LORA)

    def _merge(self, job: Job) -> None:
        policy = job.policy
        adapter = self._base.adapter(policy) if is_adapter(policy) else None
        weights = self._base.merged(adapter) if adapter else self._base.under(policy)
        self._merged = None
        self._runner.clear()
        if self._tuned:
            self._tuned.adapters.clear()
        self._runner.load(weights)
        self._merged_tower = self._base.changed_tower(weights)
        self._merged, self._merged_adapter = job.weights, adapter
        self._holds_full_weights = bool(policy.uri) and not is_adapter(policy)

    def _alone_beside_base(self, job: Job) -> None:
        assert self._tuned
        self._tuned.clear()
        self._tuned.adapters.clear()
        if self._merged != _BASE:
            self.load_base()
        self._add(job, ())

    def _add(self, job: Job, in_use: Collection[Key]) -> None:
        assert self._tuned
        adapters = self._tuned.adapters
        for key in [key for key in self._asked if key in adapters and key not in in_use][:-3]:
            del adapters[key]
        for key in [key for key in adapters if key not in self._asked and key not in in_use]:
            del adapters[key]
        if job.policy.uri:
            self._tuned.attach(job.weights, self._base.adapter(job.policy))
        if self._merged != _BASE:
            if self._merged and self._merged_adapter:
                self._tuned.attach(self._merged, self._merged_adapter)
            self.load_base()
