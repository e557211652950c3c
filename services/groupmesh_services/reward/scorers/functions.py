"""Calls a user's reward function, written for verl or for TRL, as it expects to be called."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from groupmesh.config.rewards import RewardTerm
from groupmesh.errors import UserError, suggest
from groupmesh.messages import from_messages
from groupmesh.narration import word
from groupmesh.prompts import columns_of, ground_truth
from groupmesh.trajectories import sampled_segments, tool_uses
from groupmesh.user_code import import_file, locate
from groupmesh.v1.events_pb2 import ToolOutcome
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward
from groupmesh_services.reward.scorers.scorer import Scorer, as_number

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL = ("prompts", "completions", "completion_ids")


def load_function(term: RewardTerm, timeout: float, max_steps: int) -> Scorer:
    path, name = term.function
    module = import_file(path)
    if not callable(function := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{path} has no function {name!r}. {suggest(name, defined)}")
    call = _Call(function, term.options, f"{path}:{name}")
    awaits = inspect.iscoroutinefunction(function)
    scorer = partial(Scorer, explain=partial(locate, filename=str(path)), awaits=awaits)
    if any(key in call.named for key in _TRL):
        call.check([*_TRL, *call.named])  # Any other name may be a column.
        return scorer(partial(_trl, call, max_steps), batched=True)
    if "solution_strs" in call.named:
        call.check([f"{key}s" for key in _VERL])
        return scorer(partial(_verl_batch, call), batched=True)
    if "solution_str" not in call.named and len(call.positional) >= 3:
        call.renamed = dict(zip(_VERL, call.positional, strict=False))
    call.check([call.renamed.get(key, key) for key in _VERL])
    if awaits:
        return scorer(partial(_verl_concurrent, call, timeout), batched=True)
    return scorer(lambda items: [call.wait(call(_verl(item))) for item in items])


class _Call:
    """Passes by keyword whatever the function takes."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], label: str) -> None:
        self._function, self._options, self._label = function, options, label
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.named = {
            p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        self.positional = [
            name
            for name, p in self.named.items()
            if p.kind != p.KEYWORD_ONLY and name not in options
        ]
        # verl's `prime` manager calls by position, so a function for it may use other names.
        self.renamed: dict[str, str] = {}
        # One loop for the process's life, since users keep clients that are bound to it.
        self._loop = asyncio.new_event_loop()

    def check(self, offered: Sequence[str]) -> None:
        for key in self._options:
            if key not in self.named and not self._takes_any:
                raise UserError(
                    f"{self._label} takes no option {key!r}. {suggest(key, self.named)}"
                )
        for key, parameter in self.named.items():
            if parameter.default is parameter.empty and key not in (*offered, *self._options):
                raise UserError(
                    f"{self._label} needs {key!r}, which nothing supplies. Use verl's parameters "
                    f"({', '.join(_VERL)}) or TRL's (prompts, completions, **kwargs), "
                    "or give it in the term's `options`"
                )

    def __call__(self, offered: dict[str, Any]) -> Any:
        given = {self.renamed.get(key, key): value for key, value in offered.items()}
        taken = {key: value for key, value in given.items() if self._takes_any or key in self.named}
        return self._function(**(taken | self._options))

    def wait(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result


def _verl(item: ScoreRequest) -> dict[str, Any]:
    """A row with no `extra_info` gives its other columns in its place."""
    columns = columns_of(item.prompt)
    extra = columns["extra_info"] if isinstance(columns.get("extra_info"), dict) else columns
    turns = sum(len(sequence.segments) for sequence in item.trajectory.sequences)
    return {
        "data_source": item.prompt.data_source,
        "solution_str": item.trajectory.transcript or item.trajectory.response,
        "ground_truth": ground_truth(item.prompt),
        "extra_info": extra | {"num_turns": turns, "rollout_reward_scores": {}} | _episode(item),
    }


def _episode(item: ScoreRequest) -> dict[str, Any]:
    uses = tool_uses(item.trajectory)
    calls = [
        {
            "name": use.name,
            "arguments": json.loads(use.arguments_json or "null"),
            "outcome": word(ToolOutcome, use.outcome),
            "output": use.output,
        }
        for use in uses
    ]
    return {
        "final_answer": item.trajectory.response,
        "tool_calls": calls,
        "tool_rewards": [use.reward for use in uses if use.HasField("reward")],
        "turn_scores": [],
        **json.loads(item.trajectory.info_json or "{}"),
    }


def _verl_batch(call: _Call, items: Sequence[ScoreRequest]) -> Any:
    rows = [_verl(item) for item in items]
    return call.wait(call({f"{key}s": [row[key] for row in rows] for key in _VERL}))


def _verl_concurrent(call: _Call, timeout: float, items: Sequence[ScoreRequest]) -> Any:
    async def one(item: ScoreRequest) -> Any:
        # Just inside the pool's own limit, which would cost the whole batch its process.
        return await asyncio.wait_for(call(_verl(item)), 0.9 * timeout)

    async def together() -> Any:
        waits: list[Awaitable[Any]] = [one(item) for item in items]
        return await asyncio.gather(*waits, return_exceptions=True)

    return call.wait(together())


def _trl(call: _Call, max_steps: int, items: Sequence[ScoreRequest]) -> list[Any]:
    rows = [
        {"ground_truth": ground_truth(item.prompt)} | _episode(item) | columns_of(item.prompt)
        for item in items
    ]
    logged: dict[str, Sequence[Any]] = {}
    offered = {key: [row.get(key) for row in rows] for key in set().union(*rows)} | {
        "prompts": [
            item.prompt.messages[-1].content
            if item.prompt.plain
            else from_messages(item.prompt.messages)
            for item in items
        ],
        "completions": [
            text
            if item.prompt.plain
            else from_messages(item.trajectory.messages) or [{"role": "assistant", "content": text}]
            for item in items
            for text in [item.trajectory.response]
        ],
        "completion_ids": [
            [token for segment in sampled_segments(item.trajectory) for token in segment.token_ids]
            for item in items
        ],
        "trainer_state": SimpleNamespace(global_step=items[0].step, max_steps=max_steps),
        "log_extra": logged.__setitem__,
        "log_metric": lambda name, value: logged.__setitem__(name, [value] * len(items)),
    }
    results = []
    for index, score in enumerate(call.wait(call(offered))):
        extras = {name: as_number(values[index]) for name, values in logged.items()}
        # None means that this term does not apply, which a reward with no outcome says too.
        results.append(
            Reward() if score is None else extras | {"score": score} if extras else score
        )
    return results
