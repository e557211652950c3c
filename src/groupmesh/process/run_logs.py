"""Sends what a team's process logs about a run to the coordinator, where members can read it."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import grpc

from groupmesh.v1.work_pb2 import AppendLogsRequest

LINES_AT_ONCE, LINE_CHARACTERS = 500, 2000
#: The run that this task or thread works for.
current_run: ContextVar[str] = ContextVar("run", default="")
_unsent: deque[tuple[str, str]] = deque(maxlen=4 * LINES_AT_ONCE)


def note(run: str, role: str, lines: Iterable[str]) -> None:
    start = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {role}: "
    whole = ((start + line)[:LINE_CHARACTERS] for line in lines if line.strip())
    _unsent.extend((run, line.encode(errors="replace").decode()) for line in whole)


class _Handler(logging.Handler):
    def __init__(self, role: str) -> None:
        super().__init__(logging.INFO)
        self._role = role

    def emit(self, record: logging.LogRecord) -> None:
        if run := current_run.get():
            note(run, self._role, self.format(record).splitlines())


async def keep_sending(stub: Any, role: str) -> None:
    """Lines that the coordinator does not take are dropped. The process's own log has them."""
    logging.getLogger().addHandler(handler := _Handler(role))
    try:
        while True:
            await asyncio.sleep(0.5)
            by_run = defaultdict(list)
            for _ in range(min(len(_unsent), LINES_AT_ONCE)):
                run, line = _unsent.popleft()
                by_run[run].append(line)
            for run, lines in by_run.items():
                with suppress(grpc.aio.AioRpcError):
                    await stub.AppendLogs(AppendLogsRequest(run=run, lines=lines), timeout=5)
    finally:
        logging.getLogger().removeHandler(handler)
