import pytest

from tests.support.commands import Project

HOSTILE = "<img src=x onerror=\"document.title='pwned'\">\x1b[2J\x9b"
AGENT = f"""
from groupmesh.agents import AgentLoop, register

@register("rude")
class Rude(AgentLoop):
    async def run(self, episode):
        async with episode.tools() as tools:
            reply = await episode.chat()
            await tools.call("calculator", {{"expression": "6*7"}})
            episode.messages += [reply.message, {{"role": "tool", "content": {HOSTILE!r}}}]
            episode.answer = (await episode.chat()).text + {HOSTILE!r}
"""


@pytest.fixture(scope="package")
def healthy(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    rollout = {"agents": "agent.py", "agent": "rude", "turn_length": 8, "response_length": 150}
    keys = {"tools": "calculator", "trainer__steps": 6, "data__eval": None}
    project = Project(folder, tiny(), rollout=rollout, **keys)
    (folder / "agent.py").write_text(AGENT)
    project.warnings = project.train().stderr
    return project
