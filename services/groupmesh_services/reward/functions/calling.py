"""Loads a user's reward function, and calls it as it expects to be called."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from groupmesh.config.rewards import RewardTerm
from groupmesh.errors import UserError, describe, suggest
from groupmesh.plugins.loading import import_target, locate
from groupmesh.protocol.prompts import ground_truth
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward
from groupmesh_services.reward.functions.arguments import (
    NoTokenIds,
    encode,
    prompt_text,
    sampled_ids,
    trl_arguments,
    verl_arguments,
)
from groupmesh_services.reward.functions.binding import (
    Binding,
    Function,
    bind,
    is_fillable,
    is_required,
    named_parameters,
    undecorated,
)
from groupmesh_services.reward.functions.names import (
    PROMPT,
    SOURCE,
    TRUTH,
    VERL,
    is_answer,
    role_of,
    singular,
)
from groupmesh_services.reward.scorers.scorer import RunFacts, Scorer, as_number

_FACTORY = re.compile(r"(get|make|create|build)_\w+")
# How Python complains of a function that took text for messages, or messages for text.
_WRONG_FORM = {
    "messages": re.compile(r"string indices must be|'str' object has no attribute 'get'"),
    "text": re.compile(r"'list' object has no attribute|got 'list'|not list"),
}


def load_function(term: RewardTerm, timeout: float, run: RunFacts) -> Scorer:
    function, options = import_target(term.name, None, "function"), term.options
    if callable(function) and _is_factory(function, term):
        function, options = function(**options), {}
    if not callable(function):
        raise UserError(f"{term.name} gives {function!r:.80}, which is not a function")
    call = _Call(function, bind(function, options, term.name), options, timeout)
    convention, inner = call.binding.convention, inspect.unwrap(undecorated(function))
    if term.completions and convention != "trl":
        raise UserError(f"{term.name} is not a TRL function, so `completions` would be ignored")
    file = str(source) if (source := term.function[0]).is_absolute() else _file_of(inner)
    awaits = _is_async(function) or _is_async(inner)
    scorer = partial(
        Scorer,
        explain=partial(locate, filename=file),
        awaits=awaits,
        loop=call.loop if _is_async(function) else None,
    )
    if convention == "trl":
        form = term.completions or ("messages" if call.binding.wants_messages else None)
        return scorer(partial(_trl, call, form, run, file), batched=True, grouped=True)
    if convention == "verl_batch":
        return scorer(partial(_verl_batch, call), batched=True, grouped=True)
    return scorer(lambda items: [call.wait(_verl(call, item)) for item in items])


def _is_factory(function: Function, term: RewardTerm) -> bool:
    """Tells if it makes the reward function from the options, as TRL's `get_…` functions do."""
    if inspect.isclass(function):
        return True
    if not _FACTORY.fullmatch(term.function[1]):
        return False
    parameters = inspect.signature(function).parameters.values()
    # A reward function that is named so has a parameter for the episode, or takes any keyword.
    return all(
        p.name in term.options or not (is_required(p) or role_of(singular(p.name)))
        for p in parameters
    )


def _is_async(function: Function) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _file_of(function: Function) -> str:
    return str(getattr(inspect.getmodule(function), "__file__", ""))


