"""The agents that a config can name: built in, registered in a file, or listed in YAML."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from groupmesh.agents import AgentLoop
from groupmesh.agents.loop import REGISTERED
from groupmesh.config import Config
from groupmesh.config.yaml_text import parse_yaml
from groupmesh.errors import UserError, describe, suggest
from groupmesh.formats.text_files import read_text
from groupmesh.plugins.loading import import_file, import_target
from groupmesh.verl.agents import AgentLoopBase, VerlAgent
from groupmesh_services.agent_loop.built_in import SingleTurnAgent, ToolAgent
from groupmesh_services.agent_loop.plan_execute.agent import PlanExecuteAgent
from groupmesh_services.agent_loop.plan_execute.reflection import ReflectionCache

Factory = Callable[[], AgentLoop]
_BUILT_IN: dict[str, type] = {
    "single_turn": SingleTurnAgent,
    "tool": ToolAgent,
    "plan_execute": PlanExecuteAgent,
}
_VERL_NAMES = {"single_turn_agent": "single_turn", "tool_agent": "tool"}
_VERL_CLASSES = {"SingleTurnAgentLoop": "single_turn", "ToolAgentLoop": "tool"}
_prepared: set[type] = set()


async def load_agents(config: Config, ready: Mapping[str, Factory]) -> dict[str, Factory]:
    listed: dict[str, tuple[type, dict[str, Any]]] = {}
    registered: dict[str, type] = {}
    for path in map(Path, config.rollout.agents):
        if path.suffix == ".py":
            registered |= _registered_by(path)
        else:
            listed |= _read_list(path)
    classes = _BUILT_IN | {alias: _BUILT_IN[name] for alias, name in _VERL_NAMES.items()}
    classes |= registered
    known: dict[str, tuple[type, dict[str, Any]]] = {
        name: (cls, {}) for name, cls in classes.items()
    } | listed
    usable = {
        name: entry
        for name, entry in known.items()
        if config.tools or entry[0] not in (ToolAgent, PlanExecuteAgent)
    }
    if (name := config.rollout.agent or "") not in {*usable, *ready}:
        problem = (
            "needs `tools`" if name in known else f"is unknown. {suggest(name, {*usable, *ready})}"
        )
        problem = "needs an `environment`" if name == "environment" else problem
        raise UserError(f"rollout.agent: {name!r} {problem}")
    reflections = ReflectionCache(config.plan_execute.cached_reflections)
    factories = {**ready}
    for name, (cls, parameters) in usable.items():
        shared = {"cache": reflections} if cls is PlanExecuteAgent else {}
        factories[name] = await _factory(name, cls, parameters | shared)
    return factories


@cache
def _registered_by(path: Path) -> dict[str, type]:
    """Loads a file's agents apart from other files', since two runs may use one name."""
    REGISTERED.clear()
    module = import_file(path)
    # It may have been imported already, by a YAML list or as a file of tools.
    named = {
        vars(c)["_registered_as"]: c
        for c in vars(module).values()
        if inspect.isclass(c) and "_registered_as" in vars(c)
    }
    return named | REGISTERED


def _read_list(path: Path) -> dict[str, tuple[type, dict[str, Any]]]:
    entries = parse_yaml(read_text(path), str(path))
    if not isinstance(entries, list):
        raise UserError(f"{path}: expected a list of agents, each with `name` and `_target_`")
    listed = {}
    for number, entry in enumerate(entries, 1):
        parameters = dict(entry) if isinstance(entry, dict) else {}
        name, target = parameters.pop("name", None), parameters.pop("_target_", None)
        if not isinstance(name, str) or not isinstance(target, str):
            raise UserError(f"{path}: agent {number} needs a `name` and a `_target_`")
        if name in listed:
            raise UserError(f"{path}: two agents are called {name!r}")
        if target.startswith(("verl.", "groupmesh.verl.")):
            target = _VERL_CLASSES.get(target.rpartition(".")[2], target)
        try:
            listed[name] = _BUILT_IN.get(target) or import_target(target, path.parent), parameters
        except UserError as error:
            raise UserError(f"{path}: agent {name!r}: {error}") from None
    return listed


async def _factory(name: str, cls: type, parameters: dict[str, Any]) -> Factory:
    try:
        if inspect.isclass(cls) and issubclass(cls, AgentLoopBase):
            return partial(VerlAgent, cls, **parameters)
        if not inspect.isclass(cls) or not issubclass(cls, AgentLoop):
            raise UserError("it is not a subclass of groupmesh.agents.AgentLoop")
        if not inspect.iscoroutinefunction(cls.run):
            raise UserError("its `run` must be `async def`")
        if cls not in _prepared:
            if inspect.isawaitable(result := cls.set_up()):
                await result
            _prepared.add(cls)
        cls(**parameters)  # So that a wrong parameter is found now.
    except Exception as error:
        raise UserError(f"the agent {name!r}: {describe(error)}") from error
    return partial(cls, **parameters)
