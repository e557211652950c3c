"""The service's handle on one scoring process, which it kills when it overruns."""

import asyncio
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

import psutil

from groupmesh.config.rewards import RewardTerm, Scoring
from groupmesh.errors import UserError
from groupmesh.process.tether import kill_group, python_module, tethered
from groupmesh.v1.types_pb2 import Reward
from groupmesh_services.reward.batcher import Pending
from groupmesh_services.reward.frames import MOST_WAITING, frame, receive_frame
from groupmesh_services.reward.scorers.scorer import RunFacts

_WATCH_SECONDS = 0.05


#: Is told what a process that is gone has left unanswered, and why it is gone.
OnLoss = Callable[["ScoringProcess", list[Pending], str], None]


class ScoringProcess:
    """A scorer's subprocess, which starts when it is first needed and again after it is lost."""

    def __init__(self, term: RewardTerm, settings: Scoring, run: RunFacts, on_loss: OnLoss) -> None:
        self._term, self._settings, self._run = term, settings, run
        self._process: asyncio.subprocess.Process | None = None
        self._last_reply = 0.0
        self._overrun = ""
        self._on_loss, self._tags, self._open = on_loss, itertools.count(1), dict[int, Pending]()
        self._is_ready, self._changed = True, asyncio.Event()
        self._reading: asyncio.Task[None] | None = None
        self.batched = self.grouped = self.overlaps = False

    async def start(self) -> None:
        """Starts the process unless it is running. Raises UserError if the scorer won't load."""
        if self._process and self._process.returncode is None:
            return
        await self.stop()
        threads = max((os.cpu_count() or 1) // self._settings.workers, 1)
        self._process = process = await asyncio.create_subprocess_exec(
            *tethered(*python_module("groupmesh_services.reward.worker")),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **os.environ},
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        task = {
            "term": self._term.model_dump(mode="json"),
            "timeout": self._settings.timeout,
            "run": asdict(self._run),
        }
        process.stdin.write(frame(json.dumps(task).encode()))
        try:
            reply = json.loads(await receive_frame(process.stdout))
        except asyncio.IncompleteReadError:
            reply = {"error": f"{self._term.name} ended its process while it was being imported"}
        if "error" in reply:
            await self.stop()
            raise UserError(f"reward: {reply['error']}")
        self.batched, self.grouped = reply["batched"], reply["grouped"]
        self.overlaps = reply["overlaps"]
        self._reading = asyncio.create_task(self._read(process))

    async def score(self, batch: Sequence[Pending]) -> None:
        """Returns once the process can take more. Only one that `overlaps` may then owe answers."""
        assert self._process and self._process.stdin
        tagged = {next(self._tags): pending for pending in batch}
        header = json.dumps([list(tagged), len(batch[0].requests)]).encode()
        items = (request.SerializeToString() for pending in batch for request in pending.requests)
        self._process.stdin.write(b"".join(map(frame, [header, *items])))
        self._last_reply = self._last_reply if self._open else time.monotonic()
        self._open |= tagged
        self._is_ready = False
        self._changed.set()
        await self._until(lambda: self._is_ready and len(self._open) < MOST_WAITING)
        # A slow leak is no one item's fault.
        if self._process and not self._open and self._too_large(self._process.pid, children=False):
            await self.stop()

    async def drain(self) -> None:
        await self._until(lambda: not self._open)

    async def stop(self) -> None:
        if process := self._process:
            self._process = None
            kill_group(process.pid)
            await process.wait()
        if self._reading:
            await self._reading

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        watching = asyncio.create_task(self._watch(process))
        with suppress(asyncio.IncompleteReadError):
            while True:
                if tag := int(await receive_frame(process.stdout)):
                    frames = [await receive_frame(process.stdout) for _ in self._open[tag].requests]
                    self._open.pop(tag).answer(list(map(Reward.FromString, frames)))
                self._is_ready, self._last_reply = self._is_ready or not tag, time.monotonic()
                self._changed.set()
        kill_group(process.pid)
        await process.wait()
        watching.cancel()
        rest, self._open, self._is_ready = list(self._open.values()), {}, True
        if rest:
            crash = f"the scorer's process died (exit code {process.returncode})"
            self._on_loss(self, rest, self._overrun or crash)
        self._changed.set()

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """Kills the process group on an overrun, or a death hidden by a child's open pipe."""
        self._overrun = ""
        while not self._overrun and process.returncode is None:
            await self._until(lambda: self._open)
            await asyncio.sleep(_WATCH_SECONDS)
            if not self._open:
                continue
            if time.monotonic() - self._last_reply > self._settings.timeout:
                self._overrun = f"no result within scoring.timeout ({self._settings.timeout:g} s)"
            elif self._too_large(process.pid, children=True):
                self._overrun = f"used more than scoring.memory_mb ({self._settings.memory_mb})"
        kill_group(process.pid)

    def _too_large(self, pid: int, children: bool) -> bool:
        used = 0
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for member in [root, *(root.children(recursive=True) if children else ())]:
                used += member.memory_info().rss
        return used > self._settings.memory_mb * 2**20
