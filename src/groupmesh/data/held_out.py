"""Keeps held-out rows out of generated ones, since two seeds can give the same problem."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from groupmesh.config.sources import OBSERVATION, REASONING_GYM
from groupmesh.data.layouts import Row


class HeldOutRows:
    """A row is known by its prompt. Where a whole set shares one, as an environment's seeds do,
    it is known by its answer and its columns too."""

    def __init__(self, rows: Iterable[Row]) -> None:
        prompts, self._wholes = defaultdict[str, list[str]](list), set[str]()
        for row in rows:
            prompts[row.get("set", "")].append(_prompt(row))
            self._wholes.add(_whole(row))
        self._prompts = {p for listed in prompts.values() if len(set(listed)) > 1 for p in listed}
        self._prompts |= {
            p for p, *others in prompts.values() if not others and OBSERVATION not in p
        }

    def __contains__(self, row: Any) -> bool:
        return _prompt(row) in self._prompts or _whole(row) in self._wholes


def _prompt(row: Row) -> str:
    return json.dumps(
        [[message["role"], message["content"].strip()] for message in row["messages"]]
    )


def _whole(row: Row) -> str:
    columns = {k: v for k, v in row.get("columns", {}).items() if k not in ("id", REASONING_GYM)}
    return json.dumps([_prompt(row), columns], sort_keys=True, default=str)
