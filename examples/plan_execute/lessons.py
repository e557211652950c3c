"""Rows for a warm start: each is one question that the agent asks, with a good reply.

The questions come from the agent's own functions, so they are word for word what it will ask.
"""

import json
import random

from shop import Shop, task

from groupmesh.config.plan_execute import PlanExecute
from groupmesh.tools.functions import Environment
from groupmesh.v1 import plans_pb2 as pb
from groupmesh.v1.events_pb2 import Event
from groupmesh_services.agent_loop.plan_execute import prompts
from groupmesh_services.agent_loop.plan_execute.history import render_history
from groupmesh_services.agent_loop.plan_execute.plans import read_plan
from groupmesh_services.agent_loop.plan_execute.task_log import TaskLog

TOOLS = prompts.by_name(spec.as_openai() for spec in Environment(Shop, {}, False, 1).specs)


def lesson(seed):
    chance, row = random.Random(f"lesson {seed}"), task(seed)
    kind = chance.choice(["plan", "reflect", "reflect", "reflect", "evaluate"])
    asked = chance.choice([a for a in _play(row, chance) if a[0] == kind] or _play(row, chance))
    return {
        "prompt": asked[1].messages,
        "completion": json.dumps(asked[2]),
        "data_source": asked[0],
    }


def _play(row, chance):
    """Plays the task well, and returns each question with its reply."""
    stock, text, shop, asked = row["stock"], row["prompt"], Shop(), []
    shop.reset(stock, row["data_source"])
    call, product = ("price", {"item": stock["item"]}), {"a": stock["count"], "b": "${s1}"}
    steps = [
        {"id": "s1", "tool": call[0], "parameters": call[1]},
        {"id": "s2", "tool": "multiply", "parameters": product},
    ]
    asked.append(("plan", prompts.plan(text, TOOLS, PlanExecute()), {"steps": steps}))
    plan = read_plan(json.dumps({"steps": steps}), TOOLS, (), 1, 2)
    events = [Event(plan_made=plan)]

    def attempt(step, tool, parameters):
        tried = pb.StepAttempted(step_id=step, tool=tool, parameters_json=json.dumps(parameters))
        try:
            tried.output = str(getattr(shop, tool)(**parameters))
        except (ValueError, RuntimeError) as error:
            is_ours = isinstance(error, ValueError)
            tried.error_kind = pb.ERROR_KIND_PARAMETERS if is_ours else pb.ERROR_KIND_SERVER
            tried.output = f"{type(error).__name__}: {error}"
        events.append(Event(step_attempted=tried))
        return tried

    def history():
        return render_history(text, TaskLog(events), 10**6, len)

    while (tried := attempt("s1", *call)).error_kind:
        reply = _reflection(row["data_source"], stock)
        shown = history() if chance.random() < 0.5 else ""
        question = prompts.reflect(text, plan.steps[0], tried, TOOLS, plan.tools, shown)
        asked.append(("reflect", question, reply))
        if reply["suggested_action"] == "stop":
            return asked
        thought = {"step_id": "s1", "analysis": reply["analysis"], "action": pb.STEP_ACTION_RETRY}
        events.append(Event(step_reflected=thought))
        call = reply["tool"], reply["parameters"]
    total = attempt("s2", "multiply", product | {"b": stock["each"]}).output
    return [*asked, ("evaluate", prompts.evaluate(history()), {"answer": total, "score": 1})]


def _reflection(fault, stock):
    if fault == "hopeless":
        return {"analysis": "Nothing can mend it.", "suggested_action": "stop"}
    analysis, tool, parameters = {
        "parameter": ("Use its listed name.", "price", {"item": "{item}-{code}".format(**stock)}),
        "substitute": ("Use the other tool.", "catalog", {"name": stock["item"]}),
        "outage": ("The outage will pass.", "price", {"item": stock["item"]}),
    }[fault]
    return {
        "analysis": analysis,
        "suggested_action": "retry",
        "tool": tool,
        "parameters": parameters,
    }
