"""The rules around a failed step: who sees the history, and which retries are not run. No I/O."""

import json
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from groupmesh.config.plan_execute import PlanExecute
from groupmesh.formats.json_text import first_json
from groupmesh.v1 import plans_pb2 as pb
from groupmesh_services.agent_loop.plan_execute.failures import are_alike, is_transient
from groupmesh_services.agent_loop.plan_execute.task_log import TaskLog

_ACTIONS = {
    "retry": pb.STEP_ACTION_RETRY,
    "replan": pb.STEP_ACTION_REPLAN,
    "stop": pb.STEP_ACTION_STOP,
}
_OUR_FAULTS = (pb.ERROR_KIND_PARAMETERS, pb.ERROR_KIND_UNKNOWN_TOOL)


@dataclass(frozen=True)
class Suggestion:
    analysis: str
    action: pb.StepAction.ValueType
    tool: str
    parameters: dict[str, Any]
    cut_off: bool = False


def read_suggestion(text: str, failure: pb.StepAttempted, cut_off: bool = False) -> Suggestion:
    """Reads a suggestion. What it leaves out stays as in the failed attempt."""
    try:
        given = first_json(text)
    except ValueError:
        given = {}
    given = given if isinstance(given, dict) else {}
    asked = str(given.get("suggested_action")).strip().lower()
    action = next(
        (value for name, value in _ACTIONS.items() if asked.startswith(name)),
        pb.STEP_ACTION_UNSPECIFIED,
    )
    parameters = given.get("parameters")
    return Suggestion(
        str(given.get("analysis") or text.strip()),
        action,
        str(given.get("tool") or failure.tool),
        parameters if isinstance(parameters, dict) else json.loads(failure.parameters_json),
        cut_off,
    )


def earlier_failures(log: TaskLog, failure: pb.StepAttempted) -> list[pb.StepAttempted]:
    """Returns the earlier failures of the same tool.

    `failure` is the latest attempt at its step.
    """
    own = max(n for n, other in enumerate(log.failures) if other.step_id == failure.step_id)
    return [other for other in log.failures[:own] if other.tool == failure.tool]


def gets_history(log: TaskLog, failure: pb.StepAttempted, rule: str) -> bool:
    earlier = earlier_failures(log, failure)
    if rule == "same_kind":
        return any(other.error_kind == failure.error_kind for other in earlier)
    return rule == "always" or (rule == "same_tool" and bool(earlier))


def decide(
    log: TaskLog, failure: pb.StepAttempted, suggestion: Suggestion, settings: PlanExecute
) -> tuple[pb.StepAction.ValueType, str]:
    """Returns what to do, and why if it is not what was suggested."""
    instead = pb.STEP_ACTION_REPLAN if failure.error_kind in _OUR_FAULTS else pb.STEP_ACTION_STOP
    has_retries = len(log.steps[failure.step_id].attempts) <= settings.retries
    if is_transient(failure) and has_retries and suggestion.action != pb.STEP_ACTION_RETRY:
        return pb.STEP_ACTION_RETRY, "the error may pass"
    if not suggestion.action:
        return (
            instead,
            f"the reflection {'was cut off' if suggestion.cut_off else 'named no action'}",
        )
    if suggestion.action != pb.STEP_ACTION_RETRY:
        return suggestion.action, ""
    if not has_retries:
        return instead, "the step has no retries left"
    call = (suggestion.tool, suggestion.parameters)
    is_identical = any((f.tool, json.loads(f.parameters_json)) == call for f in log.failures)
    is_repeat = any(are_alike(other, failure) for other in earlier_failures(log, failure))
    if is_identical and is_repeat and not is_transient(failure):
        return instead, "that call has failed before, and the error has not changed"
    return pb.STEP_ACTION_RETRY, ""


#: One worker's latest suggestions for one run, by `cache_key`.
ReflectionCache = LRUCache[tuple[str, str, str], Suggestion]


def cache_key(failure: pb.StepAttempted) -> tuple[str, str, str]:
    parameters = json.dumps(json.loads(failure.parameters_json), sort_keys=True)
    return failure.tool, parameters, failure.output
