"""The trainer has four verbs: `forward`, `forward_backward`, `optim_step` and `save`."""

import logging
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed import ReduceOp

from groupmesh.config import Config
from groupmesh.config.algorithm import Algorithm
from groupmesh.config.parallelism import Layout
from groupmesh.formats.object_store import evict, push
from groupmesh.memory.sizing import default_micro_batch_tokens
from groupmesh.models.loading import one_thread
from groupmesh.runs.checkpoints import Checkpoint
from groupmesh.v1.adapters_pb2 import AdamSettings
from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_trainer.algorithms import Totals
from groupmesh_trainer.checkpoint.disk import whole_or_absent
from groupmesh_trainer.checkpoint.saver import Saver
from groupmesh_trainer.data import batching
from groupmesh_trainer.data.sample import Branch, Column, Sample
from groupmesh_trainer.distributed.parts import local_part
from groupmesh_trainer.distributed.progress import among_collectives
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.distributed.sharding import Grid
from groupmesh_trainer.model.optimizer import Optimizer
from groupmesh_trainer.model.policy import Policy
from groupmesh_trainer.objective import Metrics, check_columns, micro_batch_loss, value_loss
from groupmesh_trainer.plugins import load_plugins

T = TypeVar("T")
log = logging.getLogger(__name__)
_FILLER = Sample((Branch((0,), (0, 0), (1,)),))


