"""Decides which weights are on the device: one whole model, and the adapters beside it."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Collection
from typing import Any

import torch

from groupmesh.models.weights import Adapter, BaseWeights, install
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_services.engine.builtin.job import Job
from groupmesh_services.engine.builtin.runner import ModelRunner
from groupmesh_services.engine.policies import Key, is_adapter

log = logging.getLogger(__name__)
_BASE: Key = ("", "")
_IDLE_ADAPTERS = 3


class Residency:
    """Loads weights. The base stays on the host, so the device has one copy, which sleep drops."""

    def __init__(
        self, model: Any, runner: ModelRunner, device: torch.device, tower: Collection[str] = ()
    ) -> None:
        self._model, self._runner, self._device = model, runner, device
        self._base = BaseWeights(model, tower)
        # Those that transformers' own modules compute with, and so must hold.
        self._in_model = {*tower, *runner.parameters_in_model}
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        #: The base model or a run's full weights. None while the device has neither.
        self._whole: Key | None = None
        self._whole_trains_tower = False
        # Each adapter's run and its part for the vision encoder, least recently used first.
        self._adapters: OrderedDict[Key, tuple[str, Adapter]] = OrderedDict()
        self._superseded: deque[Key] = deque(maxlen=16)
        self._versions_overlap = False

    def load_base(self) -> None:
        """Loads the base model at startup, so that the first request does not wait for it."""
        self._load(PolicyVersion(), _BASE)

    def admits(self, job: Job) -> bool:
        """Returns whether the job needs the whole model that is already on the device."""
        return _whole_of(job) == self._whole

    def prepare(self, job: Job, in_use: Collection[Key]) -> None:
        started, policy = time.monotonic(), job.policy
        if is_new := not self.admits(job):
            self._load(PolicyVersion() if is_adapter(policy) else policy, _whole_of(job))
        if is_adapter(policy):
            if is_new := job.weights not in self._adapters:
                self._attach(job, in_use)
            self._adapters.move_to_end(job.weights)
        if is_new:
            log.info("loaded %s in %.3f s", policy.uri or "the base", time.monotonic() - started)

    def tower_adapter(self, key: Key) -> Adapter | None:
        """Returns the vision encoder's part of a prepared adapter, or None if it has none."""
        adapter = self._adapters[key][1] if key in self._adapters else None
        return adapter if adapter and adapter.factors else None

    def trains_tower(self, key: Key) -> bool:
        return self._whole_trains_tower or self.tower_adapter(key) is not None

    def release(self) -> None:
        """Leaves nothing on the device. The next request loads its weights again."""
        self._whole = None
        self._adapters.clear()
        self._runner.clear()
        self._runner.unload()
        install(self._model, self._base.under(PolicyVersion()))

    def _load(self, policy: PolicyVersion, key: Key) -> None:
        weights = dict(self._base.under(policy))
        self.release()  # First, so that two versions are never on the device.
        self._whole_trains_tower = self._base.changes_tower(weights)
        placed = {name: weights[name].to(self._device) for name in self._in_model}
        install(self._model, placed)
        self._runner.load(weights | placed)
        self._whole = key

    def _attach(self, job: Job, in_use: Collection[Key]) -> None:
        """Attaches an adapter and evicts its run's older ones, unless those get asked for again."""
        self._versions_overlap |= job.weights in self._superseded
        idle = [key for key in self._adapters if key not in in_use]
        older = [key for key in idle if self._adapters[key][0] == job.policy.run]
        older = [] if self._versions_overlap else older
        self._superseded += older
        for key in {*older, *idle[:-_IDLE_ADAPTERS]}:
            del self._adapters[key]
            self._runner.detach(key)
        if older and not self._adapters and not in_use:
            self._runner.clear()  # Nothing in its caches will be asked for again.
        tower, rest = self._base.adapter(job.policy).split(self._base.tower)
        self._runner.attach(job.weights, rest)
        self._adapters[job.weights] = job.policy.run, tower.to(self._device, self._model.dtype)


def _whole_of(job: Job) -> Key:
    return _BASE if is_adapter(job.policy) else job.weights
