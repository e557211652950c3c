"""reasoning-gym's own scorers. Several pass the answer to `eval`, so all run in the sandbox."""

import json
import subprocess
from pathlib import Path
from typing import Any

from groupmesh.config.rewards import ReasoningGymOptions
from groupmesh.config.sources import REASONING_GYM
from groupmesh.errors import UserError
from groupmesh.process.sandbox import Sandbox
from groupmesh.protocol.prompts import columns_of
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward
from groupmesh_services.reward.scorers.scorer import Scorer, after_thinking

_MEMORY_MB = 2048


def answer_of(response: str) -> str:
    """Returns what is in the last `<answer>` tags, or else the whole reply."""
    reply = after_thinking(response)
    before, closing, _ = reply.rpartition("</answer>")
    return (before.rpartition("<answer>")[2] if closing else reply).strip()


class _Harness:
    """Keeps one sandbox, since importing reasoning-gym takes seconds."""

    def __init__(self, options: ReasoningGymOptions) -> None:
        sandbox, self._seconds = Sandbox(_MEMORY_MB, ["reasoning-gym"]), options.seconds
        self._command = sandbox.command(Path(__file__).with_name("gym_harness.py"))
        self._start()

    def score(self, request: ScoreRequest) -> Any:
        if not isinstance(item := columns_of(request.prompt).get(REASONING_GYM), dict):
            return Reward()  # It does not apply to a row from elsewhere.
        if self._process.poll() is not None:
            self._start()
        given = item | {"answer": answer_of(request.trajectory.response), "seconds": self._seconds}
        assert self._process.stdin
        print(json.dumps(given), file=self._process.stdin, flush=True)
        if not (line := self._read()):
            raise UserError("reasoning-gym's sandbox ended while it scored the answer")
        result = json.loads(line)
        return Reward(error=f"{item['task']}: {result['raised']}") if "raised" in result else result

    def _start(self) -> None:
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        if self._read() != "ready\n":
            raise UserError("reasoning-gym cannot be imported in the sandbox")

    def _read(self) -> str:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._process.wait()
        return line


def reasoning_gym(options: ReasoningGymOptions) -> Scorer:
    harness = _Harness(options)
    return Scorer(lambda requests: list(map(harness.score, requests)))
