"""The `plan_execute` section."""

from typing import Annotated, Any, Literal

from pydantic import Field

from groupmesh.config.section import Count, CountOrZero, NotNegative, Positive, Section, Text


class PlanExample(Section):
    task: Text
    steps: list[dict[str, Any]]


class PlanExecute(Section):
    retries: CountOrZero = 2
    """Further attempts at one step."""
    replans: CountOrZero = 2
    """New plans after a failed step, in one task."""
    rounds: Count = 2
    """Plans that may run to their end and be evaluated."""
    plan_attempts: Count = 3
    """Tries at writing each plan, if it is invalid."""
    max_steps: Annotated[Count, Field(le=256)] = 16
    """Steps in one plan."""
    tokens: Count = 100_000
    """A task ends once its model calls have read and written this many."""
    seconds: Positive = 600.0
    """A task ends after this long. Its post-task evaluation then has as long again."""
    pass_score: Annotated[NotNegative, Field(le=1)] = 0.7
    """A round that scores at least this ends the task."""
    history: Literal["same_tool", "same_kind", "always", "never"] = "same_tool"
    """A reflection gets the history if its tool has failed before, only if that was with the same
    kind of error, always or never."""
    history_tokens: Count | None = None
    """The history is compressed to this. Unset: half of `rollout.prompt_length`."""
    cached_reflections: CountOrZero = 0
    """First reflections that each worker keeps for other tasks of the run."""
    review: bool = True
    """Ask the model what would have been better, once a task has ended."""
    examples: list[PlanExample] = Field(default_factory=list)
    """Worked examples, each a `task` and its `steps`."""
