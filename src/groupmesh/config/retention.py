"""Reads the `--retain` flags of a coordinator."""

import math
from collections.abc import Sequence

from groupmesh.errors import UserError

_KINDS = ("runs", "checkpoints", "media")


def retention_seconds(given: Sequence[str]) -> dict[str, float]:
    """Returns how long each kind is kept after its run has ended."""
    found = {}
    for text in given:
        kind, _, days = text.partition("=")
        try:
            found[kind] = float(days) * 86400
        except ValueError:
            found[kind] = math.nan
        if kind not in _KINDS or not 0 < found[kind] < math.inf:
            raise UserError(
                f"--retain: {text!r} is not KIND=DAYS. The kinds are {', '.join(_KINDS)}"
            )
    return found
