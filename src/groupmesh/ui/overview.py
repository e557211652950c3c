"""What the page is sent about a run: its state, diagnosis, curves and settings."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from cachetools import LRUCache

from groupmesh.doctor.diagnosis import diagnose, example
from groupmesh.errors import UserError
from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.episodes import read_step, step_file
from groupmesh.runs.history import Lines, Metrics
from groupmesh.runs.records import OF_SOURCE, read_record
from groupmesh.runs.references import parse_reference
from groupmesh.runs.resume import flat_settings, in_words
from groupmesh.ui.curves import evaluation_id, sections
from groupmesh.ui.sources import Listed, Source

_STAGES = {
    "wait_seconds": "Sampling and scoring",
    "update_seconds": "Update",
    "publish_seconds": "Publishing weights",
}
EVERY_STEP = range(2**62)


@dataclass
class _Read:
    metrics: Metrics = field(default_factory=Metrics)
    results: Lines = field(default_factory=Lines)


class Overviews:
    """Remembers the records that it has read, so that a refresh reads only new lines."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._read: LRUCache[str, _Read] = LRUCache(32)
        self._listed: dict[str, Listed] = {}

    def runs(self) -> list[dict[str, str]]:
        self._listed = self._source.runs()
        return [{"name": name, **vars(run.status)} for name, run in self._listed.items()]

    def run(self, name: str, steps: range = EVERY_STEP, whole: str = "") -> dict[str, Any]:
        directory = self._source.directory(name)
        run, read = directory.read(), self._read.setdefault(name, _Read())
        read.metrics.catch_up(directory.metrics)
        read.results.catch_up(directory.evaluations)
        config, metrics, results = run.config, read.metrics, read.results.lines
        recent = metrics.ends(max(metrics.step - 20, 0), 20)
        groups = (key for key in metrics.names if key.startswith(OF_SOURCE))
        return {
            "name": name,
            "model": config.model,
            "is_supervised": config.algorithm.is_supervised,
            "step": metrics.step,
            "steps": config.trainer.steps,
            "lineage": metrics.lineage + read.results.lineage,
            "sections": list(sections(config, metrics, results, steps, whole)),
            "evaluations": [evaluation_id(line) for line in results],
            "sources": sorted(
                {key[len(OF_SOURCE) : -len("/groups")] for key in groups if key.endswith("/groups")}
                | {source for line in results for source in line.get("by_data_source", ())}
            ),
            "origin": self._origin(config.start_from, run.start_step),
            "marks": self._marks(name, directory),
            "stages": {
                title: fmean(line.get(key) or 0 for line in recent)
                for key, title in _STAGES.items()
                if recent
            },
            "findings": self._findings(name, directory, metrics),
            "settings": flat_settings(run),
        }

    def _findings(self, name: str, directory: RunDirectory, metrics: Metrics) -> list[Any]:
        def episodes_of(step: int) -> list[dict[str, Any]]:
            self._source.file(name, step_file(directory.episodes, step))
            return read_step(directory.episodes, step)

        found = diagnose(directory, metrics)
        return [
            {
                "question": question,
                **{key: getattr(f, key) for key in ("verdict", "figures", "problem", "advice")},
                "example": {key: row[key] for key in ("step", "slot", "index")}
                if f.problem and (row := example(f, found.steps, episodes_of))
                else None,
            }
            for question, f in found.findings.items()
        ]

    def _origin(self, start_from: str | None, step: int | None) -> dict[str, Any] | None:
        if not start_from:
            return None
        place, named = parse_reference(start_from)
        known = (name for name, run in self._listed.items() if run.place == str(place))
        return {"place": str(place), "run": next(known, None), "step": step or named}

    def _marks(self, name: str, directory: RunDirectory) -> list[dict[str, Any]]:
        """Returns the steps after which the config changed, or another run branched off."""
        marks = [
            {"step": line["step"], "text": in_words(line.get("changed", {}))}
            for line in read_record(directory.changes)
        ]
        for other, listed in self._listed.items():
            if (origin := self._origin(listed.start_from, None)) and origin["run"] == name:
                try:
                    step = self._source.directory(other).read().start_step or origin["step"]
                except UserError:
                    continue
                if isinstance(step, int):
                    marks.append({"step": step, "text": "branched off", "run": other})
        return sorted(marks, key=lambda mark: mark["step"])
