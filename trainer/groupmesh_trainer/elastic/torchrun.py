"""Runs torchrun with a rendezvous backend called `groupmesh`, and with ranks that start early.

Its one argument is the number of ranks on this node. It is on standby for torchrun's own.
"""

import os
import sys
from functools import partial

from groupmesh.process import heartbeat
from groupmesh.process.garbage import collect_rarely
from groupmesh_trainer.elastic.standby import Orders, Spares


def main() -> None:
    collect_rarely()
    if (ranks := int(sys.argv[1])) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun's own rule would come too late.
    spares = Spares(ranks)
    spares.fill()

    # Only now, so that the ranks import torch meanwhile.
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    from groupmesh_trainer.elastic.rendezvous import create_handler

    # torch has no setting for this. Should it rename the method, ranks start as usual, but later.
    SubprocessHandler._popen = staticmethod(spares.assign)  # type: ignore[assignment]
    rendezvous_handler_registry.register("groupmesh", partial(create_handler, spares))
    Orders.receive().adopt()
    heartbeat.beat_from_a_thread(os.environ[heartbeat.VARIABLE])
    run.main()


if __name__ == "__main__":
    main()
