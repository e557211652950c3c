"""Where a run will compute, whether it fits there, and which settings would make it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from groupmesh.config import Config
from groupmesh.config.loading import apply_override
from groupmesh.errors import UserError
from groupmesh.memory.estimate import Estimate, Prompts
from groupmesh.memory.machine import Machine
from groupmesh.memory.shape import ModelShape
from groupmesh.memory.sizing import engine_share, size_engine, unset_limits
from groupmesh.process.hardware import engine_kind, gpus_are_crowded, shares_gpu

# What a setting has to reach to be chosen or advised, since an estimate may be too low.
_COMFORTABLE = 0.9
_MICRO_BATCHES = (4096, 2048, 1024, 512, 256)


@dataclass(frozen=True)
class Planner:
    shape: ModelShape
    machine: Machine
    prompts: Prompts
    teacher: ModelShape | None = None

    def settle(self, config: Config) -> None:
        """Fills in what depends on the GPUs: who shares one, and the engine's limits."""
        machine, engine = self.machine, config.engine
        if not machine.gpus:
            return
        is_crowded = gpus_are_crowded(config, machine.gpus)
        if engine.share_gpu is None and not is_crowded:
            engine.share_gpu = False  # A rank sees only its own node's GPUs, and cannot tell.
        if engine.urls:
            return
        room = engine_share(config, machine.gpus) * machine.capacity
        if is_crowded and engine_kind(engine, machine.gpus) == "builtin":
            if engine.share_gpu is None and not config.rollout.max_staleness:
                # Taking turns costs a copy of the weights each way in every step.
                beside = self.varied(config, ["engine.share_gpu=false"], settled=False)
                size_engine(beside, self.shape, machine, room=machine.capacity)
                engine.share_gpu = not self._is_comfortable(self.estimate(beside).peak)
                room = engine_share(config, machine.gpus) * machine.capacity
            if not engine.share_gpu:
                free = _COMFORTABLE * machine.capacity - self.estimate(config).trainer
                room = free / math.ceil((engine.replicas + bool(self.teacher)) / machine.gpus)
        size_engine(config, self.shape, machine, room)

    def estimate(self, config: Config) -> Estimate:
        """Estimates the memory of a config that `settle` has completed."""
        return Estimate(config, self.shape, self.machine, self.prompts, self.teacher)

    def varied(self, config: Config, overrides: Sequence[str], settled: bool = True) -> Config:
        """Returns a copy of an unsettled config with the overrides, and by default settles it."""
        settings = config.model_dump(exclude={"engine": unset_limits(config.engine)})
        for override in overrides:
            apply_override(settings, override)
        changed = Config.model_validate(settings)
        if settled:
            self.settle(changed)
        return changed

    def remedy(self, config: Config) -> list[str]:
        """Returns the fewest and mildest overrides that make the run fit, or [] if none do."""
        kinds = list(self._savings(config))
        for count in range(1, len(kinds) + 1):
            for chosen in itertools.combinations(kinds, count):
                for values in itertools.product(*chosen):
                    overrides = " ".join(values).split()
                    with suppress(ValidationError, UserError):
                        if self._is_comfortable(self.estimate(self.varied(config, overrides)).peak):
                            return overrides
        return []

    def _is_comfortable(self, peak: float) -> bool:
        return peak <= _COMFORTABLE * self.machine.capacity

    def _savings(self, config: Config) -> Iterator[list[str]]:
        """Yields each saving's values, mildest first. Those that alter learning come last."""
        trainer, machine = config.trainer, self.machine
        by_size = " trainer.micro_batch_size=null" if trainer.micro_batch_size else ""
        yield [f"trainer.micro_batch_tokens={tokens}{by_size}" for tokens in _MICRO_BATCHES]
        if not trainer.gradient_checkpointing:
            yield ["trainer.gradient_checkpointing=true"]
        if engine_kind(config.engine, machine.gpus) == "builtin":
            yield [f"engine.cache_mb={mb} engine.prefix_cache_mb={mb // 4}" for mb in (4096, 512)]
        elif machine.gpus:
            yield [f"engine.gpu_share={share}" for share in (0.9, 0.7, 0.3, 0.2)]
            sizes = [
                size for size in (2, 4, 8) if config.engine.tensor_parallel < size <= machine.gpus
            ]
            yield [f"engine.tensor_parallel={size}" for size in sizes]
        if machine.gpus > 1:
            counts = range(max(trainer.processes, 2), machine.gpus // trainer.max_nodes + 1)
            yield [f"trainer.shard=true trainer.processes={count}" for count in counts]
        elif trainer.processes * trainer.max_nodes > 1:
            yield ["trainer.processes=1 trainer.min_nodes=1 trainer.max_nodes=1"]
        if gpus_are_crowded(config, machine.gpus) and not shares_gpu(config, machine.gpus):
            in_turn = " rollout.max_staleness=0" if config.rollout.max_staleness else ""
            yield [f"engine.share_gpu=true{in_turn}"]
        if machine.dtype(config.dtype) == "float32":
            is_older_gpu = machine.gpus and not machine.has_bfloat16
            yield ["dtype=float16" if is_older_gpu else "dtype=bfloat16"]
        if not trainer.lora:
            yield ["trainer.lora={}"]
        elif machine.gpus and not trainer.quantization:
            yield ["trainer.quantization=nf4"]
