"""The commands that start a shared mesh, or one of its services."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from groupmesh.cli.options import print_json
from groupmesh.process.tether import python_module

app = typer.Typer()
Service = Literal[
    "coordinator",
    "gateway",
    "engine",
    "agent-loop",
    "reward",
    "trainer",
    "shared-trainer",
    "tinker",
]


@app.command()
def up(
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="model, dtype and engine.*")
    ] = None,
    folder: Annotated[Path, typer.Option(help="For its runs, tokens and logs.")] = Path("mesh"),
    team: Annotated[
        list[str] | None,
        typer.Option(help="Once for each team. Default: the folder's, or `default`."),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The coordinator's. 0 takes any.")
    ] = 7470,
    http_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The OpenAI endpoint's. 0 takes any.")
    ] = 0,
    teacher: Annotated[
        list[str] | None, typer.Option(help="Once for each further model that runs may distil.")
    ] = None,
    storage: Annotated[
        str,
        typer.Option(
            help="For teams and runs: a folder, or s3://BUCKET/PREFIX. Default: in --folder."
        ),
    ] = "",
    shared_trainer: Annotated[
        bool,
        typer.Option(help="Train all teams' adapters on one base model, and serve Tinker's API."),
    ] = True,
    tinker_port: Annotated[
        int, typer.Option(min=0, max=65535, help="That API's. 0 takes any.")
    ] = 0,
    retain: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=DAYS",
            help="How long ended runs, or their checkpoints or media, are kept.",
        ),
    ] = None,
) -> None:
    """Start a mesh on loopback, with workers for each team and no run."""
    from groupmesh.local.up import Options, up

    ports = {"--port": port, "--http-port": http_port, "--tinker-port": tinker_port}
    options = Options(
        settings or [], team or [], teacher or [], ports, storage, shared_trainer, retain or []
    )
    up(folder.absolute(), options, print_json)


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
def serve(role: Service, context: typer.Context) -> None:
    """Run one service. `groupmesh serve ROLE --help` lists its options."""
    trainers = {"trainer": "groupmesh_trainer", "shared-trainer": "groupmesh_trainer.shared"}
    module = trainers.get(role, f"groupmesh_services.{role.replace('-', '_')}")
    command = python_module(module, *context.args)
    os.execv(command[0], command)
