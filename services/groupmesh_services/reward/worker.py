"""A scoring process. Scorers run on its main thread, where signal timers work."""

import asyncio
import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from groupmesh.config.rewards import RewardTerm
from groupmesh.errors import UserError, describe
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh_services.reward.frames import MOST_WAITING, frame, read_frame
from groupmesh_services.reward.loading import load_scorer
from groupmesh_services.reward.scorers.scorer import RunFacts


def _no_debugger(*_: object, **__: object) -> None:
    raise UserError(
        "breakpoint() has no terminal in a scoring process. For a prompt, run again with "
        "scoring.workers=0"
    )


def main() -> None:
    # A scorer's print() and input() must not touch the pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if not os.environ.get("PYTHONBREAKPOINT"):  # It may turn them off, or name a remote debugger.
        sys.breakpointhook = _no_debugger

    def send(*contents: bytes) -> None:
        replies.write(b"".join(map(frame, contents)))  # One write is never split by a thread's.
        replies.flush()

    task = json.loads(read_frame(requests))
    try:
        scorer = load_scorer(RewardTerm(**task["term"]), task["timeout"], RunFacts(**task["run"]))
    except Exception as error:
        sys.stderr.write(traceback.format_exc())  # First, since the reply gets this process killed.
        return send(json.dumps({"error": describe(error)}).encode())
    kind = {"batched": scorer.batched, "grouped": scorer.grouped, "overlaps": bool(scorer.loop)}
    send(json.dumps(kind).encode())

    def read() -> tuple[list[int], int, list[ScoreRequest]]:
        tags, size = json.loads(read_frame(requests))
        return (
            tags,
            size,
            [ScoreRequest.FromString(read_frame(requests)) for _ in range(len(tags) * size)],
        )

    def answer(tags: list[int], size: int, items: list[ScoreRequest]) -> None:
        rewards = scorer.rewards(items, size)
        for tag in tags:
            send(b"%d" % tag, *(next(rewards).SerializeToString() for _ in range(size)))

    def overlap(loop: asyncio.AbstractEventLoop) -> None:
        """Each group has a thread, which waits while its coroutine runs on the main one."""
        threads = ThreadPoolExecutor(2 * MOST_WAITING)
        try:
            while True:
                tags, size, items = read()
                groups = (items[n * size : (n + 1) * size] for n in range(len(tags)))
                jobs = [
                    threads.submit(answer, [tag], size, group)
                    for tag, group in zip(tags, groups, strict=True)
                ]
                # A function that blocks the loop holds the next batch back, for another process.
                wait(jobs, timeout=0.01)
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result()
                send(b"0")
        finally:
            os._exit(0)

    if loop := scorer.loop:
        loop.call_soon(threading.Thread(target=overlap, args=[loop]).start)
        loop.run_forever()
    while True:
        answer(*read())
        send(b"0")


with suppress(EOFError):
    main()
