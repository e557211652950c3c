"""The public surface as lines of text, each of which is one promise.

`make promises` adds the new ones to surface.txt. Only an edit by hand takes one back.
"""

import importlib
import inspect
import json
import pkgutil
import re
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import pyarrow.parquet
import typer
from pydantic import BaseModel

import groupmesh.v1
from groupmesh import cli
from groupmesh.cli.serving import Service
from groupmesh.config import Config, algorithm, rewards, tools
from groupmesh.plugins.verl_modules import MODULES as VERL_MODULES
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import EpisodeWriter, step_file
from groupmesh_services.server.apis import ROUTES
from tests.support import commands
from tests.support.builders import ROOT, random_groups

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = (
    "groupmesh",
    "groupmesh.agents",
    "groupmesh.client",
    "groupmesh.engines",
    "groupmesh.episodes",
    "groupmesh.errors",
    "groupmesh.tools",
    "groupmesh.verl",
    "groupmesh.vision",
    "groupmesh_trainer.algorithms",
)
# Users are given these, and never make one.
HANDED_OUT = {"ClaimedEpisode", "Episode", "Generated", "Groups", "Reply", "Tokens", "Tools"}
HANDED_OUT |= {"Run"}
# By which a mesh's own processes talk to each other.
INTERNAL = {"GROUPMESH_HEARTBEAT", "GROUPMESH_TETHERED_PID", "--no-torch", "--report"}
INTERNAL |= {"GROUPMESH_SERVICE_LOG_LEVEL", "GROUPMESH_EPISODE_KEY", "--of-one-run"}


def signature(name, function):
    """A new optional parameter only adds a line. Any other change takes one away."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    is_open = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in is_open]
    yield f"python {name}({', '.join(required)})" + " async" * inspect.iscoroutinefunction(function)
    for position, parameter in enumerate(parameters):
        if parameter.kind in is_open:
            yield f"python {name} takes {'*' * (is_open.index(parameter.kind) + 1)}"
        elif parameter.default is not parameter.empty:
            place = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {position}"
            yield f"python {name} takes {parameter.name}={parameter.default!r}{place}"


def members(name, kind):
    yield f"python {name} class"
    own = [base for base in kind.__mro__ if base.__module__.startswith("groupmesh")]
    if any("__init__" in vars(base) for base in own) and kind.__name__ not in HANDED_OUT:
        yield from signature(name, kind)
    for base in own:
        fields = {*inspect.get_annotations(base)}
        fields |= {*re.findall(r"#: .*\n\s+self\.(\w+)", inspect.getsource(base))}
        for member in fields | vars(base).keys():
            if member.startswith(("_", "model_")):
                continue
            value = getattr(kind, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield from (
                signature(f"{name}.{member}", value) if is_method else [f"python {name}.{member}"]
            )


def python():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            describe = members if inspect.isclass(value) else signature
            yield from describe(f"{module.__name__}.{name}", value)
    for module, names in VERL_MODULES.items():
        yield from (f"stand-in {module} {name}" for name in names)


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def command_line(name="groupmesh", command=None):
    command = command or typer.main.get_command(cli.app)
    if hasattr(command, "commands"):
        for inner in command.commands:
            yield from command_line(f"{name} {inner}", command.commands[inner])
        return
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    required = [p.opts[0] for p in command.params if p.required]
    yield f"command {name} ({', '.join(required)})"
    for parameter in command.params:
        label = parameter.opts[0]
        if parameter in arguments:
            yield f"command {name} takes {label} at {arguments.index(parameter)}"
        else:
            yield f"command {name} takes {label}={parameter.default}"
        for choice in choices(parameter.type_descriptor.annotation):
            yield f"command {name} {label} may be {choice}"


def service_flags():
    for role in get_args(Service):
        usage = commands.groupmesh("serve", role, "--help").stdout
        for flag in {*re.findall(r"^  (--[\w-]+)", usage, re.MULTILINE)} - INTERNAL:
            yield f"command groupmesh serve {role} takes {flag}"


def config_keys(prefix, annotation):
    yield from (f"config {prefix} may be {choice}" for choice in choices(annotation))
    if get_origin(annotation):
        for inner in get_args(annotation):
            yield from config_keys(prefix, inner)
    elif inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            key = f"{prefix}.{name}".lstrip(".")
            if field.is_required():
                yield f"config {key} is required"
            else:
                default = field.get_default(call_default_factory=True)
                yield f"config {key} = {json.dumps(default, default=lambda section: {})}"
            yield from config_keys(key, field.annotation)


def config():
    yield from config_keys("", Config)
    for key, built_in in (("reward", rewards.BUILT_IN), ("tools", tools.BUILT_IN)):
        for name, options in built_in.items():
            yield f"config {key}.name may be {name}"
            yield from config_keys(f"{key}[{name}].options", options)
    names = {"advantage": algorithm.ADVANTAGE_OPTIONS, "loss": algorithm.LOSS_OPTIONS}
    for key, table in names.items():
        yield from (f"config algorithm.{key} may be {name}" for name in table)
    for name, preset in algorithm.PRESETS.items():
        yield f"config algorithm.preset {name} means {json.dumps(preset, sort_keys=True)}"


def rpcs():
    """By name only. `make check-proto` compares their messages."""
    for module in pkgutil.iter_modules(groupmesh.v1.__path__, "groupmesh.v1."):
        if module.name.endswith("_pb2"):
            for service in importlib.import_module(
                module.name
            ).DESCRIPTOR.services_by_name.values():
                yield from (f"rpc {service.name} {method.name}" for method in service.methods)


def in_source(pattern, *folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {found for path in paths for found in re.findall(pattern, path.read_text())}


def routes_and_variables():
    for method, path in in_source(
        r'web\.(get|post|put|delete)\(\s*"(/[^"]*)"', "services", "src/groupmesh/server"
    ):
        yield f"http {method.upper()} {path}"
    yield from (f"http POST {path}" for path in ROUTES)
    for name in in_source(r'"(GROUPMESH_[A-Z_]*[A-Z])"', "src", "services", "trainer"):
        if name not in INTERNAL:
            yield f"variable {name}"


def stored():
    """test_formats.py checks what is inside the other files."""
    yield from (f"file {path}" for path in vars(RunDirectory(Path())).values() if path.name)
    with tempfile.TemporaryDirectory() as folder:
        EpisodeWriter(Path(folder), 0, 2**20).write(1, random_groups())
        for column in pyarrow.parquet.read_schema(step_file(Path(folder), 1)):
            yield f"column {column.name} {str(column.type).partition('<')[0]}"


def surface():
    parts = python, command_line, service_flags, config, rpcs, routes_and_variables, stored
    return {line for part in parts for line in part()}


def promised():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))
