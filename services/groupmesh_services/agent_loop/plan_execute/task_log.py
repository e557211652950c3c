"""What a task's events add up to. They are the only source of its counts and its history."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from groupmesh.v1 import plans_pb2 as pb
from groupmesh.v1.events_pb2 import Event


@dataclass
class StepRecord:
    step: pb.PlanStep
    round: int
    attempts: list[pb.StepAttempted] = field(default_factory=list)
    #: The latest. A step that fails again changes only this.
    reflection: pb.StepReflected | None = None

    @property
    def succeeded(self) -> bool:
        return bool(self.attempts) and not self.attempts[-1].error_kind

    @property
    def failed(self) -> bool:
        return bool(self.attempts) and not self.succeeded


class TaskLog:
    def __init__(self, events: Iterable[Event]) -> None:
        self.steps: dict[str, StepRecord] = {}
        self.failures: list[pb.StepAttempted] = []
        self.scores: dict[int, float | None] = {}
        self.lessons: list[str] = []
        self.replans = self.round = 0
        for event in events:
            self._add(event)

    @property
    def outputs(self) -> dict[str, str]:
        return {
            name: record.attempts[-1].output
            for name, record in self.steps.items()
            if record.succeeded
        }

    def statistics(self) -> dict[str, Any]:
        rounds = [
            {
                "round": number,
                **_counts([r for r in self.steps.values() if r.round == number]),
                "score": score,
            }
            for number, score in self.scores.items()
        ]
        return {**_counts(list(self.steps.values())), "replans": self.replans, "rounds": rounds}

    def _add(self, event: Event) -> None:
        match event.WhichOneof("kind"):
            case "plan_made":
                self.replans += self.round == event.plan_made.round
                self.round = event.plan_made.round
                self.scores[self.round] = None
                self.steps |= {
                    step.id: StepRecord(step, self.round) for step in event.plan_made.steps
                }
            case "step_attempted":
                self.steps[event.step_attempted.step_id].attempts.append(event.step_attempted)
                self.failures += [event.step_attempted] if event.step_attempted.error_kind else []
            case "step_reflected":
                self.steps[event.step_reflected.step_id].reflection = event.step_reflected
            case "round_evaluated" if event.round_evaluated.HasField("score"):
                self.scores[self.round] = event.round_evaluated.score
            case "round_reflected":
                self.lessons.append(event.round_reflected.analysis)


def _counts(records: list[StepRecord]) -> dict[str, int]:
    """`total` also has the steps that were planned and never ran."""
    return {
        "total": len(records),
        "succeeded": sum(record.succeeded for record in records),
        "failed": sum(record.failed for record in records),
        "attempts": sum(len(record.attempts) for record in records),
    }
