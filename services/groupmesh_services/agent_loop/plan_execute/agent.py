"""The loop: plan, execute, and evaluate or replan, until the task ends."""

import asyncio
from typing import Any

from groupmesh import rpc
from groupmesh.agents import AgentLoop, Episode, OutOfBudget, Tools
from groupmesh.config import Config
from groupmesh.formats.json_text import first_json
from groupmesh.protocol.messages import Messages
from groupmesh.v1 import plans_pb2 as pb
from groupmesh_services.agent_loop.plan_execute import prompts
from groupmesh_services.agent_loop.plan_execute.execution import Execution
from groupmesh_services.agent_loop.plan_execute.plans import read_plan
from groupmesh_services.agent_loop.plan_execute.reflection import ReflectionCache
from groupmesh_services.agent_loop.plan_execute.review import review
from groupmesh_services.agent_loop.plan_execute.task import CUT_OFF, Over, Task, task_text


class PlanExecuteAgent(AgentLoop):
    def __init__(self, cache: ReflectionCache) -> None:
        self._cache = cache

    @staticmethod
    def opening(config: Config, tools: list[Any], prompt: Messages) -> tuple[Messages, list[Any]]:
        """Returns the messages and tools of the first call, by which prompts are measured."""
        return prompts.plan(
            task_text(prompt), prompts.by_name(tools), config.plan_execute
        ).messages, []

    async def run(self, episode: Episode) -> None:
        task, episode.answer = Task(episode, self._cache), ""
        try:
            async with episode.tools() as tools:
                ended = await _within_budgets(task, tools)
        except BaseException as error:
            reason = rpc.reason_for(error) if isinstance(error, Exception) else "it was interrupted"
            ended = pb.TaskEnded(outcome=pb.TASK_OUTCOME_ERROR, reason=reason)
            await review(task, ended, ask_model=isinstance(error, Exception))
            raise
        await review(task, ended, ask_model=True)


async def _within_budgets(task: Task, tools: Tools) -> pb.TaskEnded:
    try:
        async with asyncio.timeout(task.settings.seconds):
            for number in range(1, task.settings.rounds + 1):
                await _execute(task, tools, number)
                result = await _evaluate(task)
                if not result.HasField("score") or result.score >= task.settings.pass_score:
                    return pb.TaskEnded(outcome=pb.TASK_OUTCOME_COMPLETED)
                if number < task.settings.rounds:
                    lesson = await task.ask(prompts.learn(task.history(), result))
                    task.emit(round_reflected=pb.RoundReflected(analysis=lesson.content.strip()))
        reason = "no rounds left"
    except Over as over:
        return pb.TaskEnded(outcome=over.outcome, reason=str(over))
    except OutOfBudget as error:
        reason = str(error)
    except TimeoutError:
        reason = "no time left"
    return pb.TaskEnded(outcome=pb.TASK_OUTCOME_OUT_OF_BUDGET, reason=reason)


async def _execute(task: Task, tools: Tools, round_number: int) -> None:
    """Returns once all steps of a plan have succeeded."""
    while halt := await Execution(task, tools, await _plan(task, tools, round_number)).run():
        if halt.action == pb.STEP_ACTION_STOP:
            raise Over(pb.TASK_OUTCOME_STOPPED, halt.overruled or halt.analysis)
        if task.log.replans >= task.settings.replans:
            raise Over(pb.TASK_OUTCOME_OUT_OF_BUDGET, "no replans left")


async def _plan(task: Task, tools: Tools, round_number: int) -> pb.PlanMade:
    known, settings, log = prompts.by_name(tools.schemas), task.settings, task.log
    history, rejected = task.history() if log.steps else "", None
    for _ in range(settings.plan_attempts):
        reply = await task.ask(prompts.plan(task.text, known, settings, history, rejected))
        try:
            plan = read_plan(
                reply.content, known, log.outputs, len(log.steps) + 1, settings.max_steps
            )
        except ValueError as error:
            reason = CUT_OFF if reply.cut_off else str(error)
            task.emit(
                plan_rejected=(rejected := pb.PlanRejected(reason=reason, text=reply.content))
            )
            continue
        plan.round = round_number
        task.emit(plan_made=plan)
        return plan
    raise Over(pb.TASK_OUTCOME_NO_PLAN, rejected.reason if rejected else "")


async def _evaluate(task: Task) -> pb.RoundEvaluated:
    """If the model gives no answer that can be read, the last step's output stands."""
    task.episode.answer = list(task.log.outputs.values())[-1]
    result = pb.RoundEvaluated(answer=task.episode.answer)
    reply = await task.ask(prompts.evaluate(task.history()))
    try:
        given = first_json(reply.content)
        result.answer = task.episode.answer = str(given["answer"])
        result.score = min(1, max(0, float(given["score"])))
    except (ValueError, TypeError, KeyError, OverflowError):
        result.cut_off = reply.cut_off
    task.emit(round_evaluated=result)
    return result
