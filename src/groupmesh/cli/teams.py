"""`groupmesh teams`: what an admin does on a shared mesh."""

import logging
import time
from typing import Annotated, Literal

import typer

from groupmesh.cli.options import Address
from groupmesh.cli.remote import call_teams, connect, print_message
from groupmesh.errors import UserError

log = logging.getLogger(__name__)
app = typer.Typer(name="teams", help="Teams and their tokens, for an admin.", no_args_is_help=True)
Role = Literal["member", "worker", "admin", "monitor"]
_ZERO = "0 brings back the default."
Quota = Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help=_ZERO)]


@app.command("set")
def set_team(
    name: str,
    address: Address,
    weight: Annotated[
        float | None, typer.Option(help="Its share of tokens while engines are full.")
    ] = None,
    max_runs: Quota = None,
    max_requests: Quota = None,
    max_bytes: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help=_ZERO)] = None,
) -> None:
    """Create a team, or change its settings. Those that are left out stay as they are."""
    from groupmesh.v1.teams_pb2 import Team

    known = {team.name: team for team in call_teams(address, "ListTeams").teams}
    team = known.get(f"teams/{name}") or Team(name=f"teams/{name}")
    quotas = {"max_runs": max_runs, "max_requests": max_requests, "max_bytes": max_bytes}
    for key, value in (quotas | {"weight": weight}).items():
        if value is not None:
            setattr(team, key, value)
    print_message(call_teams(address, "SetTeam", team=team).team)


@app.command("list")
def list_teams(address: Address) -> None:
    """Print every team, and the ids of the tokens."""
    print_message(call_teams(address, "ListTeams"))


@app.command()
def token(
    role: Role,
    address: Address,
    team: Annotated[str | None, typer.Option(help="For a member or a worker.")] = None,
    days: Annotated[
        float | None, typer.Option(min=1e-5, max=36500, help="Until it expires. Default: never.")
    ] = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    if bool(team) != (role in ("member", "worker")):
        raise UserError(
            f"--team: a token of role {role} " + ("takes none" if team else "needs one")
        )
    made = call_teams(
        address,
        "CreateToken",
        team=team and f"teams/{team}",
        role=f"ROLE_{role.upper()}",
        ttl_seconds=round((days or 0) * 86400),
    )
    log.info("To revoke it: groupmesh teams revoke %s", made.token.id)
    print(made.secret)


@app.command()
def revoke(token_id: str, address: Address) -> None:
    """Stop taking a token."""
    call_teams(address, "RevokeToken", id=token_id)


@app.command()
def audit(
    address: Address,
    days: Annotated[float, typer.Option(min=0, max=18000, help="How far back.")] = 30,
) -> None:
    """Print who did what, as a line of JSON each."""
    from groupmesh.v1.teams_pb2 import ReadAuditRequest

    client, request = (
        connect(address, None),
        ReadAuditRequest(since=int(time.time() - days * 86400)),
    )
    for response in client._call(lambda given: list(client._teams.ReadAudit(given)), request):
        print(*response.entries, sep="\n")
