"""Runs one rank of a run's trainer, as torchrun starts it. With no arguments it is on standby."""

import argparse
import os
import sys
import threading
from queue import SimpleQueue

from groupmesh.process import heartbeat
from groupmesh.process.entry import run_process
from groupmesh_trainer.elastic.standby import Orders

# Unless the run has ended, a rank that stops asks torchrun to start it again.
_AGAIN = 75


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    services = ("coordinator", "gateway", "agent-loop", "reward")
    for name in (*services, "run", "directory", "heartbeats"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--own-engines", action="store_true")
    received: SimpleQueue[Orders] = SimpleQueue()

    def report(orders: Orders) -> None:
        """Lets the host hear a heartbeat, though the imports may not have ended."""
        folder, rank = (
            parser.parse_args(orders.arguments).heartbeats,
            orders.environment["LOCAL_RANK"],
        )
        heartbeat.beat_from_a_thread(f"{folder}/rank-{rank}-{os.getpid()}")
        received.put(orders)

    if sys.argv[1:]:
        report(Orders(sys.argv[1:], dict(os.environ)))
    else:
        threading.Thread(target=lambda: report(Orders.receive()), daemon=True).start()
    from groupmesh_trainer.round import train

    received.get().adopt()
    ended = train(parser.parse_args())
    sys.stderr.flush()
    os._exit(0 if ended else _AGAIN)  # A process group whose peers have gone may hang as it closes.


run_process("trainer", main)
