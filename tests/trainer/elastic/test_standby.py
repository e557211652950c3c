"""Real rank processes, which report by their heartbeat files what they were told."""

import os
import signal

import psutil
import pytest

from groupmesh_trainer.elastic.standby import RANK, Spares
from tests.support.commands import wait_for


@pytest.mark.parametrize("fault", [None, signal.SIGKILL, signal.SIGSTOP])
def test_a_spare_takes_its_place_unless_it_is_dead_or_stopped(tmp_path, fault):
    (spares := Spares(1)).fill()
    (spare,) = spares._waiting
    if fault:
        os.kill(spare.pid, fault)
        wait_for(lambda: psutil.Process(spare.pid).status() in ("stopped", "zombie"))
    unused = ("coordinator", "gateway", "agent-loop", "reward", "run", "directory")
    command = [RANK, *(f"--{name}=" for name in unused), f"--heartbeats={tmp_path}"]
    rank = spares.assign(command, {"LOCAL_RANK": "3"})
    try:
        wait_for((tmp_path / f"rank-3-{rank.pid}").exists)
        assert (rank is spare) == (fault is None)
        assert not fault or spare.returncode == -signal.SIGKILL
    finally:
        rank.kill()
        rank.wait()


def test_torchrun_still_has_what_is_replaced_in_it():
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
        _DistributedRendezvousOpExecutor,
    )

    assert SubprocessHandler._popen.__code__.co_varnames[:3] == ("self", "args", "env")
    assert "_delay" in _DistributedRendezvousOpExecutor.run.__code__.co_names
