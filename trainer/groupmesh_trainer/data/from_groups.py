"""Turns groups of trajectories into samples."""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from groupmesh.config import Config
from groupmesh.protocol.trajectories import sampled_segments, scored, sound
from groupmesh.runs.records import OF_SOURCE
from groupmesh.v1 import types_pb2 as pb
from groupmesh.vision.patches import Token, with_patches
from groupmesh_trainer.algorithms.corrections import overlong_penalty
from groupmesh_trainer.data.sample import Branch, Constraint, Sample

_SHARED_BELOW, _WORTH_SHARING = 2**18, 1024


def shaped_reward(trajectory: pb.Trajectory, config: Config) -> float:
    algorithm = config.algorithm
    # `response_length` bounds each sequence, not their sum.
    lengths = (sum(len(s.sampled.logprobs) for s in q.segments) for q in trajectory.sequences)
    return trajectory.reward.value + overlong_penalty(
        max(lengths, default=0),
        config.rollout.response_length,
        algorithm.overlong_share,
        algorithm.overlong_penalty or 1.0,
    )


def usable(group: pb.Group, config: Config) -> list[pb.Trajectory]:
    """Returns the episodes to train on. One that failed counts in no loss or baseline."""
    return scored(group) if config.uses_reward and not config.algorithm.critic else sound(group)


def to_samples(groups: Sequence[pb.Group], config: Config) -> list[list[Sample]]:
    """Returns each group's samples, which have their rewards and not yet their advantages."""
    return [[_sample(t, _label(group), config) for t in usable(group, config)] for group in groups]


def _label(group: pb.Group) -> str:
    return f"{OF_SOURCE}{name}/" if (name := group.prompt.data_source) else ""


def _sample(trajectory: pb.Trajectory, label: str, config: Config) -> Sample:
    every = (_branch(sequence, trajectory.grammars) for sequence in trajectory.sequences)
    branches = tuple(branch for branch in every if branch.targets)
    if config.algorithm.is_supervised:
        return Sample(branches, label=label)
    turns = [segment.sampled for segment in sampled_segments(trajectory)]
    sampler, extra = _joined(turn.logprobs for turn in turns), {}
    if config.uses_reward:
        extra["rewards"] = array("d", bytes(8 * (len(sampler) - 1)))
        extra["rewards"].append(shaped_reward(trajectory, config))
    if config.teacher:
        extra["teacher_log_probs"] = _joined(turn.teacher_logprobs for turn in turns)
    sample = Sample(branches, sampler_log_probs=sampler, extra=extra, label=label)
    if len(hashes := [n for turn in turns for n in turn.routing_hashes]) == len(sampler):
        sample = replace(sample, routing_hashes=hashes)
    if not config.algorithm.score_centering:
        return sample
    shape = -1, config.algorithm.score_centering.top_logprobs
    ids = np.reshape([n for turn in turns for n in turn.top_token_ids], shape)
    log_probs = np.reshape([p for turn in turns for p in turn.top_logprobs], shape)
    return replace(sample, top_token_ids=ids.tolist(), top_log_probs=log_probs.tolist())


def _joined(parts: Iterable[Sequence[float]]) -> "array[float]":
    """A list would take 32 bytes for each token, and a step may have hundreds of millions."""
    return array("f", itertools.chain.from_iterable(parts))


@cache
def _shared_integers() -> tuple[int, ...]:
    return tuple(range(_SHARED_BELOW))


def _compact(numbers: Sequence[Token]) -> tuple[Any, ...]:
    """Returns the same numbers as objects that all samples share, which saves 28 bytes each."""
    if len(numbers) < _WORTH_SHARING:
        return tuple(numbers)
    shared = _shared_integers()
    return tuple(shared[n] if type(n) is int and 0 <= n < _SHARED_BELOW else n for n in numbers)


def _branch(sequence: pb.Sequence, grammars: Sequence[str]) -> Branch:
    prompt, *rest = sequence.segments
    tokens: list[Token] = []
    targets: list[int] = []
    constraints = []
    for segment in rest:
        if segment.HasField("sampled"):
            span = len(tokens), len(tokens) + len(segment.token_ids)
            targets += range(*span)
            if number := segment.sampled.grammar:
                constraints.append(Constraint(grammars[number - 1], *span))
        tokens += with_patches(segment.token_ids, segment.media)
    end = targets[-1] + 1 if targets else 0
    start = with_patches(prompt.token_ids, prompt.media)
    return Branch(start, _compact(tokens[:end]), _compact(targets), tuple(constraints))
