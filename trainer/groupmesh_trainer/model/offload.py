"""Moves tensors' contents to the host and back, while the tensors themselves stay as they are.

It empties and refills their storages, as FSDP does. So every view stays valid: the fused
projections, the gradients in one buffer, and FSDP's own shards.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from groupmesh_trainer.distributed.parts import local_part


@dataclass
class _Parked:
    #: All the bytes of a storage on the device.
    whole: Tensor
    #: None if they need not be kept.
    copy: Tensor | None

    def leave(self) -> None:
        self.whole.untyped_storage().resize_(0)

    def come_back(self) -> None:
        self.whole.untyped_storage().resize_(len(self.whole))
        if self.copy is None:
            self.whole.zero_()
        else:
            self.whole.copy_(self.copy)


class Offload:
    def __init__(self) -> None:
        self._away: dict[UntypedStorage, _Parked] = {}
        self._frozen_copies: dict[UntypedStorage, Tensor] = {}

    @property
    def is_away(self) -> bool:
        return bool(self._away)

    def move_to_host(
        self, frozen: Iterable[Tensor], changing: Iterable[Tensor], scratch: Iterable[Tensor]
    ) -> None:
        """Empties the storages. `frozen` is copied only once, and `scratch` comes back as zeros."""
        for storage, whole in _bytes_of(frozen):
            if storage not in self._frozen_copies:
                self._frozen_copies[storage] = whole.to("cpu", copy=True)
            self._away[storage] = _Parked(whole, self._frozen_copies[storage])
        for storage, whole in _bytes_of(changing):
            self._away[storage] = _Parked(whole, whole.to("cpu", copy=True))
        for storage, whole in _bytes_of(scratch):
            self._away[storage] = _Parked(whole, None)
        for parked in self._away.values():
            parked.leave()

    def move_back(self) -> None:
        while self._away:
            self._away.popitem()[1].come_back()

    @contextmanager
    def borrowed(self, tensor: Tensor) -> Iterator[None]:
        """Brings one tensor back for reading, which needs little room beside an awake engine."""
        parked = self._away.get(_storage_of(tensor))
        if parked:
            parked.come_back()
        try:
            yield
        finally:
            if parked:
                parked.leave()

    def host_copy(self, tensor: Tensor) -> Tensor:
        """Returns a copy of this rank's part of the tensor, wherever that is now."""
        with self.borrowed(tensor):
            return local_part(tensor).to("cpu", copy=True)


def _storage_of(tensor: Tensor) -> UntypedStorage:
    """Returns the storage without making a view, which torch refuses of an emptied one."""
    with torch.no_grad():
        return local_part(tensor).untyped_storage()


def _bytes_of(tensors: Iterable[Tensor]) -> Iterator[tuple[UntypedStorage, Tensor]]:
    for storage, device in {_storage_of(tensor): tensor.device for tensor in tensors}.items():
        yield storage, torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
