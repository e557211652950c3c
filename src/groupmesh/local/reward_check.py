"""Tries a run's reward on its rows' own answers and on an empty reply, before it trains on it."""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from groupmesh import rpc
from groupmesh.config import Config
from groupmesh.config.rewards import BUILT_IN, RewardTerm
from groupmesh.data.rows import Row, to_prompt
from groupmesh.data.snapshot import IndexedSnapshot
from groupmesh.doctor.reference_answers import own_replies
from groupmesh.local.mesh import Mesh
from groupmesh.models.chat import ChatFormat
from groupmesh.runs.evaluation import score_all
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.reward_pb2_grpc import RewardServiceStub
from groupmesh.v1.types_pb2 import FINISH_REASON_STOP, Reward, Trajectory

log = logging.getLogger(__name__)
_COMPARE_ANSWERS = ("math", "exact_match", "regex", "reasoning_gym")
# These may cost money, need an engine or an episode, or have a score for any text at all.
_NEVER_TRIED = ("judge", "remote", "agent", "model")
# A function may cost money too, so it gets fewer rows, and no group that is very large.
_ROWS, _FUNCTION_REPLIES, _LARGEST_GROUP = 32, 24, 64
# No row is begun after the first time, and a scorer that is still busy at the second is replaced.
_SECONDS, _DEADLINE_SECONDS = 2, 5


@dataclass(frozen=True)
class Trial:
    row: Row
    empty: Reward
    #: One for each of FORMS, or none if nothing compares a reply with the row's answer.
    own: Sequence[Reward]


def check_reward(config: Config, rows: IndexedSnapshot, chat: ChatFormat, mesh: Mesh) -> None:
    """Tries the reward, and only ever warns.

    It uses the run's own reward service, and for a few seconds at most.
    """
    if not config.data.check_reward or not config.scoring.workers:  # A debugger may be waiting.
        return
    trials: list[Trial] = []
    try:
        mesh.supervisor.watch(_try_rows(config, rows, chat, mesh.address["reward"], trials))
    except TimeoutError:
        log.info("The reward took over %d s, so its check was cut short", _DEADLINE_SECONDS)
        mesh.supervisor.stop(["reward"], grace_seconds=0)
        mesh.start_reward(config)
    except grpc.aio.AioRpcError as error:
        log.info("The reward could not be checked: %s", rpc.reason_for(error))
    for warning in warnings_from(trials, config):
        log.warning("%s", warning)


def warnings_from(trials: Sequence[Trial], config: Config) -> list[str]:
    found = []
    answered = [trial for trial in trials if trial.own]
    if rejected := [trial for trial in answered if _is_rejected(trial, config)]:
        row, errors = rejected[0].row, [reward.error for reward in rejected[0].own]
        outcome = f"fails with {errors[0]:.300}" if all(errors) else "earns no more than no reply"
        found.append(
            f"the reward rejects the own answer of {len(rejected)} of the {len(answered)} rows "
            f"that were tried. That of row {row['id']}, {row['ground_truth']!r:.80}, {outcome}, "
            "bare and in the usual forms such as \\boxed{}. Unless the reward wants another form "
            "or a worked reply, check data.answer_key and `reward`"
        )
    if paid := [trial for trial in trials if trial.empty.value > 0]:
        found.append(
            f"the reward pays for an empty reply in {len(paid)} of the {len(trials)} rows that "
            f"were tried, such as {paid[0].empty.value:g} in row {paid[0].row['id']}. "
            "The model may learn to say nothing"
        )
    return found


def _is_rejected(trial: Trial, config: Config) -> bool:
    if not (scored := [reward for reward in trial.own if not reward.error]):
        return config.rollout.agent == "single_turn"  # Otherwise it may need a real episode.
    scores = [
        (reward.components[term.label], trial.empty.components.get(term.label, 0.0))
        for term in filter(_reads_answers, config.reward)
        for reward in scored
        if term.label in reward.components
    ]
    return bool(scores) and not any(own > empty or own >= 1 for own, empty in scores)


def _reads_answers(term: RewardTerm) -> bool:
    return term.weight > 0 and (term.name in _COMPARE_ANSWERS or term.name not in BUILT_IN)


async def _try_rows(
    config: Config, rows: IndexedSnapshot, chat: ChatFormat, address: str, trials: list[Trial]
) -> None:
    """Adds to `trials` as it goes, so that those before a timeout still count."""
    started, spent = time.monotonic(), 0
    async with rpc.connect(address) as channel, asyncio.timeout(_DEADLINE_SECONDS):
        for position in random.Random(0).sample(range(len(rows)), min(_ROWS, len(rows))):
            row = rows[position]
            terms = [t for t in config.reward if t.applies_to(row.get("data_source", ""))]
            if time.monotonic() > started + _SECONDS or any(t.name in _NEVER_TRIED for t in terms):
                continue
            own = own_replies(row) if any(map(_reads_answers, terms)) else []
            replies, size = [*own, ""], 1
            if any(term.name not in BUILT_IN for term in terms):
                # A function may rank a group's replies, so it gets whole groups, as in training.
                size = config.rollout.group_size
                filling = itertools.cycle(own or ["I do not know."])
                replies += itertools.islice(filling, -len(replies) % size)
                if spent + len(replies) > (_FUNCTION_REPLIES if spent else _LARGEST_GROUP):
                    continue
                spent += len(replies)
            requests = [
                ScoreRequest(
                    id=number, prompt=to_prompt(row), trajectory=_episode(r, chat), group_size=size
                )
                for number, r in enumerate(replies)
            ]
            rewards = await score_all(RewardServiceStub(channel), requests)
            trials.append(Trial(row, rewards[len(own)], rewards[: len(own)]))


def _episode(reply: str, chat: ChatFormat) -> Trajectory:
    """Returns an episode of one turn, with the tokens that the model would have sampled."""
    episode = Trajectory(response=reply, turns=1, stop_reason=FINISH_REASON_STOP)
    segments = episode.sequences.add().segments
    segments.add()
    segments.add(token_ids=[*chat.encode_text(reply), *chat.stop_ids[:1]]).sampled.SetInParent()
    return episode
