"""Facts that are derived from a trajectory, and so are not stored in it."""

from collections.abc import Iterator

from groupmesh.v1.types_pb2 import Group, Segment, Trajectory


def sampled_segments(trajectory: Trajectory) -> Iterator[Segment]:
    for sequence in trajectory.sequences:
        yield from (segment for segment in sequence.segments if segment.HasField("sampled"))


def sampled_tokens(trajectory: Trajectory) -> int:
    return sum(len(segment.token_ids) for segment in sampled_segments(trajectory))


def scored(group: Group) -> list[Trajectory]:
    """The episodes that can be compared. A lone one has no baseline, so it does not count."""
    usable = [t for t in group.trajectories if t.reward.HasField("value")]
    return usable if len(usable) > 1 and not group.error else []
