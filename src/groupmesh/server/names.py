"""Checks the form of a resource's name, and that the caller may use it."""

import re

from groupmesh.server.access import caller
from groupmesh.server.statuses import require

ID = "[a-z0-9][a-z0-9-]{0,62}"


def check_team(parent: str) -> str:
    require(re.fullmatch(f"teams/{ID}", parent), f"{parent!r:.200} is not teams/{{team}}")
    return caller().check(parent)


def check_run(name: str) -> str:
    require(
        re.fullmatch(f"teams/{ID}/runs/{ID}", name),
        f"{name!r:.200} is not teams/{{team}}/runs/{{run}} in lower-case letters, digits and -",
    )
    return caller().check(name)
