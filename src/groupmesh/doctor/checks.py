"""Six questions about a run, answered from its metrics. Each later one presumes the earlier."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import fmean
from typing import Any

from groupmesh.config import Config
from groupmesh.runs.records import OF_SOURCE

Steps = Sequence[Mapping[str, Any]]
Row = Mapping[str, Any]
RECENT_STEPS = 20
# A source with fewer groups than this may have had no signal by chance.
_FEWEST_GROUPS = 8
# A step that moves a typical weight this far has wiped out what it held.
_DIVERGED = 1.0
_SCORES_NOTHING = "Even the reference answers score no better than everything else"
# Rounding in bfloat16 gives about 0.04.
_GAP = {"quantized": 0.5, "float32": 0.01, "other": 0.1}


@dataclass(frozen=True)
class Finding:
    figures: str
    #: Empty if all is well.
    problem: str = ""
    advice: str = ""
    #: Picks an episode that shows it.
    shows: Callable[[Row], object] = lambda row: True
    #: Whether there was nothing to go by. `figures` then says why.
    is_skipped: bool = False

    @property
    def verdict(self) -> str:
        return "Problem" if self.problem else "Not checked" if self.is_skipped else "Fine"


def _skipped(reason: str) -> Finding:
    return Finding(reason, is_skipped=True)


def _values(steps: Steps, key: str) -> list[float]:
    return [step[key] for step in steps if step.get(key) is not None and isfinite(step[key])]


def _mean(steps: Steps, key: str) -> float:
    return fmean(_values(steps, key) or [0.0])


def _share(steps: Steps, key: str, each_step: int) -> float:
    return sum(_values(steps, key)) / (len(steps) * each_step)


def scorer(steps: Steps, config: Config) -> Finding:
    """Checks that the reward works. The last step has any figures of reference answers."""
    rollout, recent = config.rollout, steps[-RECENT_STEPS:]
    episodes = rollout.prompts_per_step * config.episodes_per_group
    failed, late = (
        _share(recent, key, episodes) for key in ("episodes_failed", "episodes_timed_out")
    )
    if not config.uses_reward:
        figures = f"the run uses no reward, and {failed:.0%} of episodes failed"
        if failed <= 0.1:
            return _skipped(figures)
        advice = "Mend the cause that ledger.jsonl gives"
        return Finding(figures, "Many episodes fail", advice, lambda row: row["error"])
    figures = f"{failed:.0%} of episodes had no reward, and {late:.0%} timed out in scoring"
    if (tried := steps[-1]).get("reference_rows_scored"):
        figures += (
            f". {tried['reference_rows_scored']:.0f} of {tried['reference_rows']:.0f} reference "
            f"answers were scored, {tried['reference_reward_mean']:.2f} on average"
        )
    if failed > 0.1:
        advice = (
            "Raise scoring.timeout"
            if late > failed / 2
            else "Mend the cause that ledger.jsonl gives"
        )
        return Finding(figures, "Many episodes get no reward", advice, lambda row: row["error"])
    rewards = set(_values(steps, "reward_mean"))
    is_flat = (
        len(rewards) == 1 and _share(steps, "groups_without_signal", rollout.prompts_per_step) == 1
    )
    if not is_flat or min(rewards) > 0:
        return Finding(figures)
    figures = f"every episode earned {min(rewards):g}. {figures}"
    if not tried.get("reference_rows"):
        return _skipped(f"{figures}. No reference answer was tried, so the scorer may be at fault")
    if tried.get("reference_reward_max", float("-inf")) <= min(rewards):
        return Finding(
            figures,
            _SCORES_NOTHING,
            "Check `reward` with `groupmesh score`. Does it swallow an exception, or read another "
            "column?",
        )
    return Finding(figures)


def signal(steps: Steps, config: Config) -> Finding:
    if config.algorithm.is_supervised:
        return _descent(steps, "loss", "the loss")
    if config.teacher:
        return _descent(steps, "teacher_kl", "the KL from the teacher")
    if config.algorithm.critic:
        return _critic(steps, config)
    keys = ("without_signal", "all_wrong", "all_right", "identical")
    recent, groups = steps[-RECENT_STEPS:], config.rollout.prompts_per_step
    flat, wrong, right, same = (_share(recent, f"groups_{key}", groups) for key in keys)
    figures = (
        f"{flat:.0%} of groups had equal rewards: {wrong:.0%} all wrong, {right:.0%} all right, "
        f"{same:.0%} the same text"
    )
    if flat < 0.9:
        return _sources(recent, config, figures)
    if right > flat / 2:
        return Finding(
            figures,
            "The task is solved, so little is left to learn",
            "Use harder rows in data.train",
        )
    warm_start = f". Or teach it first: {_warm_start(config)}" * (wrong > flat / 2)
    if same > flat / 2:
        return Finding(
            figures,
            "A group's samples are all the same",
            f"Raise rollout.temperature or algorithm.entropy_coef{warm_start}",
        )
    advice = (
        "If the later answers are fine, raise rollout.group_size, use easier rows, or reward "
        f"partial progress{warm_start}"
    )
    return Finding(figures, "Hardly any episode does better than its siblings", advice)


def _sources(recent: Steps, config: Config, figures: str) -> Finding:
    """Finds sources on which many slots are spent, and no group has signal."""
    keys = {key for step in recent for key in step if key.startswith(OF_SOURCE)}
    idle = {}
    for prefix in sorted(key.removesuffix("groups") for key in keys if key.endswith("/groups")):
        groups = sum(_values(recent, f"{prefix}groups"))
        if _FEWEST_GROUPS <= groups == sum(_values(recent, f"{prefix}groups_without_signal")):
            idle[prefix.removeprefix(OF_SOURCE)[:-1]] = groups
    if not idle:
        return Finding(figures)
    share = sum(idle.values()) / (len(recent) * config.rollout.prompts_per_step)
    figures += f". {share:.0%} went to sources with no signal: {', '.join(list(idle)[:5])}"
    if share < 0.3 or config.data.curriculum:
        return Finding(figures)
    advice = "Set data.curriculum to true, or lower their weights"
    return Finding(figures, "Many slots go to sources that teach nothing", advice)


def _warm_start(config: Config) -> str:
    """Returns the commands that train on the rows' own answers, and then go on with the reward."""
    warm, second = (shlex.quote(f"{config.output_dir}-{name}") for name in ("sft", "warm"))
    return (
        f"`groupmesh train CONFIG 'algorithm={{preset: sft}}' trainer.steps=20 output_dir={warm}` "
        f"trains on the rows' answers, and `groupmesh train CONFIG start_from={warm} "
        f"output_dir={second}` goes on from there"
    )