class _Call:
    """Calls a reward function, passing by keyword whatever it takes."""

    def __init__(
        self, function: Function, binding: Binding, options: dict[str, Any], timeout: float
    ) -> None:
        self._function, self.binding, self._options = function, binding, options
        named = named_parameters(function).values()
        self._positional_only = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        # One loop for the process's life, since users keep clients that are bound to it.
        self.loop = asyncio.new_event_loop()
        # Just inside the pool's own limit, which would cost all that wait their process.
        self._timeout = 0.9 * timeout

    def __call__(self, offered: dict[str, Any], on_request: dict[str, Any]) -> Any:
        """Calls it. Values `on_request` go only to parameters bound to them, not `**kwargs`."""
        binding, values = self.binding, offered | on_request
        taken = {
            key: value
            for key, value in offered.items()
            if binding.takes_any or key in binding.parameters
        }
        taken |= {name: values[key] for name, key in binding.keys.items()} | self._options
        first = [taken.pop(p.name, p.default) for p in self._positional_only]
        return self._function(*first, **taken)

    def wait(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        if not self.loop.is_running():
            return self.loop.run_until_complete(result)
        return asyncio.run_coroutine_threadsafe(self._in_time(result), self.loop).result()

    async def _in_time(self, result: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await result
        except TimeoutError:
            if not limit.expired():
                raise
            raise UserError("no result within scoring.timeout") from None
        except SystemExit as error:  # It would end the loop.
            raise UserError(describe(error)) from None


def _verl(call: _Call, item: ScoreRequest) -> Any:
    return call(verl_arguments(item), {PROMPT: prompt_text(item)})


def _verl_batch(call: _Call, items: Sequence[ScoreRequest]) -> Any:
    rows = [verl_arguments(item) for item in items]
    offered = {f"{key}s": [row[key] for row in rows] for key in VERL}
    return call.wait(call(offered, {f"{PROMPT}s": list(map(prompt_text, items))}))


def _trl(
    call: _Call, form: str | None, run: RunFacts, file: str, items: Sequence[ScoreRequest]
) -> list[Any]:
    logged: dict[str, Sequence[Any]] = {}
    offered: dict[str, Any] = trl_arguments(items, form) | {
        "trainer_state": SimpleNamespace(global_step=items[0].step, max_steps=run.max_steps),
        "log_extra": logged.__setitem__,
        "log_metric": lambda name, value: logged.__setitem__(name, [value] * len(items)),
    }
    offered |= _absent_columns(call.binding, offered, items)
    other = "messages" if isinstance(offered["completions"][0], str) else "text"
    try:
        scores = _with_token_ids(call, offered, run, items)
    except (TypeError, AttributeError) as error:
        if not _WRONG_FORM[other].search(str(error)):
            raise
        advice = f"If it reads each completion as {other}, set `completions: {other}` in its term"
        raise UserError(f"{locate(error, file)}. {advice}") from None
    results = []
    for index, score in enumerate(scores):
        extras = {name: as_number(values[index]) for name, values in logged.items()}
        # None means that this term does not apply, which a reward with no outcome says too.
        results.append(
            Reward() if score is None else extras | {"score": score} if extras else score
        )
    return results


def _with_token_ids(
    call: _Call, offered: dict[str, Any], run: RunFacts, items: Sequence[ScoreRequest]
) -> list[Any]:
    """Calls the function. Responses that are only text are encoded if it reads their tokens."""

    def scores(otherwise: Callable[[str], Sequence[int]]) -> list[Any]:
        ids = [sampled_ids(item, otherwise) for item in items]
        return list(call.wait(call(offered | {"completion_ids": ids}, {})))

    if not run.model or "completion_ids" not in call.binding.parameters:
        absent = NoTokenIds()
        try:
            results = scores(lambda response: absent)
            if not absent.was_read:
                return results
        except Exception:
            if not absent.was_read:
                raise
    return scores(partial(encode, run))


def _absent_columns(
    binding: Binding, offered: dict[str, Any], items: Sequence[ScoreRequest]
) -> dict[str, Any]:
    """Fills parameters that are named for the answer, the prompt or the source, as columns are."""
    by_role = {
        TRUTH: [ground_truth(item.prompt) for item in items],
        PROMPT: list(map(prompt_text, items)),
        SOURCE: [item.prompt.data_source for item in items],
    }
    filled = {}
    for name, parameter in binding.parameters.items():
        if name in (*offered, "completion_ids") or not is_fillable(parameter):
            continue
        role = TRUTH if is_answer(singular(name)) else role_of(singular(name))
        is_known = role in by_role and any(value not in (None, "") for value in by_role[role])
        if role and is_known and (is_required(parameter) or role == TRUTH):
            filled[name] = by_role[role]
        elif is_required(parameter):
            raise UserError(
                f"it needs {name!r}, which is no column of the row and none of the term's "
                f"`options`. {suggest(name, offered)}"
            )
    return filled
