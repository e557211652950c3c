"""The commands for a mesh that several teams share."""

import io
import logging
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from groupmesh.cli.options import Address, ConfigFile, Overrides, print_json
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.tether import python_module

if TYPE_CHECKING:
    from groupmesh.client import Client

log = logging.getLogger(__name__)
app = typer.Typer()
runs_app = typer.Typer(
    help="Runs on a shared mesh. GROUPMESH_TOKEN holds your token.", no_args_is_help=True
)
teams_app = typer.Typer(help="Teams and their tokens, for an admin.", no_args_is_help=True)
app.add_typer(runs_app, name="runs")
app.add_typer(teams_app, name="teams")

Team = Annotated[str | None, typer.Option(help="For an admin: whose runs.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="Its id or its whole name.")]
Service = Literal["coordinator", "gateway", "engine", "agent-loop", "reward", "trainer"]
Role = Literal["member", "worker", "admin", "monitor"]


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
) -> None:
    """Start a mesh on loopback, with workers for each team and no run."""
    from groupmesh.local.up import up

    up(folder.absolute(), settings or [], team or [], port, http_port, print_json)


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
def serve(role: Service, context: typer.Context) -> None:
    """Run one service. `groupmesh serve ROLE --help` lists its options."""
    module = (
        "groupmesh_trainer" if role == "trainer" else f"groupmesh_services.{role.replace('-', '_')}"
    )
    command = python_module(module, *context.args)
    os.execv(command[0], command)


def _client(address: str, team: str | None) -> "Client":
    from groupmesh.client import Client

    return Client(address, team=team)


def _print(message: Any, *without: str) -> None:
    from google.protobuf.json_format import MessageToDict

    fields = MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    _unquote(message, fields)
    if metrics := getattr(message, "metrics", None):  # As in metrics.jsonl, and not "NaN".
        fields["metrics"] = {k: v if math.isfinite(v) else None for k, v in sorted(metrics.items())}
    print_json({key: value for key, value in fields.items() if key not in without})


def _unquote(message: Any, fields: dict[str, Any]) -> None:
    """Protobuf's JSON puts 64-bit numbers in quotes."""
    for name, shown in fields.items():
        value, field = getattr(message, name), message.DESCRIPTOR.fields_by_name[name]
        if type(value) is int and not field.enum_type:
            fields[name] = value
        elif isinstance(shown, list) and field.message_type:
            for pair in zip(value, shown, strict=True):
                _unquote(*pair)
        elif hasattr(value, "DESCRIPTOR"):
            _unquote(value, shown)


@runs_app.command()
def submit(
    config: ConfigFile,
    address: Address,
    overrides: Overrides = None,
    name: Annotated[
        str, typer.Option(help="The run's id. That of one that has ended resumes it.")
    ] = "",
    request_id: Annotated[
        str, typer.Option(help="Sending the same one again makes no second run.")
    ] = "",
    team: Team = None,
) -> None:
    """Upload a config's data and code, and queue its run."""
    print(_client(address, team).submit(config, overrides or (), name, request_id).name)


@runs_app.command("list")
def list_runs(address: Address, team: Team = None) -> None:
    """Print a line for each of the team's runs. An admin gets every team's."""
    teams = [team]
    if not team and not _team_service(address, "Identify").team.name:
        listed = _team_service(address, "ListTeams").teams
        teams = [known.name.removeprefix("teams/") for known in listed]
    for name in teams:
        for run in _client(address, name).runs():
            _print(run, "config_json", "metrics", "policy", "directory")


@runs_app.command()
def show(run: RunName, address: Address, team: Team = None) -> None:
    """Print a run, with its config and its last step's metrics."""
    _print(_client(address, team).get(run))


@runs_app.command()
def watch(run: RunName, address: Address, team: Team = None) -> None:
    """Follow a run until it ends. Exits 0 only if it succeeded."""
    from groupmesh.config import Config
    from groupmesh.local.progress import step_line
    from groupmesh.v1.runs_pb2 import RUN_STATE_PENDING, RUN_STATE_SUCCEEDED

    shown = 0
    for state in _client(address, team).watch(run):
        if state.state == RUN_STATE_PENDING:
            log.info("Waiting for one of the team's trainer hosts. Each takes one run at a time")
        if state.metrics and state.step != shown:
            steps = Config.model_validate_json(state.config_json).trainer.steps
            log.info("%s", step_line(shown := state.step, steps, state.metrics))
    _print(state, "config_json", "policy")
    if state.state != RUN_STATE_SUCCEEDED:
        raise (UserError if state.user_error else GroupmeshError)(state.error or "it was cancelled")


@runs_app.command()
def ledger(run: RunName, address: Address, team: Team = None) -> None:
    """Print a line for each of a run's prompts: how it ended, and why if it failed."""
    from groupmesh.runs.records import parse_record

    for line in parse_record(io.BytesIO(_client(address, team)._read(run, "ledger.jsonl"))):
        print_json(line)


@runs_app.command()
def cancel(run: RunName, address: Address, team: Team = None) -> None:
    """End a run. It keeps its last checkpoint."""
    _print(_client(address, team).cancel(run), "config_json", "metrics", "policy", "directory")


@runs_app.command()
def download(
    run: RunName,
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR")],
    address: Address,
    team: Team = None,
) -> None:
    """Copy a run's directory here, for export, episodes, doctor and ui."""
    _client(address, team).download(run, out_dir)
    print(out_dir)


@runs_app.command()
def delete(run: RunName, address: Address, team: Team = None) -> None:
    """Remove a run that has ended, with its checkpoints. It cannot be undone."""
    _client(address, team).delete(run)


@runs_app.command()
def usage(address: Address, team: Team = None) -> None:
    """Print the team's requests, tokens and stored bytes."""
    _print(_client(address, team).usage())


def _team_service(address: str, method: str, **fields: Any) -> Any:
    from groupmesh.v1 import teams_pb2

    client = _client(address, None)
    return client._call(
        getattr(client._teams, method), getattr(teams_pb2, f"{method}Request")(**fields)
    )


Quota = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="0 is the default.")]


@teams_app.command("set")
def set_team(
    name: str,
    address: Address,
    weight: Annotated[float, typer.Option(help="Its share of tokens while engines are full.")] = 1,
    max_runs: Quota = 0,
    max_requests: Quota = 0,
    max_bytes: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="0 is the default.")] = 0,
) -> None:
    """Create a team, or replace its settings."""
    quotas = {"max_runs": max_runs, "max_requests": max_requests, "max_bytes": max_bytes}
    _print(
        _team_service(
            address, "SetTeam", team={"name": f"teams/{name}", "weight": weight, **quotas}
        ).team
    )


@teams_app.command("list")
def list_teams(address: Address) -> None:
    """Print every team, and the ids of the tokens."""
    _print(_team_service(address, "ListTeams"))


@teams_app.command()
def token(
    role: Role,
    address: Address,
    team: Annotated[str | None, typer.Option(help="For a member or a worker.")] = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    if bool(team) != (role in ("member", "worker")):
        raise UserError(
            f"--team: a token of role {role} " + ("takes none" if team else "needs one")
        )
    made = _team_service(
        address, "CreateToken", team=team and f"teams/{team}", role=f"ROLE_{role.upper()}"
    )
    log.info("To revoke it: groupmesh teams revoke %s", made.token.id)
    print(made.secret)


@teams_app.command()
def revoke(token_id: str, address: Address) -> None:
    """Stop taking a token."""
    _team_service(address, "RevokeToken", id=token_id)
