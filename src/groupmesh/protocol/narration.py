"""An episode's events in words, for people and for models. Nothing ever parses them."""

from typing import Any

from groupmesh.v1 import plans_pb2 as pb
from groupmesh.v1.events_pb2 import Event, ToolOutcome


def word(enum: Any, value: int) -> str:
    """Returns an enum value as a word: ERROR_KIND_UNKNOWN_TOOL becomes unknown_tool."""
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return str(enum.Name(value).removeprefix(prefix).lower())


def narrate_step(step: pb.PlanStep) -> str:
    about = ": ".join(filter(None, (step.name, step.description)))
    after = f" after {', '.join(step.dependencies)}" if step.dependencies else ""
    return f"{step.id}{f' ({about})' if about else ''} {step.tool} {step.parameters_json}{after}"


def narrate(event: Event) -> str:
    match event.WhichOneof("kind"):
        case "tool_use":
            use = event.tool_use
            return (
                f"{use.name} {use.arguments_json} ({word(ToolOutcome, use.outcome)}): {use.output}"
            )
        case "plan_made":
            steps = (f"\n  {narrate_step(step)}" for step in event.plan_made.steps)
            return f"Plan for round {event.plan_made.round}:{''.join(steps)}"
        case "plan_rejected":
            return f"Plan rejected: {event.plan_rejected.reason}"
        case "step_attempted":
            attempt = event.step_attempted
            how = (
                f"failed ({word(pb.ErrorKind, attempt.error_kind)})"
                if attempt.error_kind
                else "gave"
            )
            call = f"{attempt.step_id} {attempt.tool} {attempt.parameters_json}"
            return f"{call} {how}: {attempt.output}"
        case "step_reflected":
            thought = event.step_reflected
            why = f", because {thought.overruled}" if thought.overruled else ""
            action = word(pb.StepAction, thought.action)
            analysis = thought.analysis + " [cut off]" * thought.cut_off
            return f"Reflection on {thought.step_id}: {analysis} -> {action}{why}"
        case "round_evaluated":
            result = event.round_evaluated
            missing = "cut off" if result.cut_off else "unreadable"
            score = f"{result.score:g}" if result.HasField("score") else missing
            return f"Evaluation: score {score}, answer {result.answer}"
        case "round_reflected":
            return f"Reflection on the round: {event.round_reflected.analysis}"
        case "task_ended":
            ended = event.task_ended
            return ": ".join(
                filter(None, (f"Ended, {word(pb.TaskOutcome, ended.outcome)}", ended.reason))
            )
    return ""


def shorten(text: str, limit: int) -> str:
    """Keeps both ends, and says how much is missing between them."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit - limit // 2], text[len(text) - limit // 2 :]
    return f"{head}[{len(text) - limit} characters left out]{tail}"
