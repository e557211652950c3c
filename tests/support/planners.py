"""A scripted model for the plan_execute agent, and tools that fail on demand."""

import itertools
import json
from collections import defaultdict

from groupmesh_services.agent_loop.plan_execute import prompts

TOOLS = '''
import asyncio, itertools, pathlib
_numbers = itertools.count(10**8)
_both = asyncio.Barrier(2)

async def _run(text):
    with pathlib.Path(__file__).with_name("calls.txt").open("a", encoding="utf-8") as calls:
        print(text[:4], file=calls)
    if text == "meet":
        await _both.wait()
    if text == "hang":
        await asyncio.Event().wait()
    if text.startswith("bad"):
        raise ValueError(f"cannot take {text}")
    if text.startswith(("down", "busy")):
        state = "503 try again" if text.startswith("busy") else "500"
        raise RuntimeError(f"{state}, request {next(_numbers)}")
    return text

async def a(text: str):
    """Tool A."""
    return await _run(text)

async def b(text: str):
    """Tool B."""
    return await _run(text)

async def double(number: int):
    """Doubles."""
    return 2 * number
'''
_KINDS = {
    "plan": prompts.PLANNING[:20],
    "reflect": prompts.REFLECTING,
    "evaluate": prompts.EVALUATING,
    "learn": prompts.LEARNING,
    "review": prompts.REVIEWING,
}
_USUAL = {
    "evaluate": {"answer": "done", "score": 1},
    "reflect": {"analysis": "hopeless", "suggested_action": "stop"},
    "learn": "Try harder.",
    "review": "Reviewed.",
}


def step(tool, text, name="x", needs=()):
    return {"id": name, "tool": tool, "parameters": {"text": text}, "dependencies": list(needs)}


def plan(*steps):
    return {"steps": list(steps)}


def say(action, analysis="because", **more):
    return {"analysis": analysis, "suggested_action": action, **more}


class Planner:
    """For each kind of call, a list of replies whose last repeats, or a function of the prompt."""

    def __init__(self, **replies):
        self.asked = defaultdict(list)
        self._replies = {}
        for kind, given in ({k: [v] for k, v in _USUAL.items()} | replies).items():
            if isinstance(given, list):
                queue = itertools.chain(given, itertools.repeat(given[-1]))
                given = lambda _, queue=queue: next(queue)  # noqa: E731
            self._replies[kind] = given

    def __call__(self, prompt):
        if isinstance(prompt, dict):  # A chat server's request.
            prompt = "\n".join(message["content"] for message in prompt["messages"])
        kind = next(kind for kind, mark in _KINDS.items() if mark in prompt)
        self.asked[kind].append(prompt)
        reply = self._replies[kind](prompt)
        return json.dumps(reply, ensure_ascii=False) if isinstance(reply, dict) else reply

    @property
    def histories(self):
        """Whether each reflection was given the history."""
        return ["Execution history" in prompt for prompt in self.asked["reflect"]]
