"""Derives the ledger's lines and the metrics from groups, and stops a run if too many fail."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from groupmesh.config import Config
from groupmesh.errors import GroupmeshError
from groupmesh.protocol.narration import word
from groupmesh.protocol.trajectories import (
    sampled_segments,
    sampled_tokens,
    scored,
    tool_uses,
    valid_share,
)
from groupmesh.runs.records import OF_SOURCE
from groupmesh.tools.parsing import FORMATS, parse_tool_calls
from groupmesh.v1.events_pb2 import ToolOutcome
from groupmesh.v1.types_pb2 import FINISH_REASON_LENGTH, Group
from groupmesh_trainer.data.from_groups import shaped_reward, usable

_MAX_SOURCES = 64


def status(group: Group, config: Config) -> str:
    if not (rewards := {shaped_reward(trajectory, config) for trajectory in usable(group, config)}):
        return "failed"
    return "no_signal" if len(rewards) == 1 and config.compares_rewards else "trained"


def errors(group: Group, size: int) -> list[str]:
    """Returns a reason for each episode that failed."""
    if group.error:
        return [group.error] * size
    return [t.reward.error for t in group.trajectories if t.reward.error]


def ledger_line(group: Group, step: int, config: Config) -> dict[str, Any]:
    line: dict[str, Any] = {
        "slot": group.slot,
        "step": step,
        "prompt_id": group.prompt.id,
        "status": status(group, config),
    }
    if group.prompt.data_source:
        line["data_source"] = group.prompt.data_source
    for draw in group.discarded:
        line.setdefault("skipped" if draw.overlong else "discarded", []).append(draw.prompt_id)
    if reasons := errors(group, config.episodes_per_group):
        line["error"] = reasons[0]
    return line


def batch_metrics(groups: Sequence[Group], step: int, config: Config) -> dict[str, float]:
    episodes = [trajectory for group in groups for trajectory in group.trajectories]
    rewarded = [trajectory for trajectory in episodes if trajectory.reward.HasField("value")]
    lengths = list(map(sampled_tokens, episodes))
    discarded = [draw.sampled_tokens for group in groups for draw in group.discarded]
    skipped = sum(draw.overlong for group in groups for draw in group.discarded)
    turns = [segment.sampled for t in episodes for segment in sampled_segments(t)]
    ages = [step - 1 - turn.policy.step for turn in turns if not turn.given]
    statuses = Counter(status(group, config) for group in groups)
    components = defaultdict(list)
    for trajectory in rewarded:
        for name, value in trajectory.reward.components.items():
            components[f"reward/{name}"].append(value)
    return {
        "reward_mean": _mean([trajectory.reward.value for trajectory in rewarded]),
        **{name: fmean(values) for name, values in sorted(components.items())},
        "length_penalty": _mean([shaped_reward(t, config) - t.reward.value for t in rewarded]),
        "sampled_tokens": 0 if config.algorithm.is_supervised else sum(lengths) + sum(discarded),
        "length_mean": _mean(lengths),
        "length_max": max(lengths, default=0),
        "cut_off_share": _mean([t.stop_reason == FINISH_REASON_LENGTH for t in episodes]),
        "groups_without_signal": statuses["no_signal"],
        "groups_failed": statuses["failed"],
        "groups_redrawn": len(discarded) - skipped,
        "prompts_skipped": skipped,
        "episodes_failed": sum(len(errors(group, config.episodes_per_group)) for group in groups),
        "staleness_mean": _mean(ages),
        "staleness_max": max(ages, default=0),
        "sampling_seconds": max(group.sampling_seconds for group in groups),
        "scoring_seconds": max(group.scoring_seconds for group in groups),
        **_episode_metrics(groups),
        **_symptoms(groups, config),
    }


class SourceMetrics:
    """Gives a step's metrics again for each `data_source`, once a run is known to have several."""

    def __init__(self, config: Config) -> None:
        self._config, self._seen = config, set[str]()

    def with_sources(
        self, update: dict[str, float], groups: Sequence[Group], step: int
    ) -> dict[str, float]:
        by_source = defaultdict[str, list[Group]](list)
        for group in groups:
            by_source[group.prompt.data_source].append(group)
        self._seen |= by_source.keys()
        metrics = {key: value for key, value in update.items() if not key.startswith(OF_SOURCE)}
        metrics |= batch_metrics(groups, step, self._config)
        if len(self._seen) == 1 == len(self._config.data.train):
            return metrics
        for name in sorted(by_source.keys() - {""})[:_MAX_SOURCES]:
            own, prefix = by_source[name], f"{OF_SOURCE}{name}/"
            figures = {"groups": len(own), **batch_metrics(own, step, self._config)}
            metrics |= {prefix + key: value for key, value in figures.items()}
            metrics |= {key: value for key, value in update.items() if key.startswith(prefix)}
        return metrics


