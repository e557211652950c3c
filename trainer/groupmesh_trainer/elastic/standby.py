"""A process on standby does its slow imports first, and is told its arguments on stdin later."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from groupmesh.process.tether import python_module, tethered

RANK = "groupmesh_trainer.rank"


class Orders(NamedTuple):
    arguments: Sequence[str]
    environment: Mapping[str, str]

    @classmethod
    def receive(cls) -> "Orders":
        with open(0, "rb", closefd=False) as stdin:
            if not (line := stdin.readline()):
                os._exit(0)  # The parent has ended.
        return cls(*json.loads(line))

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    def adopt(self) -> None:
        sys.argv[1:] = self.arguments
        os.environ.update(self.environment)


class Spares:
    """Ranks on standby, for torchrun's next round. They have not touched a GPU."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting: list[subprocess.Popen[bytes]] = []

    def fill(self) -> None:
        self._waiting += [_start() for _ in range(self._count - len(self._waiting))]

    def assign(
        self, command: Sequence[str], environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        """Returns a rank that acts as if it had been started with this command."""
        process = self._waiting.pop() if self._waiting else _start()
        if process.poll() is not None or psutil.Process(process.pid).status() == "stopped":
            process.kill()
            process.communicate()
            process = _start()
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:  # torchrun finds that it has died.
            process.stdin.write(Orders(command[command.index(RANK) + 1 :], environment).encode())
        return process


def _start() -> subprocess.Popen[bytes]:
    """torchrun signals a rank's process group, so each leads its own."""
    command = tethered(*python_module(RANK))
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
