"""Puts into words why a run stands still."""

from groupmesh.v1.runs_pb2 import RUN_STATE_PENDING, Run
from groupmesh_services.coordinator.store import Standstill

OUT_OF_MEMORY = "Redis is out of memory. Raise its maxmemory, or delete runs that have ended"
_BRIEF_MILLISECONDS, _LONG_MILLISECONDS = 10_000, 120_000


def reason_to_wait(run: Run, still: Standstill, min_nodes: int) -> str:
    """Returns nothing for what only takes its time."""
    if still.milliseconds < _BRIEF_MILLISECONDS:
        return ""
    if run.state == RUN_STATE_PENDING:
        return "no trainer host of the team is free"
    if still.hosts < min_nodes:
        return f"it has {still.hosts} trainer hosts, and needs {min_nodes}"
    if still.to_score and not still.scoring:
        return "no reward worker takes its groups"
    if still.to_sample and not still.sampling:
        return "no agent loop takes its groups"
    if still.milliseconds < _LONG_MILLISECONDS:
        return ""
    if not still.has_trainer:
        return "the trainer is still starting"
    doing = "sampled" if still.sampling else "scored" if still.scoring else ""
    return f"no group has been {doing} for two minutes" if doing else ""
