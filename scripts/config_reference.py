"""Prints docs/config.md from the config's own classes."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from groupmesh.config import (
    algorithm,
    data,
    engine,
    environment,
    external,
    plan_execute,
    rewards,
    schema,
    sources,
    tools,
    trackers,
    vision,
)

INTRODUCTION = """\
# Config

<!-- Written by `make docs` from the docstrings in src/groupmesh/config. -->

A config is a YAML file. `KEY=VALUE` arguments override it, with dots for nesting:
`trainer.lora.rank=8`. Relative paths, in overrides too, are relative to the file. An unknown key is
an error, and so is an option that the rest of the config would ignore.
"""
SECTIONS = {
    "Top level": schema.Config,
    "`data`": data.Data,
    "A named set in `data.train` or `data.eval`": sources.FileSet,
    "A Hugging Face dataset in `data.train` or `data.eval`": sources.HubDataset,
    "A generator in `data.train` or `data.eval`": sources.Generated,
    "`data.curriculum`": data.Curriculum,
    "`rollout`": schema.Rollout,
    "`algorithm`": algorithm.Algorithm,
    "`algorithm.rollout_weights`": algorithm.RolloutWeights,
    "`algorithm.score_centering`": algorithm.ScoreCentering,
    "`algorithm.critic`": algorithm.Critic,
    "`teacher`": schema.Teacher,
    "`trainer`": schema.TrainerSettings,
    "`trainer.lora`": schema.Lora,
    "`eval`": schema.Eval,
    "`engine`": engine.EngineSettings,
    "`vision`": vision.Vision,
    "`recovery`": schema.Recovery,
    "An entry of `trackers`": trackers.Tracker,
    "An entry of `tools`": tools.ToolEntry,
    **{f"`options` of the tool `{name}`": options for name, options in tools.BUILT_IN.items()},
    "`tool_calls`": tools.ToolCalls,
    "`environment`": environment.Environment,
    **{f"`options` of the environment `{name}`": o for name, o in environment.BUILT_IN.items()},
    "`external`": external.External,
    "`plan_execute`": plan_execute.PlanExecute,
    "`scoring`": rewards.Scoring,
    "A term of `reward`": rewards.RewardTerm,
    **{f"`options` of `{name}`": options for name, options in rewards.BUILT_IN.items()},
}


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        return "see below"
    return "" if value in (None, "", [], {}) else f"`{json.dumps(value)}`".replace('"', "")


def meanings(section: type[BaseModel]) -> dict[str, str]:
    """Returns the docstring under each key that has one, in the order of the keys."""
    found = {}
    for kind in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = " ".join(text.split())
    return {key: found[key] for key in section.model_fields if key in found}


def lines() -> Iterator[str]:
    yield INTRODUCTION.rstrip()
    for title, section in SECTIONS.items():
        if described := meanings(section):
            yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
        for key, meaning in described.items():
            yield f"| `{key}` | {default_of(section.model_fields[key])} | {meaning} |"


if __name__ == "__main__":
    print(*lines(), sep="\n")
