"""Chooses each slot's row by how often groups like it have had signal.

All that it knows is in the ledger, which a resume rolls back with the checkpoint and reads again.
So it has no state of its own to save, and a resumed run chooses as the first attempt did.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from groupmesh.data.schedule import Schedule
from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.protocol.seeds import derive_seed
from groupmesh.runs.directory import RunDescription
from groupmesh.runs.records import Line

# What each group leaves of the evidence before it, so that about five are remembered.
_DECAY = 0.8
# How many groups a guess is worth: a new source's that it has signal, a row's that it is like its
# source.
_PRIOR = 0.5


@dataclass
class _Evidence:
    signal: float = 0.0
    groups: float = 0.0

    def add(self, has_signal: bool) -> None:
        self.signal, self.groups = _DECAY * self.signal + has_signal, _DECAY * self.groups + 1


class Curriculum:
    def __init__(
        self, run: RunDescription, rows: IndexedSnapshot, ledger: Iterable[Line], step: int
    ) -> None:
        """The ledger ends at `step`."""
        config = run.config
        assert config.data.curriculum
        self._floor, self._seed, self._rows = config.data.curriculum.floor, config.seed, rows
        self._size, self._ahead = config.rollout.prompts_per_step, config.rollout.max_staleness
        self._first_slot = run.first_slot
        self._schedule = Schedule(rows, run.dataset_digest, config.seed, run.first_slot)
        self._sources: dict[str, _Evidence] = {}
        self._seen: dict[tuple[str, str], _Evidence] = {}
        #: The row of each slot that is open.
        self.chosen: dict[int, int] = {}
        for opened in range(step + 1, self._ahead + 2):
            self._choose(opened)
        for trained, lines in itertools.groupby(ledger, lambda line: line["step"]):
            self._observe(lines)
            if trained + 1 + self._ahead > step:
                self._choose(trained + 1 + self._ahead)

    def advance(self, step: int, lines: Iterable[Line]) -> None:
        """Takes a step's lines of the ledger, and chooses for the step that its weights open."""
        self._observe(lines)
        self.chosen = {slot: row for slot, row in self.chosen.items() if slot >= step * self._size}
        self._choose(step + 1 + self._ahead)

    def _observe(self, lines: Iterable[Line]) -> None:
        for line in lines:
            source, has_signal = line.get("data_source", ""), line["status"] == "trained"
            self._sources.setdefault(source, _Evidence(_PRIOR, _PRIOR)).add(has_signal)
            if line["slot"] >= self._first_slot:  # Earlier ids were those of other rows.
                self._seen.setdefault((source, line["prompt_id"]), _Evidence()).add(has_signal)

    def _choose(self, step: int) -> None:
        for slot in range((step - 1) * self._size, step * self._size):
            self.chosen[slot] = self._row_for(slot)

    def _row_for(self, slot: int) -> int:
        """Offers the slot's own row and then random slots' rows, and takes each by its chance."""
        offered = slot
        for attempt in itertools.count():
            position = self._schedule.position(offered)
            if derive_seed("take", self._seed, slot, attempt) < self._chance(position) * 2**63:
                break
            offered = self._first_slot + derive_seed("offer", self._seed, slot, attempt) % 2**40
        return position

    def _chance(self, position: int) -> float:
        row = self._rows[position]
        name = row.get("data_source", "")
        source = self._sources.get(name, _Evidence(_PRIOR, _PRIOR))
        own = self._seen.get((name, row["id"]), _Evidence())
        usual = source.signal / source.groups
        return max((own.signal + _PRIOR * usual) / (own.groups + _PRIOR), self._floor)
