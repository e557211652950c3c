"""changes.jsonl says after which step each change to a run's config took effect."""

from groupmesh.runs.directory import RunDirectory
from groupmesh.runs.records import read_record, write_record


def record_changes(directory: RunDirectory, step: int) -> None:
    """Writes a line for each change in run.json, as a trainer begins from `step`.

    A change moves back with a rollback, since the steps between are trained again under it.
    """
    if changes := directory.read().changes:
        known = {line.get("revision"): line["step"] for line in read_record(directory.changes)}
        lines = (
            {"step": min(known.get(revision, step), step), "revision": revision, "changed": change}
            for revision, change in enumerate(changes, 1)
        )
        write_record(directory.changes, lines)


def last_change(directory: RunDirectory) -> int | None:
    """Returns the step after which the config last changed, or None if no trainer has begun."""
    lines = list(read_record(directory.changes))
    if len(lines) < len(directory.read().changes):
        return None
    return max((int(line["step"]) for line in lines), default=0)
