"""The commands for looking at a run."""

import itertools
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from groupmesh.cli.options import Reference, print_json, reward_settings
from groupmesh.config.evaluation import Eval
from groupmesh.errors import UserError
from groupmesh.formats.terminal import printable
from groupmesh.runs.directory import RunDirectory

app = typer.Typer()
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR")]


@app.command()
def episodes(
    run_dir: RunDir,
    step: Annotated[str, typer.Option(help="One step, or FIRST:LAST with either left out.")] = ":",
    min_reward: float | None = None,
    max_reward: float | None = None,
    stop_reason: Literal["stop", "length", "turns", "time", "error"] | None = None,
    data_source: str | None = None,
    limit: Annotated[int | None, typer.Option(min=0)] = None,
    reward: Annotated[
        str | None, typer.Option(help="Score them again with this, as `new_reward`.")
    ] = None,
    held_out: Annotated[
        bool, typer.Option("--eval", help="Those of evaluations, and not of training.")
    ] = False,
    as_rows: Annotated[
        bool, typer.Option("--rows", help="Each prompt's best one, as a row for preset sft.")
    ] = False,
) -> None:
    """Print a run's episodes, a JSON line for each."""
    from groupmesh.runs.episode_rows import best_rows
    from groupmesh.runs.episodes import PLAIN_COLUMNS, Filter, find_episodes
    from groupmesh.runs.eval_episodes import stored
    from groupmesh.runs.records import read_record

    if not (span := re.fullmatch(r"([0-9]{0,18})(:([0-9]{0,18}))?", step)) or not step:
        raise UserError(f"--step: expected a step or FIRST:LAST, not {step!r}")
    steps = range(int(span[1] or 0), int((span[3] or 2**62) if span[2] else span[1]) + 1)
    directory, passing = RunDirectory(run_dir), Eval().pass_reward
    # `groupmesh eval` stores episodes where nothing has been trained, too.
    if directory.description.exists() or not (held_out and directory.eval_episodes.is_dir()):
        passing = directory.read().config.eval.pass_reward
    if as_rows and reward:
        raise UserError("--rows: goes by the rewards that were stored, so it takes no --reward")
    min_reward = passing if as_rows and min_reward is None else min_reward
    wanted = Filter(steps, min_reward, max_reward, stop_reason, data_source)
    if reward and held_out:
        raise UserError("--reward: takes training's episodes. For others, run `groupmesh eval`")
    if not reward:
        files = (path for at, _, path in sorted(stored(directory.eval_episodes)) if at in steps)
        evaluated = filter(wanted.passes, itertools.chain.from_iterable(map(read_record, files)))
        rows = evaluated if held_out else find_episodes(directory.episodes, wanted, whole=as_rows)
        for row in itertools.islice(best_rows(rows) if as_rows else rows, limit):
            print_json({key: value for key, value in row.items() if key != "row"})
        return

    from groupmesh.local.score import score_episodes
    from groupmesh.v1.types_pb2 import Reward

    def emit(row: dict[str, Any], result: Reward) -> None:
        new = (
            {"new_reward": None, "new_error": result.error}
            if result.error
            else {"new_reward": result.value}
        )
        print_json({key: row[key] for key in PLAIN_COLUMNS} | new)

    score_episodes(reward_settings(reward, ()), directory.episodes, wanted, limit, emit)


@app.command()
def compare(before: Reference, after: Reference) -> None:
    """List the held-out prompts that the second step won and lost against the first."""
    from groupmesh.runs.comparison import compare

    for line in compare(before, after):
        print_json(line)


@app.command()
def doctor(run_dir: RunDir) -> None:
    """Say why a run is not learning. Exits 1 if it finds a problem. It runs the run's reward."""
    from groupmesh.local.doctor import report

    lines, is_well = report(run_dir)
    print(printable("\n".join(lines)))
    raise typer.Exit(not is_well)


@app.command()
def ui(
    folders: Annotated[
        list[Path] | None, typer.Argument(help="Runs, or folders of them. Default: this one.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(help="Show your team's runs on this mesh. Default: GROUPMESH_ADDRESS."),
    ] = None,
    team: Annotated[str | None, typer.Option(help="For an admin: whose runs.")] = None,
    gateway: Annotated[
        str | None, typer.Option(help="For an admin: its host:port, to show engines.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 takes any.")] = 0,
) -> None:
    """Serve a page of runs, their curves and their episodes, and print its address."""
    from groupmesh.ui.remote import RemoteMesh
    from groupmesh.ui.server import serve_page
    from groupmesh.ui.sources import Folders

    if address and folders:
        raise UserError("give folders or --address, and not both")
    if not folders:
        address = address or os.environ.get("GROUPMESH_ADDRESS")
    serve_page(
        RemoteMesh(address, team, gateway) if address else Folders(folders or [Path()]), port
    )
