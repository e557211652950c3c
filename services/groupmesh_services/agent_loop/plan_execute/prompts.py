"""What the model is asked. Each call stands alone, and is short enough for a small model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from groupmesh.config.plan_execute import PlanExecute
from groupmesh.protocol.messages import Messages
from groupmesh.protocol.narration import narrate_step, word
from groupmesh.v1 import plans_pb2 as pb
from groupmesh_services.agent_loop.plan_execute import schemas

PLANNING = """\
You plan a task as calls of these tools:
{tools}
Reply only with JSON: {{"steps": [...]}}. A step has "id", "tool" and "parameters", and may have \
"name", "description" and "dependencies". "${{id}}" in a parameter is that step's output."""
REFLECTING = """\
A step of a plan has failed. First check whether the history, if one is given, already covers this \
tool and this error, and whether it has used up the options. Never repeat an earlier analysis. \
Retry only with a new cause, a new angle, another tool or other parameters, or if the error has \
changed. Otherwise you must stop (a server fault, or the task cannot be solved) or replan (the \
task was split up wrongly).
Reply only with JSON: {"analysis": "...", "suggested_action": "retry", "replan" or "stop"}. With \
"retry", add the "tool" and its "parameters"."""
EVALUATING = (
    'Judge whether the task is done. Reply only with JSON: its "answer", and a "score" from 0 to 1.'
)
LEARNING = "The task is not done yet. Say briefly what the next plan must do differently."
REVIEWING = "The task is over, and its verdict stands. Say briefly what would have been better."
_EVALUATED = [
    {
        "role": "user",
        "content": "Execution history of the task: How many legs have 3 cats?\nSuccessful steps:\n"
        '- s1 multiply {"a": 3, "b": 4}\n  output: 12',
    },
    {"role": "assistant", "content": '{"answer": "12", "score": 1}'},
]


@dataclass(frozen=True)
class Ask:
    messages: Messages
    #: The first of these that the engine can enforce binds the reply.
    schemas: Sequence[dict[str, Any]] = ()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def by_name(schemas: Iterable[Any]) -> dict[str, Any]:
    """Returns each tool's `name`, `description` and `parameters` under its name."""
    return {schema["function"]["name"]: schema["function"] for schema in schemas}


def _listed(tools: Iterable[Any]) -> str:
    return "\n".join(
        f"- {t['name']}: {t['description']} {_json(t['parameters'].get('properties', {}))}"
        for t in tools
    )


def _ask(
    system: str, parts: Iterable[str], shown: Messages | None = None, bounds: Sequence[Any] = ()
) -> Ask:
    question = {"role": "user", "content": "\n\n".join(filter(None, parts))}
    return Ask([{"role": "system", "content": system}, *(shown or ()), question], bounds)


def plan(
    task: str,
    tools: Mapping[str, Any],
    settings: PlanExecute,
    history: str = "",
    rejected: pb.PlanRejected | None = None,
) -> Ask:
    shown = [
        {"role": role, "content": content}
        for example in settings.examples
        for role, content in (
            ("user", example.task),
            ("assistant", _json({"steps": example.steps})),
        )
    ]
    complaint = f"Your plan {rejected.text:.600} was invalid: {rejected.reason}" if rejected else ""
    bounds = [schemas.plan(tools, settings.max_steps, is_loose) for is_loose in (False, True)]
    system = PLANNING.format(tools=_listed(tools.values()))
    return _ask(system, [history, complaint, task], shown, bounds)


def reflect(
    task: str,
    step: pb.PlanStep,
    failure: pb.StepAttempted,
    tools: Mapping[str, Any],
    selected: Sequence[str],
    history: str,
) -> Ask:
    failed = (
        f"Step: {narrate_step(step)}\nCalled: {failure.tool} {failure.parameters_json}\n"
        f"Error ({word(pb.ErrorKind, failure.error_kind)}): {failure.output}"
    )
    listed = f"Selected tools:\n{_listed(tools[name] for name in selected)}"
    if others := [name for name in tools if name not in selected]:
        listed += f"\nOther tools: {', '.join(others)}"
    bounds = [schemas.reflection(tools, is_loose) for is_loose in (False, True)]
    return _ask(REFLECTING, [listed, history or f"Task: {task}", failed], None, bounds)


def evaluate(history: str) -> Ask:
    return _ask(EVALUATING, [history], _EVALUATED, [schemas.EVALUATION])


def learn(history: str, result: pb.RoundEvaluated) -> Ask:
    return _ask(LEARNING, [history, f"The answer {result.answer} scored {result.score:g}."])


def review(
    history: str, rounds: Sequence[dict[str, Any]], key_events: Sequence[str], verdict: str
) -> Ask:
    counted = (
        "Round {round}: {total} steps, {succeeded} succeeded, {failed} failed, ".format(**entry)
        + ("not scored" if entry["score"] is None else f"score {entry['score']:g}")
        for entry in rounds
    )
    events = "\n".join(["Key events:", *key_events])
    return _ask(REVIEWING, [history, "\n".join(counted), events, f"Verdict: {verdict}"])
