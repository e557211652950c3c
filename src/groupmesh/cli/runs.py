"""`groupmesh runs`: a team's runs on a shared mesh."""

import io
import logging
from pathlib import Path
from typing import Annotated

import typer

from groupmesh.cli.options import Address, ConfigFile, Overrides, print_json
from groupmesh.cli.remote import call_teams, connect, print_message
from groupmesh.errors import GroupmeshError, UserError
from groupmesh.formats.terminal import printable

log = logging.getLogger(__name__)
app = typer.Typer(
    name="runs",
    help="Runs on a shared mesh. GROUPMESH_TOKEN holds your token.",
    no_args_is_help=True,
)
Team = Annotated[str | None, typer.Option(help="For an admin: whose runs.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="Its id or its whole name.")]


@app.command()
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
    print(connect(address, team).submit(config, overrides or (), name, request_id).name)


@app.command("list")
def list_runs(address: Address, team: Team = None) -> None:
    """Print a line for each of the team's runs. An admin gets every team's."""
    teams = [team]
    if not team and not call_teams(address, "Identify").team.name:
        listed = call_teams(address, "ListTeams").teams
        teams = [known.name.removeprefix("teams/") for known in listed]
    for name in teams:
        for run in connect(address, name).runs():
            print_message(run, "config_json", "metrics", "policy", "directory")


@app.command()
def show(run: RunName, address: Address, team: Team = None) -> None:
    """Print a run, with its config and its last step's metrics."""
    print_message(connect(address, team).get(run))


@app.command()
def watch(run: RunName, address: Address, team: Team = None) -> None:
    """Follow a run until it ends. Exits 0 only if it succeeded."""
    from groupmesh.config import Config
    from groupmesh.local.progress import step_line
    from groupmesh.v1.runs_pb2 import RUN_STATE_PENDING, RUN_STATE_SUCCEEDED

    shown, said = 0, ""
    for state in connect(address, team).watch(run):
        if state.waiting and state.waiting != said:
            log.warning("The run waits: %s", said := state.waiting)
        elif state.state == RUN_STATE_PENDING:
            log.info("Waiting for one of the team's trainer hosts")
        if state.metrics and state.step != shown:
            steps = Config.model_validate_json(state.config_json).trainer.steps
            log.info("%s", step_line(shown := state.step, steps, state.metrics))
    print_message(state, "config_json", "policy")
    if state.state != RUN_STATE_SUCCEEDED:
        raise (UserError if state.user_error else GroupmeshError)(state.error or "it was cancelled")


@app.command()
def logs(
    run: RunName,
    address: Address,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the run ends.")] = False,
    team: Team = None,
) -> None:
    """Print what the team's workers and trainers have logged about a run."""
    for line in connect(address, team).logs(run, follow):
        print(printable(line), flush=True)


@app.command()
def ledger(run: RunName, address: Address, team: Team = None) -> None:
    """Print a line for each of a run's prompts: how it ended, and why if it failed."""
    from groupmesh.runs.records import parse_record

    content = connect(address, team)._read(run, "ledger.jsonl")
    for line in parse_record(io.BytesIO(content), Path(run, "ledger.jsonl")):
        print_json(line)


@app.command()
def cancel(run: RunName, address: Address, team: Team = None) -> None:
    """End a run. It keeps its last checkpoint."""
    print_message(
        connect(address, team).cancel(run), "config_json", "metrics", "policy", "directory"
    )


@app.command()
def download(
    run: RunName,
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR")],
    address: Address,
    team: Team = None,
) -> None:
    """Copy a run's directory here, for export, episodes, doctor and ui."""
    connect(address, team).download(run, out_dir)
    print(out_dir)


@app.command()
def delete(run: RunName, address: Address, team: Team = None) -> None:
    """Remove a run that has ended, with its checkpoints. It cannot be undone."""
    connect(address, team).delete(run)


@app.command()
def usage(address: Address, team: Team = None) -> None:
    """Print the team's requests, tokens and stored bytes."""
    print_message(connect(address, team).usage())
