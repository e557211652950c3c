"""The process from which a `verifiers` episode is forked. It runs as a script, in the virtual
environment that has that package, and so imports nothing of groupmesh."""

import json
import os
import runpy
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

_KEY = "GROUPMESH_EPISODE_KEY"
# An endless taskset is read only this far.
_MAX_TASKS = 100_000


class Player:
    def __init__(self, environment: Any, tasks: list[Any]) -> None:
        self._environment, self._tasks = environment, tasks

    async def play(self, index: int, base_url: str, key: str, model: str) -> tuple[float, str]:
        """Returns the reward and the last reply."""
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        if not 0 <= index < len(self._tasks):
            raise IndexError(f"the row's seed is {index}, and there are {len(self._tasks)} tasks")
        os.environ[_KEY] = key
        context = ModelContext(model, EvalClientConfig(base_url=base_url, api_key_var=_KEY))
        async with self._environment.serving():
            episode = await self._environment.run_episode(self._tasks[index], context)
        if not episode.ok:
            errors = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)]
            raise RuntimeError(errors[-1].message if errors else "the episode failed")
        own = [trace for trace in episode.traces if trace.agent.config.client == context.client]
        if len(own) != 1:
            raise RuntimeError(
                f"{len(own)} runs used the model, and one reward cannot stand for them. Give every "
                "other role its own `client`"
            )
        return own[0].reward, own[0].last_reply


def _prepare(taskset: str, env: dict[str, Any], python: str) -> Callable[[], Player]:
    # Its harnesses start through uv, which it would otherwise download and install unasked.
    os.environ["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("uv"):
        raise RuntimeError(f"it needs `{python} -m pip install uv`")
    from verifiers.v1.utils.loaders import harness_class, load_environment, resolve_env_config

    given = env | {"taskset": env.get("taskset", {}) | {"id": taskset}}
    # Its own defaults are a hosted sandbox, and a shell in that for the model.
    for role, harness in resolve_env_config(given).agent_harnesses().items():
        if "runtime" not in (seat := given.get(role, {})):
            given[role] = seat | {"runtime": {"type": "subprocess"}}
            if harness.id == "bash" and "harness" not in seat:
                given[role]["harness"] = {"id": "null"}
            elif harness_class(harness.id).EXECUTES_CODE:
                raise ValueError(f"{harness.id} runs the model's code, so set env.{role}.runtime")
    environment = load_environment(resolve_env_config(given))
    return partial(Player, environment, list(environment.taskset.take(_MAX_TASKS)))


if __name__ == "__main__":
    serve = runpy.run_path(str(Path(__file__).with_name("forking.py")))["serve"]
    serve(sys.argv[1], partial(_prepare, **json.load(sys.stdin)["options"]))
