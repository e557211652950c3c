"""The commands that make a first config."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a config, two small CSV files and a reward, which train as they are."""
    from groupmesh.demo.starter import write_starter

    print(config := write_starter(folder))
    log.info(
        "Put your own rows and reward there, or run: groupmesh train %s", shlex.quote(str(config))
    )


@app.command(context_settings={"ignore_unknown_options": True})
def import_verl(
    script: Annotated[Path, typer.Argument(help="A shell script. It is read, and never run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="What you would pass to the script.")
    ] = None,
) -> None:
    """Print a config made from a verl script, and say what became of each of its keys."""
    from groupmesh.verl.importing.report import import_script

    imported = import_script(script, arguments or ())
    print(imported.config, end="", flush=True)
    log.info("%s", "\n".join(imported.report()))
