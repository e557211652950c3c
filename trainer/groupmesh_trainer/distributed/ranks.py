"""Rank 0 tells the other ranks what to do, and they follow. One rank needs no process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from groupmesh.models.cuda import use_device
from groupmesh_trainer.distributed.progress import among_collectives

T = TypeVar("T")
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    def join(self, store: Any, even_alone: bool = False) -> None:
        """Joins the process group. A rank that waits in a NCCL collective spins on the GPU, where
        an engine may be sampling, so all but tensors on a GPU goes through Gloo."""
        use_device(self.device)
        if self.count > 1 or even_alone:
            # NCCL meets in the store only at the first collective, for which rank 0 may be late.
            # torch would leave a store that it is given at five minutes.
            store.set_timeout(_TIMEOUT)
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo",
                store=store,
                rank=self.rank,
                world_size=self.count,
                timeout=_TIMEOUT,
            )

    @among_collectives()
    def all_reduce(self, tensor: Tensor, operation: Any = distributed.ReduceOp.SUM) -> Tensor:
        """Reduces the tensor across ranks in place, and returns it. Every rank has to call this."""
        if self.count > 1:
            distributed.all_reduce(tensor, operation)
        return tensor

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))  # torch's own barrier would go through NCCL.

    def scatter(self, method: Callable[..., T], shares: Sequence[Any], *common: Any) -> list[T]:
        """Has each rank call `method(its own share, *common)`, and returns all their results."""
        self._exchange([(method.__name__, (share, *common)) for share in shares[1:]])
        return [method(shares[0], *common), *self._gather(None)]

    def broadcast(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        """Has every rank call `method(*arguments)`, and returns all their results."""
        self._exchange([(method.__name__, arguments)] * (self.count - 1))
        return [method(*arguments), *self._gather(None)]

    def dismiss(self, ended: bool) -> None:
        """Makes `follow` return `ended` on the other ranks."""
        self._exchange([ended] * (self.count - 1))

    def follow(self, target: object) -> bool:
        """Calls the methods of `target` that rank 0 asks for, until it dismisses this rank."""
        while not isinstance(message := self._exchange([]), bool):
            name, arguments = message
            self._gather(getattr(target, name)(*arguments))
        return message

    @among_collectives()
    def _exchange(self, messages: list[Any]) -> Any:
        """Sends each other rank its message from rank 0, and returns this rank's own."""
        received = [None]
        if self.count > 1:
            distributed.scatter_object_list(received, None if self.rank else [None, *messages])
        return received[0]

    @among_collectives()
    def _gather(self, result: Any) -> list[Any]:
        """Returns the other ranks' results on rank 0."""
        results = [None] * self.count
        if self.count > 1:
            distributed.gather_object(result, None if self.rank else results, dst=0)
        return results[1:]