def _symptoms(groups: Sequence[Group], config: Config) -> dict[str, float]:
    """Returns the metrics from which `groupmesh doctor` diagnoses a run."""
    episodes = [trajectory for group in groups for trajectory in group.trajectories]
    rewards = defaultdict(list)  # By whether the episode was cut off.
    for t in (t for t in episodes if t.reward.HasField("value")):
        rewards[t.stop_reason == FINISH_REASON_LENGTH].append(t.reward.value)
    equal = [scored(g)[0].reward.value for g in groups if status(g, config) == "no_signal"]
    runs_tools = config.tools and not config.algorithm.is_supervised
    uncalled = (t.response for t in episodes if runs_tools and not t.events)
    return {
        "groups_all_wrong": sum(value <= 0 for value in equal),
        "groups_all_right": sum(value >= config.eval.pass_reward for value in equal),
        "groups_identical": sum(
            len({(t.response, t.transcript) for t in g.trajectories}) == 1 for g in groups
        ),
        "episodes_timed_out": sum("scoring.timeout" in t.reward.error for t in episodes),
        "reward_cut_off": _mean(rewards[True]),
        "reward_ended": _mean(rewards[False]),
        "tool_calls_unread": sum(
            max(len(parse_tool_calls(text, f).calls) for f in FORMATS) for text in uncalled
        ),
    }


def _episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [(t, group.slot, n) for group in groups for n, t in enumerate(group.trajectories)]
    if not episodes:
        return {}
    slowest, slot, index = max(episodes, key=lambda entry: entry[0].seconds)
    metrics = {
        "slowest_episode_seconds": slowest.seconds,
        "slowest_episode_slot": slot,
        "slowest_episode_index": index,
    }
    for name in ("generation_seconds", "tool_seconds", "turns"):
        values = [getattr(trajectory, name) for trajectory, _, _ in episodes]
        for kind, statistic in (("min", min), ("mean", fmean), ("max", max)):
            metrics[f"{name}_{kind}"] = statistic(values)
    if uses := [use for trajectory, _, _ in episodes for use in tool_uses(trajectory)]:
        metrics |= {"tool_calls": len(uses), "tool_calls_valid_share": valid_share(uses)}
        for outcome, count in Counter(use.outcome for use in uses).items():
            metrics[f"tool_calls/{word(ToolOutcome, outcome)}"] = count
    return metrics


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else float("nan")


class TooManyFailures(GroupmeshError):
    """More episodes have failed than `trainer.max_failed_share` allows."""


class FailureWatch:
    """Watches the share of failed episodes in the last 32 groups or the last step, if larger."""

    def __init__(self, config: Config) -> None:
        rollout = config.rollout
        self._size = config.episodes_per_group
        self._share = config.trainer.max_failed_share
        self._recent: deque[list[str]] = deque(maxlen=max(32, rollout.prompts_per_step))
        # One bad prompt at the very start is not yet a pattern.
        self._fewest_groups = min(8, config.trainer.steps * rollout.prompts_per_step)

    def check(self, groups: Sequence[Group]) -> None:
        self._recent.extend(errors(group, self._size) for group in groups)
        reasons = Counter(reason for group in self._recent for reason in group)
        if reasons.total() > self._share * self._size * max(len(self._recent), self._fewest_groups):
            raise TooManyFailures(
                f"{reasons.total()} of the last {len(self._recent) * self._size} episodes failed, "
                "which is above trainer.max_failed_share. "
                f"Most often: {reasons.most_common(1)[0][0]}"
            )
