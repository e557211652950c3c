"""Runs one plan: each step as soon as those that it needs have succeeded."""

import asyncio
import json
from dataclasses import replace
from typing import Any

from groupmesh import rpc
from groupmesh.agents import Tools
from groupmesh.v1 import plans_pb2 as pb
from groupmesh_services.agent_loop.plan_execute import prompts, reflection
from groupmesh_services.agent_loop.plan_execute.failures import kind_of
from groupmesh_services.agent_loop.plan_execute.plans import with_outputs
from groupmesh_services.agent_loop.plan_execute.reflection import Suggestion
from groupmesh_services.agent_loop.plan_execute.task import Task


class Execution:
    def __init__(self, task: Task, tools: Tools, plan: pb.PlanMade) -> None:
        self._task, self._tools, self._plan = task, tools, plan
        self._ended = {step.id: asyncio.Event() for step in plan.steps}
        # One reflection at a time, so that each finds the earlier ones in its history.
        self._reflecting = asyncio.Lock()
        self._halt: pb.StepReflected | None = None

    async def run(self) -> pb.StepReflected | None:
        """Runs the plan, and returns the reflection that halted it, if one did.

        Steps that had begun still end.
        """
        await rpc.gather(map(self._run_step, self._plan.steps))
        return self._halt

    async def _run_step(self, step: pb.PlanStep) -> None:
        for needed in step.dependencies:
            if needed in self._ended:
                await self._ended[needed].wait()
        tool = step.tool
        parameters = with_outputs(json.loads(step.parameters_json), self._task.log.outputs)
        while not self._halt:
            attempt = await self._attempt(step, tool, parameters)
            if not attempt.error_kind:
                break
            async with self._reflecting:
                suggestion = await self._reflect(step, attempt)
            tool, parameters = suggestion.tool, suggestion.parameters
        self._ended[step.id].set()

    async def _attempt(
        self, step: pb.PlanStep, tool: str, parameters: dict[str, Any]
    ) -> pb.StepAttempted:
        # Outputs are text, and this tool may want a number.
        use = await self._tools.call(tool, self._tools.coerce(tool, parameters))
        attempt = pb.StepAttempted(
            step_id=step.id,
            tool=tool,
            parameters_json=use.arguments_json,
            output=use.output.removeprefix("Error: ") if kind_of(use) else use.output,
            error_kind=kind_of(use),
        )
        self._task.emit(step_attempted=attempt)
        return attempt

    async def _reflect(self, step: pb.PlanStep, failure: pb.StepAttempted) -> Suggestion:
        task, log, key = self._task, self._task.log, reflection.cache_key(failure)
        with_history = reflection.gets_history(log, failure, task.settings.history)
        is_first = not with_history and not reflection.earlier_failures(log, failure)
        cached = suggestion = task.cache.get(key) if is_first else None
        if suggestion is None:
            tools, selected = prompts.by_name(self._tools.schemas), self._plan.tools
            history = task.history(failure.tool) if with_history else ""
            question = prompts.reflect(task.text, step, failure, tools, selected, history)
            reply = await task.ask(question)
            suggestion = reflection.read_suggestion(reply.content, failure, reply.cut_off)
            filled = with_outputs(suggestion.parameters, log.outputs)
            is_general = is_first and filled == suggestion.parameters  # It uses no step's output.
            if is_general and suggestion.action and task.cache.maxsize:
                task.cache[key] = suggestion
            suggestion = replace(suggestion, parameters=self._tools.coerce(suggestion.tool, filled))
        action, overruled = reflection.decide(task.log, failure, suggestion, task.settings)
        if action == pb.STEP_ACTION_RETRY and self._halt:
            action, overruled = self._halt.action, "another step has ended the plan"
        thought = pb.StepReflected(
            step_id=step.id,
            analysis=suggestion.analysis,
            suggested_action=suggestion.action,
            action=action,
            overruled=overruled,
            history_given=with_history,
            cached=bool(cached),
            cut_off=suggestion.cut_off,
        )
        task.emit(step_reflected=thought)
        # Stop beats replan.
        if action > (self._halt.action if self._halt else pb.STEP_ACTION_RETRY):
            self._halt = thought
        if suggestion.action == pb.STEP_ACTION_RETRY:
            return suggestion
        return replace(
            suggestion, tool=failure.tool, parameters=json.loads(failure.parameters_json)
        )
