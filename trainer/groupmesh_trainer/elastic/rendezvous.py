"""torchrun's rendezvous, with its state in the coordinator."""

import random
import secrets
import time
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    dynamic_rendezvous,
)
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    RendezvousTimeout,
)

from groupmesh_trainer.elastic.standby import Spares
from groupmesh_trainer.elastic.store import CoordinatorStore

_MARK_BYTES = 8
# Spares start this long after the ranks, so that they do not slow the first step.
_SPARE_SECONDS = 5
_POLL_SECONDS = 0.25


class _Backend(RendezvousBackend):
    """The whole stored value is the token, and starts with a mark that each write makes anew."""

    def __init__(self, store: CoordinatorStore) -> None:
        self._store = store

    @property
    def name(self) -> str:
        return "groupmesh"

    def get_state(self) -> tuple[bytes, Any] | None:
        held = self._store.peek("state")
        return (held[_MARK_BYTES:], held) if held else None

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        wanted = secrets.token_bytes(_MARK_BYTES) + state
        held = self._store.swap("state", token or b"", wanted)
        return (held[_MARK_BYTES:], held, held == wanted) if held else None


class _Handler(DynamicRendezvousHandler):
    spares: Spares
    _round, _met = 0, 0.0

    def next_rendezvous(self) -> RendezvousInfo:
        self.spares.fill()
        info, self._met = super().next_rendezvous(), time.monotonic()
        # Ranks name their keys after the port. torch draws it at random, and one that came twice
        # would give them the addresses of dead ranks.
        assert info.bootstrap_store_info
        info.bootstrap_store_info.master_port = self._round
        return info

    def num_nodes_waiting(self) -> int:
        """If the coordinator is away for a few seconds, every node's heartbeat expires and the
        round ends, though the ranks train on. A newcomer then waits in a later one, on no list."""
        is_elastic = self.settings.min_nodes < self.settings.max_nodes
        if is_elastic and time.monotonic() > self._met + _SPARE_SECONDS:
            self.spares.fill()
        waiting, state = super().num_nodes_waiting(), self._state_holder.state
        return waiting + (len(state.participants) if state.round != self._round else 0)

    def shutdown(self) -> bool:
        """One node's end must not close the rendezvous for all. The coordinator ends runs."""
        return True

    def _get_store(self) -> Any:
        """Notes the round. torch calls this as one completes, before anything that could block."""
        self._round = self._state_holder.state.round
        return super()._get_store()


def create_handler(spares: Spares, parameters: RendezvousParameters) -> DynamicRendezvousHandler:
    store = CoordinatorStore(parameters.endpoint, parameters.get("run"), f"{parameters.run_id}/")
    # Every beat rewrites the state that all nodes share, so many nodes beat less often.
    beat = max(0.5, parameters.max_nodes / 32)
    handler: _Handler = _Handler.from_backend(
        parameters.run_id,
        store,
        _Backend(store),
        parameters.min_nodes,
        parameters.max_nodes,
        # torch tells nodes apart by address and process id, and containers can have both the same.
        f"{parameters.local_addr}-{secrets.token_hex(4)}",
        RendezvousTimeout(join=timedelta(days=365), last_call=timedelta(seconds=1)),
        keep_alive_interval=beat,  # type: ignore[arg-type]
        keep_alive_max_attempt=max(round((parameters.get_as_int("silence") or 0) / beat), 4),
    )
    # torch would sleep for a second, with no beat, and go by a state that is a second old.
    vars(dynamic_rendezvous)["_delay"] = lambda seconds: time.sleep(random.random() * _POLL_SECONDS)
    handler.spares, handler._state_holder._cache_duration = spares, 0  # type: ignore[attr-defined]
    return handler
