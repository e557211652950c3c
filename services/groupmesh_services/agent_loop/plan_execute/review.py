"""The post-task evaluation, and its line in post_task_evaluations.jsonl."""

import asyncio
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from groupmesh import rpc
from groupmesh.protocol.narration import narrate, shorten, word
from groupmesh.v1 import plans_pb2 as pb
from groupmesh_services.agent_loop.plan_execute import prompts
from groupmesh_services.agent_loop.plan_execute.task import Task
from groupmesh_services.agent_loop.plan_execute.task_log import StepRecord

_KEY_EVENTS = (
    "plan_rejected",
    "step_reflected",
    "round_evaluated",
    "round_reflected",
    "task_ended",
)
# The history has the details.
_KEY_EVENTS_SHOWN, _KEY_EVENT_CHARACTERS = 8, 160


async def review(task: Task, ended: pb.TaskEnded, *, ask_model: bool) -> None:
    """Ends the task. Its line is written whatever happens to the call of the model."""
    task.emit(task_ended=ended)
    log = task.log
    statistics = log.statistics()
    key_events = [
        narrate(event) for event in task.events if event.WhichOneof("kind") in _KEY_EVENTS
    ]
    line: dict[str, Any] = {
        "prompt_id": task.episode.prompt.id,
        "task": task.text,
        "outcome": word(pb.TaskOutcome, ended.outcome),
        "reason": ended.reason,
        "verdict": _verdict(ended, statistics),
        "answer": task.episode.answer,
        "statistics": statistics,
        "steps": [_described(record) for record in log.steps.values()],
        "key_events": key_events,
        "evaluation": None,
        "evaluation_error": "the task was interrupted",
    }
    task.episode.info |= {"outcome": line["outcome"], "statistics": statistics}
    try:
        if not task.settings.review:
            line["evaluation_error"] = "plan_execute.review is off"
        elif ask_model:
            brief = [
                shorten(text, _KEY_EVENT_CHARACTERS) for text in key_events[-_KEY_EVENTS_SHOWN:]
            ]
            question = prompts.review(task.history(), statistics["rounds"], brief, line["verdict"])
            async with asyncio.timeout(task.settings.seconds):
                line |= {
                    "evaluation": (await task.ask(question, is_afterwards=True)).content,
                    "evaluation_error": None,
                }
    except Exception as error:
        line["evaluation_error"] = rpc.reason_for(error)
    finally:
        line |= {"model_calls": task.model_calls, "prompt_tokens": task.prompt_tokens}
        line |= {"sampled_tokens": task.sampled_tokens, "cut_off_replies": task.cut_off_replies}
        _append(Path(task.episode.config.output_dir, "post_task_evaluations.jsonl"), line)


def _verdict(ended: pb.TaskEnded, statistics: dict[str, Any]) -> str:
    """Says how the task went, from its events alone."""
    counts = "{succeeded} of {total} steps succeeded, and {failed} failed".format(**statistics)
    if ended.outcome == pb.TASK_OUTCOME_COMPLETED:
        return f"The task was completed. {counts}."
    return f"The task was not completed ({word(pb.TaskOutcome, ended.outcome)}). {counts}."


def _described(record: StepRecord) -> dict[str, Any]:
    step, thought = record.step, record.reflection
    return {
        "id": step.id,
        "round": record.round,
        "name": step.name,
        "description": step.description,
        "tool": step.tool,
        "parameters": json.loads(step.parameters_json),
        "dependencies": list(step.dependencies),
        "status": "succeeded" if record.succeeded else "failed" if record.failed else "not_run",
        "attempts": [
            {"tool": a.tool, "parameters": json.loads(a.parameters_json)}
            | (
                {"error": a.output, "kind": word(pb.ErrorKind, a.error_kind)}
                if a.error_kind
                else {"output": a.output}
            )
            for a in record.attempts
        ],
        "reflection": thought
        and {"analysis": thought.analysis, "action": word(pb.StepAction, thought.action)},
    }


def _append(path: Path, line: dict[str, Any]) -> None:
    """Several workers share the file, and one may have been killed in mid-line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * is_torn + json.dumps(line, ensure_ascii=False).encode() + b"\n")
