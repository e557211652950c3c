"""A rank's work from one rendezvous to the next."""

import argparse
import logging
import os
import signal
from pathlib import Path

import peft  # noqa: F401  # A rank on standby has the time now.

from groupmesh.errors import GroupmeshError, UserError
from groupmesh.memory.advice import trainer_advice
from groupmesh.models.cuda import out_of_memory_errors
from groupmesh.models.loading import pick_device
from groupmesh.process import tracing
from groupmesh.process.hardware import shares_gpu
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.mirror import pull_inputs
from groupmesh_trainer.checkpoint.disk import disk_errors
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.elastic.neighbour import watch_ranks
from groupmesh_trainer.elastic.store import CoordinatorStore
from groupmesh_trainer.loop.leader import lead
from groupmesh_trainer.loop.learner import Learner
from groupmesh_trainer.loop.link import Fenced, Link

log = logging.getLogger(__name__)


def train(arguments: argparse.Namespace) -> bool:
    """Trains until the run ends or this rank is stopped, and returns whether the run has ended."""

    directory = RunDirectory(Path(arguments.directory))
    link = Link(arguments.coordinator, arguments.run, arguments.gateway, arguments.own_engines)
    try:
        pull_inputs(directory)
        config = directory.read().config
    except UserError as error:
        link.fail(error)
        raise
    local_rank = int(os.environ["LOCAL_RANK"])
    ranks = Ranks(pick_device(local_rank), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    log.info("rank %d of %d", ranks.rank, ranks.count)
    # Nothing listens on the port, but it is new for each round of the rendezvous.
    meeting = "/".join(
        os.environ[name] for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
    )
    store = CoordinatorStore(arguments.coordinator, arguments.run, f"{meeting}/")
    if ranks.count > 1:
        watch_ranks(store, ranks.rank, ranks.count, config.recovery.deadline)
    try:
        if ranks.device.type == "cuda" and ranks.device.index != local_rank:
            raise UserError("trainer.processes: each process needs a GPU of its own")
        ranks.join(store, even_alone=config.trainer.shard)
        if shares_gpu(config):  # An engine that is awake may leave no room for the weights.
            if not ranks.rank:
                link.set_engines(asleep=True)
            ranks.barrier()
        short_of_memory = out_of_memory_errors("the trainer", trainer_advice(config))
        with disk_errors(directory.root), short_of_memory:
            # Any rank that is told to stop makes all end the step that they are in, and save.
            learner = Learner(config, ranks)
            signal.signal(signal.SIGTERM, lambda *_: learner.stop.set())
            if ranks.rank:
                ended = ranks.follow(learner)
                learner.saver.wait()
                return ended
            complete = lead(learner, link, directory, arguments.agent_loop, arguments.reward)
        tracing.flush_spans()
        if complete:
            link.finish()
        ranks.dismiss(complete)
        return complete
    except Fenced as error:
        log.warning("stopping, because %s", error)
        return False
    except GroupmeshError as error:
        link.fail(error)
        raise
