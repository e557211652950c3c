"""What a scorer is given, and how what it returns becomes a reward."""

import asyncio
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from groupmesh.errors import describe
from groupmesh.protocol.prompts import ground_truth
from groupmesh.v1.reward_pb2 import ScoreRequest
from groupmesh.v1.types_pb2 import Reward


@dataclass(frozen=True)
class RunFacts:
    """What a user's function may need to know of the run, beyond the episodes."""

    max_steps: int = 0
    model: str | None = None
    model_revision: str | None = None


@dataclass(frozen=True)
class Scorer:
    """Wraps `score`, which returns a result per request. It gets one at a time unless `batched`."""

    score: Callable[[Sequence[ScoreRequest]], Sequence[Any]]
    batched: bool = False
    explain: Callable[[BaseException], str] = describe
    # It runs an event loop of its own.
    awaits: bool = False
    # While this loop runs, any number of threads may score at once.
    loop: asyncio.AbstractEventLoop | None = None
    # It may compare a group's episodes, so it never gets a part of a group.
    grouped: bool = False

    @classmethod
    def of(cls, function: Callable[[str, Any], Any]) -> "Scorer":
        """Makes a scorer from a function of the response and the ground truth."""
        return cls(
            lambda items: [function(i.trajectory.response, ground_truth(i.prompt)) for i in items]
        )

    def rewards(self, items: Sequence[ScoreRequest], group_size: int = 1) -> Iterator[Reward]:
        """Yields each reward in order, once known. A bad item fails only its own group."""
        if len(items) == group_size or self.batched:
            try:
                results = list(self.score(items))
                if len(results) != len(items):
                    raise ValueError(f"{len(results)} results for {len(items)} responses")
            except (Exception, SystemExit) as error:
                results = [error] * group_size if len(items) == group_size else []
            if results:
                yield from map(self._reward, results)
                return
        for start in range(0, len(items), group_size):
            yield from self.rewards(items[start : start + group_size], group_size)

    def _reward(self, result: Any) -> Reward:
        if isinstance(result, BaseException):
            return Reward(error=self.explain(result))
        if isinstance(result, Reward):
            return result
        extras = result if isinstance(result, dict) else {"score": result}
        if (value := as_number(extras.get("score"))) is None:
            wanted = "a finite number, or a dict with one as `score`"
            return Reward(error=f"returned {result!r:.80}, not {wanted}")
        numbers = {str(key): as_number(extra) for key, extra in extras.items() if key != "score"}
        return Reward(value=value, components={k: n for k, n in numbers.items() if n is not None})


def as_number(value: Any) -> float | None:
    """Returns a finite float, or None. Booleans and array scalars count, and text does not."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def accepted_answers(truth: Any) -> list[str]:
    """Returns a ground truth's answers: one, a list, or search data's {"target": [...]}."""
    if isinstance(truth, dict) and "target" in truth:
        truth = truth["target"]
    answers = truth if isinstance(truth, list) else [truth]
    if not answers or any(a is None or isinstance(a, list | dict) for a in answers):
        raise ValueError(f"the ground truth should be text or a list of texts, not {truth!r:.80}")
    return [a if isinstance(a, str) else json.dumps(a) for a in answers]


def after_thinking(response: str) -> str:
    """Removes the reasoning, whose opening tag may be in the prompt, and may never close."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def reasoning_of(response: str) -> str:
    """Returns what `after_thinking` removes, without its tags."""
    closed, _, rest = response.rpartition("</think>")
    return (closed.rpartition("<think>")[2] + rest.partition("<think>")[2]).strip()
