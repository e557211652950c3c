"""Notices a rank on a frozen node, and ranks that all wait for each other in a collective."""

import itertools
import logging
import os
import threading
import time

from groupmesh.process.heartbeat import Silence
from groupmesh_trainer.distributed.progress import sign_of_progress
from groupmesh_trainer.elastic.store import CoordinatorStore

log = logging.getLogger(__name__)
# A first pass imports and compiles, however small the model is.
_LEAST_SECONDS = 15


def watch_ranks(store: CoordinatorStore, rank: int, count: int, deadline: float) -> None:
    """Each rank watches the next. When one exits, the rest fail, and torchrun starts over."""
    neighbour, silence, standstill = (rank + 1) % count, Silence(), Silence()
    patience = max(deadline, _LEAST_SECONDS)

    def leave(reason: str) -> None:
        log.error("%s, so we start again", reason)
        os._exit(1)

    def forever() -> None:
        reported = None
        for number in itertools.count():
            store.set(f"beat/{rank}", str(number))
            # A rank that is still starting has twice the time.
            sign = store.peek(f"beat/{neighbour}")
            if silence.after(sign) > (deadline if sign else 2 * patience):
                leave(f"rank {neighbour} has been silent for {deadline:g} s")
            if (ticks := sign_of_progress()) != reported:
                store.set("progress", f"{rank} {(reported := ticks)}")
            if standstill.after(store.peek("progress")) > patience:
                leave(f"every rank has been stuck in a collective for {patience:g} s")
            time.sleep(1)

    threading.Thread(target=forever, daemon=True).start()