class Trainer:
    """Trains one model on samples. Every rank makes one, and rank 0 alone calls its methods,
    while the others wait in `Ranks.follow` and are sent only their own samples.

    If the config has a critic, the first three verbs act on that when they are given `critic`.
    """

    def __init__(self, config: Config, ranks: Ranks, base: Any = None) -> None:
        """`base` is a loaded model to share, in place of loading one."""
        load_plugins(config.algorithm)
        self.config, self.ranks = config, ranks
        self.layout = Layout.of(config.trainer, ranks.count)
        grid = Grid(self.layout, ranks.device.type) if config.trainer.shard else None
        with one_thread():
            self.policy = policy = Policy(config, ranks, grid, base=base)
            self.optimizer = Optimizer(policy, config.trainer)
            #: The policy with its optimizer, and then the critic with its own.
            self.models = [(policy, self.optimizer)]
            if config.algorithm.critic:
                critic = Policy(config, ranks, grid, critic=True, base=base)
                self.models.append((critic, Optimizer(critic, config.trainer)))
        self.dtype = str(policy.dtype).removeprefix("torch.")
        path = "FlashAttention" if policy.flash else "packing" if policy.packed else "padding"
        log.info("training on %s in %s, with %s", policy.device, policy.dtype, path)
        self.saver = Saver(self.models, config.trainer.keep_checkpoints)
        if grid:
            log.info("the ranks are %s", self.layout)
            ranks.barrier()  # FSDP's own groups would not wait long for a rank that still loads.

    def forward(
        self,
        samples: Sequence[Sample],
        *,
        reference: bool = False,
        greedy: bool = False,
        critic: bool = False,
    ) -> list[Column]:
        """Returns the logprobs of each sample's targets, under the policy or the reference model.
        With `greedy`, they are those of the likeliest token at each target's position. With
        `critic`, they are the values of the states before the targets."""
        if reference and not (self.config.trainer.lora or self.config.algorithm.needs_reference):
            raise ValueError("with all weights, only algorithm.kl_coef keeps a reference model")
        parts = self._scatter(self._forward, samples, reference, greedy, critic)
        return [column for part in parts for column in part]

    def forward_backward(
        self,
        samples: Sequence[Sample],
        algorithm: Algorithm,
        totals: Totals | None = None,
        *,
        critic: bool = False,
    ) -> Metrics:
        """Adds the gradient of the algorithm's loss to what has accumulated since `optim_step`.
        The loss is a mean over `totals`, which default to the unmasked tokens of these samples."""
        check_columns(samples, algorithm, critic)
        if totals is None:
            counts = [sum(map(bool, sample.columns["weights"])) for sample in samples]
            totals = Totals(tokens=sum(counts), sequences=sum(map(bool, counts)))
        parts = self._scatter(self._forward_backward, samples, algorithm, totals, critic)
        return Metrics(*parts).of_one_call(critic)

    def optim_step(self, learning_rate: float, *, critic: bool = False) -> float:
        """Applies the accumulated gradient, and returns its norm before clipping. If that is not
        finite, the weights stay as they are."""
        if not self.models[critic][1].is_accumulating:
            raise ValueError("optim_step needs a gradient: call forward_backward first")
        return self.ranks.broadcast(self._optim_step, learning_rate, critic)[0]

    def save(self, folder: Path, version: PolicyVersion, passed_over: Sequence[int] = ()) -> None:
        """Copies the weights and the optimizer's state for a checkpoint of `version.step`.
        `saver` writes it in the background, and says when it is committed."""
        self.ranks.broadcast(self._save, folder, version, passed_over)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads a checkpoint, and discards any gradient that has accumulated."""
        self.ranks.broadcast(self._restore, checkpoint)

    def publish(self, folder: Path, version: PolicyVersion) -> PolicyVersion:
        """Writes the weights for engines. Full weights are rounded to the engines' precision."""
        with whole_or_absent(folder):
            written = self.ranks.broadcast(self._write_weights, folder)
            return self.policy.publish(folder, version, dict(ChainMap(*written)))

    def some_weights(self) -> torch.Tensor:
        """Returns enough of the weights to tell how far a step moves them. They are NaN unless
        all weights have a finite norm, on every rank."""
        are_finite = all(self.ranks.broadcast(self._is_finite))
        tensors = list(self.policy.parameters.values())
        chosen = tensors[:: 1 + len(tensors) // 64 * 2]
        some = torch.cat([local_part(p.detach()).flatten()[:1024] for p in chosen])
        return some if are_finite else some * torch.nan

    def offload(self) -> None:
        """Moves every rank's state off its GPU, for an engine that shares it. Saving works
        meanwhile, and all else brings the state back."""
        self.ranks.broadcast(self._offload)

    def reload(self) -> None:
        self.ranks.broadcast(self._reload)

    def _scatter(
        self, method: Callable[..., T], samples: Sequence[Sample], *common: Any
    ) -> list[T]:
        """Gives each rank its share. Tensor-parallel neighbours have the same, and one result."""
        shares, each = batching.by_rank(samples, self.layout.data), self.layout.tensor
        return self.ranks.scatter(method, [s for s in shares for _ in range(each)], *common)[::each]

    def _waiting_on_shards(self) -> AbstractContextManager[None]:
        return among_collectives() if self.policy.grid else nullcontext()

    # Every rank runs the methods below, when rank 0 asks it to.

    @torch.no_grad()
    def _forward(
        self, samples: list[Sample], reference: bool, greedy: bool, critic: bool
    ) -> list[Column]:
        self._reload()
        columns: list[Column] = []
        model = self.models[critic][0]
        for batch in self._micro_batches(samples):
            with self._waiting_on_shards():
                log_probs = model.log_probs(batch or [_FILLER], reference, greedy)[0].cpu()
            if batch:
                columns += [part.tolist() for part in log_probs.split(list(map(len, batch)))]
        return columns

    def _forward_backward(
        self, samples: list[Sample], algorithm: Algorithm, totals: Totals, critic: bool
    ) -> Metrics:
        self._reload()
        (model, optimizer), loss = self.models[critic], value_loss if critic else micro_batch_loss
        if not optimizer.is_accumulating:
            optimizer.clear()
        optimizer.is_accumulating, metrics = True, Metrics()
        for batch in self._micro_batches(samples):
            with self._waiting_on_shards():
                outputs = model.log_probs(
                    batch or [_FILLER],
                    entropy_gradient=algorithm.entropy_coef > 0,
                    top_tokens=bool(algorithm.score_centering) and not critic,
                )
                optimizer.accumulate(
                    loss(batch, outputs, algorithm, totals, metrics)
                    if batch
                    else 0 * outputs[0].sum()
                )
            if not critic:
                model.current.routing.count(batch)
        for measured in model.current.routing.take():
            metrics.add(*measured)
        return metrics

    def _micro_batches(self, samples: list[Sample]) -> list[list[Sample]]:
        """Splits a rank's samples. FSDP needs equally many passes, so it may add empty batches."""
        settings, policy = self.config.trainer, self.policy
        if size := settings.micro_batch_size:
            own = [samples[start : start + size] for start in range(0, len(samples), size)]
        else:
            prompt = max((len(b.prompt) for sample in samples for b in sample.branches), default=0)
            default = default_micro_batch_tokens(prompt, policy.device.type, policy.dtype.itemsize)
            own = batching.by_tokens(samples, settings.micro_batch_tokens or default, policy.packed)
        most = self.ranks.all_reduce(torch.tensor(len(own)), ReduceOp.MAX) if policy.grid else 0
        return own + [[] for _ in range(int(most) - len(own))]

    def _optim_step(
        self, learning_rate: float, critic: bool, adam: AdamSettings | None = None
    ) -> float:
        self._reload()
        with self._waiting_on_shards():
            return self.models[critic][1].apply(learning_rate, adam)

    def _is_finite(self) -> bool:
        self._reload()
        parts = [local_part(parameter.detach()) for parameter in self.policy.parameters.values()]
        return bool(torch.nn.utils.get_total_norm(parts).isfinite())

    def _save(self, folder: Path, version: PolicyVersion, passed_over: Sequence[int]) -> None:
        self.saver.start(folder, version, passed_over=passed_over)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._reload()
        self.saver.restore(checkpoint)

    def _write_weights(self, folder: Path) -> dict[str, str]:
        self._reload()
        with self._waiting_on_shards():
            tensors = self.policy.gather(exact=False)
        for name in (digests := self.policy.write(folder, tensors)):
            push(folder / name)
            if self.ranks.rank:
                evict(folder / name)
        return digests

    def _offload(self) -> None:
        if self.policy.device.type == "cpu" or self.policy.offload.is_away:
            return
        for model, optimizer in self.models:
            trained = list(model.parameters.values())
            pending = [p.grad for p in trained if p.grad is not None and optimizer.is_accumulating]
            if not pending:
                optimizer.clear()
            model.offload.move_to_host(
                frozen=model.frozen_parameters(),
                changing=[*trained, *optimizer.state_tensors(), *pending],
                scratch=[] if pending else [optimizer.gradient],
            )
        torch.cuda.empty_cache()

    def _reload(self) -> None:
        for model, _ in self.models:
            model.offload.move_back()