def _descent(steps: Steps, key: str, name: str) -> Finding:
    """Checks a figure that should fall. It is noisy, so only a clear rise is a problem."""
    count = max(min(len(steps) // 3, RECENT_STEPS), 1)
    first, lately = _mean(steps[:count], key), _mean(steps[-count:], key)
    figures = f"{name} was {first:.3g} at first, and {lately:.3g} lately"
    if count > 2 and lately > 1.5 * first + 0.1:
        return Finding(figures, "It is rising, and should fall", "Lower trainer.learning_rate")
    return Finding(figures)


def _critic(steps: Steps, config: Config) -> Finding:
    recent = steps[-RECENT_STEPS:]
    reward, value, actual = (_mean(recent, f"{key}_mean") for key in ("reward", "value", "return"))
    figures = (
        f"the mean reward is {reward:.2f}. The critic expects {value:.2f} where returns are "
        f"{actual:.2f}, and explains {_mean(recent, 'explained_variance'):.0%} of their variance"
    )
    if set(_values(recent, "reward_mean")) == {0}:
        return Finding(
            figures, "No episode earns anything", f"Teach it first: {_warm_start(config)}"
        )
    if len(steps) >= RECENT_STEPS and _mean(steps[-5:], "value_loss") > 1 + actual**2:
        advice = "Lower algorithm.critic.learning_rate"
        return Finding(figures, "The critic's values are far from the returns", advice)
    return Finding(figures)


def cut_off(steps: Steps, config: Config) -> Finding:
    if not config.uses_reward:
        share = _mean(steps[-RECENT_STEPS:], "cut_off_share")
        return _skipped(f"{share:.0%} were cut off lately, and there is no reward for it to cost")
    recent = steps[-max(min(len(steps) // 3, RECENT_STEPS), 1) :]
    share, cut, ended = (
        _mean(recent, key) for key in ("cut_off_share", "reward_cut_off", "reward_ended")
    )
    figures = f"{share:.0%} were cut off lately. They earned {cut:.2f}, and the others {ended:.2f}"
    if share > 0.5 and (cut <= 0 or cut < ended / 4):
        rollout = config.rollout
        advice = f"Raise rollout.response_length from {rollout.response_length}"
        advice += (
            f", or rollout.turn_length from {rollout.turn_length}" if rollout.turn_length else ""
        )
        return Finding(
            figures,
            "Most answers run out of tokens before they earn anything",
            advice,
            lambda row: row["stop_reason"] == "length",
        )
    return Finding(figures)


def tools(steps: Steps, config: Config) -> Finding:
    def total(*keys: str) -> int:
        return int(sum(sum(_values(steps[-RECENT_STEPS:], key)) for key in keys))

    unread, seen = total("tool_calls_unread"), total("tool_calls")
    parsed = seen - total("tool_calls/malformed")
    failed = total("tool_calls/failed", "tool_calls/timeout")
    executed = total("tool_calls/ok") + failed
    if config.algorithm.is_supervised:
        return _skipped("a supervised run calls none")
    if not config.tools and not seen:
        return _skipped("the run has no tools")
    figures = (
        f"{unread + seen} calls were written, {parsed} parsed and {executed} executed, of which "
        f"{failed} failed"
    )
    if unread > seen:
        advice = "Set tool_calls.format to the one that the model writes"
        return Finding(
            figures,
            "The model writes calls that are never read",
            advice,
            lambda row: "name" in row["response"] or "function" in row["response"],
        )
    if not seen:
        return Finding(
            figures, "The model never calls a tool", "Show it how in tool_calls.examples"
        )
    if executed < seen / 5:
        return Finding(
            figures,
            "Few calls are valid",
            "Show the format in tool_calls.examples",
            lambda row: row["turns"] > 1,
        )
    if failed > executed / 2:
        return Finding(
            figures,
            "Most calls fail in the tool",
            "Mend the tool, or raise tool_calls.timeout",
            lambda row: row["turns"] > 1,
        )
    return Finding(figures)


def movement(steps: Steps, config: Config) -> Finding:
    recent, limit = steps[-RECENT_STEPS:], config.trainer.max_grad_norm or float("inf")
    norm, size, clipped = (_mean(recent, key) for key in ("grad_norm", "update_rms", "pg_clipfrac"))
    capped = fmean([value > limit for value in _values(recent, "grad_norm")] or [0])
    figures = (
        f"gradient norm {norm:.3g}, clipped in {capped:.0%} of steps. A weight moves {size:.1e} a "
        f"step, and {clipped:.0%} of ratios are clipped"
    )
    if size > _DIVERGED or len(_values(recent, "update_rms")) < sum(
        "update_rms" in s for s in recent
    ):
        return Finding(
            figures,
            "The weights have blown up, or are not finite",
            f"Lower trainer.learning_rate from {config.trainer.learning_rate:g}. If the last "
            "checkpoint is harmed too, begin a new run with start_from at an earlier step",
        )
    if _share(recent, "skipped_updates", 1) > 0.25:
        return Finding(
            figures,
            "Gradients are often not finite",
            "Lower trainer.learning_rate, or set dtype to float32",
        )
    if norm > 0 and size < 1e-8:
        return Finding(
            figures, "There is a gradient, and the weights stay put", "Raise trainer.learning_rate"
        )
    if clipped > 0.5:
        return Finding(
            figures,
            "Most tokens are clipped",
            "Lower trainer.learning_rate or algorithm.ppo_epochs",
        )
    return Finding(figures) if norm else _skipped("there has been no gradient to move them")


def agreement(steps: Steps, config: Config) -> Finding:
    if config.algorithm.is_supervised:
        return _skipped("a supervised run has no sampler")
    if not (gaps := _values(steps, "logprob_gap")):
        return _skipped("no token has been trained, so no logprobs were compared")
    stale = max(_values(steps, "staleness_max"), default=0)
    first, lately = gaps[0], fmean(gaps[-3:])
    figures = (
        f"logprobs differed by {first:.2g} in the first step and {lately:.2g} lately. Samples were "
        f"up to {stale:.0f} steps old"
    )
    if mismatch := _values(steps, "routing_mismatch"):
        figures += f". Routers chose other experts in {fmean(mismatch[-3:]):.1%} of their decisions"
    limit = _GAP["float32" if config.dtype == "float32" else "other"]
    if config.trainer.quantization:
        if first > (limit := _GAP["quantized"]):
            problem = "In 4 bits, the trainer's model is far from the one that samples"
            return Finding(figures, problem, "Unset trainer.quantization")
    elif first > limit:
        advice = (
            "Check that the engine applies rollout.temperature and top_p to its logprobs, and has "
            "the same dtype"
        )
        return Finding(figures, "They differ even before any training", advice)
    if lately > max(limit, 2 * first) and not stale:
        return Finding(
            figures,
            "The sampler has fallen behind: it is not using the new weights",
            "Set engine.probe to true, and check how the engine loads them",
        )
    if stale and lately > 0.5:
        return Finding(
            figures,
            "Samples are too old for how fast the weights move",
            "Lower rollout.max_staleness or trainer.learning_rate",
        )
    return Finding(figures)


def examine(steps: Steps, config: Config) -> dict[str, Finding]:
    """Returns the finding for each of the six questions. There must be at least one step."""
    first = scorer(steps, config)
    moot = first.problem == _SCORES_NOTHING and _skipped(
        "this cannot be told until the scorer works"
    )
    return {
        "Does the scorer work?": first,
        "Is there signal?": moot or signal(steps, config),
        "Are answers cut off?": moot or cut_off(steps, config),
        "Do tools run?": tools(steps, config),
        "Do the weights move?": movement(steps, config),
        "Does the sampler have those weights?": agreement(steps, config),
    }
