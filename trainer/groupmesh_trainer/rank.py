"""One rank of a run's trainer, as torchrun starts it."""

import argparse
import logging
import os
import signal
import threading
from pathlib import Path

from groupmesh.entry import run_process
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.evaluation import Evaluator
from groupmesh.models.loading import pick_device
from groupmesh.runs.directory import RunDirectory
from groupmesh_trainer.learner import Learner
from groupmesh_trainer.link import Fenced, Link
from groupmesh_trainer.loop import Leader, follow, release_followers
from groupmesh_trainer.ranks import Ranks

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coordinator", "agent-loop", "reward", "run", "directory", "meeting-file"):
        parser.add_argument(f"--{name}", required=True)
    arguments = parser.parse_args()
    directory = RunDirectory(Path(arguments.directory))
    config = directory.read().config
    local_rank = int(os.environ["LOCAL_RANK"])
    ranks = Ranks(pick_device(local_rank), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    link = Link(arguments.coordinator, arguments.run)
    try:
        if ranks.device.type == "cuda" and ranks.device.index != local_rank:
            raise UserError("trainer.processes: each process needs a GPU of its own")
        ranks.join(Path(arguments.meeting_file))
        learner = Learner(config, ranks)
        # Rank 0 ends the step that it is in, saves, and tells the others.
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        if ranks.rank:
            follow(learner, ranks)
            return
        workers = (arguments.agent_loop, arguments.reward)
        evaluator = Evaluator(config, directory.eval_rows, *workers, run=arguments.run)
        if Leader(learner, ranks, link, directory, evaluator, stop).run():
            link.finish()
    except Fenced as error:
        log.warning("stopping, because %s", error)
    except GroupmeshError as error:
        link.finish(str(error), isinstance(error, UserError))
        raise
    release_followers(ranks)


run_process(main)
