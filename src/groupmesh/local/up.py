"""`groupmesh up`: the shared services, and each team's workers, on this machine."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.config.loading import validate
from groupmesh.config.retention import retention_seconds
from groupmesh.config.schema import Teacher
from groupmesh.config.shared_engine import engine_config
from groupmesh.demo import MODEL
from groupmesh.errors import UserError
from groupmesh.local.mesh import Mesh, scratch_folder
from groupmesh.local.ports import is_listening
from groupmesh.models.chat import ChatFormat, keep_torch_out
from groupmesh.models.files import locate_model
from groupmesh.models.teacher import check_teacher, locate_teacher
from groupmesh.process import hardware
from groupmesh.rpc import credentials
from groupmesh.runs.directory import exclusive
from groupmesh.v1 import teams_pb2 as pb
from groupmesh.v1.teams_pb2_grpc import TeamServiceStub
from groupmesh.vision.catalogue import family_of

log = logging.getLogger(__name__)
_PORTS = {"--port": "coordinator", "--http-port": "http", "--tinker-port": "tinker_http"}


@dataclass(frozen=True)
class Options:
    settings: Sequence[str]
    teams: Sequence[str]
    teachers: Sequence[str]
    #: By their flags. 0 takes any.
    ports: Mapping[str, int]
    storage: str
    shared_trainer: bool
    retain: Sequence[str]


def up(folder: Path, options: Options, emit: Callable[[Any], None]) -> None:
    """Serves until it is interrupted. The folder keeps teams, tokens and runs for the next time."""
    settings = [f"model={MODEL}", *options.settings]
    retention_seconds(options.retain)
    config, addresses = engine_config(settings), _fixed(options.ports)
    takes_images = family_of(locate_model(config.model), config.vision.family) is not None
    shares = options.shared_trainer and bool(config.trainer.lora) and not takes_images
    teachers = _checked_teachers(config, options.teachers)
    options = replace(options, settings=settings, teachers=teachers, shared_trainer=shares)
    tokens = folder / "tokens"
    teams = options.teams or sorted(path.stem for path in tokens.glob("*.worker")) or ["default"]
    with exclusive(folder, "--folder", "mesh"), scratch_folder() as scratch:
        tokens.mkdir(mode=0o700, exist_ok=True)
        if not (tokens / "admin").exists():
            _write_secret(tokens / "admin", credentials.new_token())
        admin = (tokens / "admin").read_text().strip()
        with Mesh(
            scratch, folder / "logs", queues=True, token=admin, addresses=addresses, metrics=True
        ) as mesh:
            _start(mesh, config, folder, teams, options)
            address = mesh.address["coordinator"]
            emit(
                {
                    "address": address,
                    "gateway": mesh.address["gateway"],
                    "base_url": mesh.base_url,
                    "shared_trainer": mesh.address.get("shared_trainer"),
                    "tinker_url": mesh.tinker_url,
                    "tokens": tokens,
                    "teams": {
                        team: {r: mesh.address[f"{team}.{r}"] for r in ("agent_loop", "reward")}
                        for team in teams
                    },
                }
            )
            sys.stdout.flush()
            first = tokens / f"{teams[0]}.member"
            log.info("export GROUPMESH_ADDRESS=%s GROUPMESH_TOKEN_FILE=%s", address, first)
            try:
                mesh.supervisor.watch(asyncio.Event().wait())
            except KeyboardInterrupt:
                mesh.stop_trainers()
                raise


def _fixed(ports: Mapping[str, int]) -> dict[str, str]:
    addresses: dict[str, str] = {}
    for flag, port in ports.items():
        if port and is_listening(address := f"127.0.0.1:{port}"):
            raise UserError(f"{flag}: {port} is in use")
        if port and (other := next((r for r, at in addresses.items() if at == address), None)):
            raise UserError(f"{flag}: {port} is the {'gateway' if other == 'http' else other}'s")
        addresses |= {_PORTS[flag]: address} if port else {}
    return addresses


def _checked_teachers(config: Config, names: Sequence[str]) -> list[str]:
    """Returns the models as a run's config would name them."""
    models = (validate(Teacher, {"model": n}, "--teacher", Path.cwd()).model for n in names)
    teachers = [model for model in dict.fromkeys(models) if model != config.model]
    for model in teachers:
        keep_torch_out()
        check_teacher(ChatFormat(locate_model(config.model)), model)
        locate_teacher(model)
    return teachers


def _start(
    mesh: Mesh, config: Config, folder: Path, teams: Sequence[str], options: Options
) -> None:
    tokens, storage = folder / "tokens", f"--storage={options.storage or folder / 'storage'}"
    teachers = options.teachers
    coordinator = mesh.address["coordinator"]
    mesh.start_coordinator(
        folder / "redis",
        storage,
        f"--models={config.model}",
        "--teachers",
        *teachers,
        "--retain",
        *options.retain,
    )
    mesh.start_engines(config, storage, f"--coordinator={coordinator}", teachers=teachers)
    if options.shared_trainer:
        gpus = hardware.team_gpus(config.engine, 0, len(teachers))
        mesh.start_shared_trainer([storage, *options.settings], gpus)
    for index, team in enumerate(dict.fromkeys(teams), options.shared_trainer):
        mesh.supervisor.watch(_enrol(coordinator, team, tokens))
        worker = (tokens / f"{team}.worker").read_text().strip()
        gpus = hardware.team_gpus(config.engine, index, len(teachers))
        mesh.start_team(team, {credentials.TOKEN: worker}, gpus)
    targets = [
        {"targets": [address], "labels": {"instance": name}}
        for name, address in mesh.metrics_address.items()
    ]
    (folder / "prometheus.json").write_text(json.dumps(targets, indent=1) + "\n")
    mesh.wait_for("gateway", *mesh.engines, *["tinker"] * options.shared_trainer)
    mesh.supervisor.recovery = config.recovery


async def _enrol(coordinator: str, team: str, tokens: Path) -> None:
    async with rpc.connect(coordinator) as channel:
        stub, name = TeamServiceStub(channel), f"teams/{team}"
        if name not in (
            known.name for known in (await rpc.call(stub.ListTeams, pb.ListTeamsRequest())).teams
        ):
            try:
                await rpc.call(stub.SetTeam, pb.SetTeamRequest(team=pb.Team(name=name)))
            except grpc.aio.AioRpcError as error:
                raise UserError(f"--team: {error.details()}") from None
        for role in ("member", "worker"):
            if not (path := tokens / f"{team}.{role}").exists():
                request = pb.CreateTokenRequest(
                    team=name, role=pb.Role.Value(f"ROLE_{role.upper()}")
                )
                _write_secret(path, (await rpc.call(stub.CreateToken, request)).secret)


def _write_secret(path: Path, secret: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        print(secret, file=file)
