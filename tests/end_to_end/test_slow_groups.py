import pytest

from tests.support.commands import Project

pytestmark = pytest.mark.runs
AGENT = """
import asyncio
from groupmesh.agents import AgentLoop, register

@register("uneven")
class Uneven(AgentLoop):
    async def run(self, episode):
        await episode.chat()
        await asyncio.sleep(2 if episode.messages[0]["content"] == "Say 3" else 0.05)
"""


def test_slow_groups_and_background_evaluations_outlast_a_kill(tiny, tmp_path):
    rollout = {"agents": "agent.py", "agent": "uneven", "group_size": 2, "response_length": 6}
    rollout |= {"take": "first_done", "max_staleness": 1, "max_straggler_staleness": 6}
    settings = {"trainer__steps": 15, "trainer__checkpoint_every": 2, "eval__every": 5}
    project = Project(tmp_path, tiny(), rollout=rollout, **settings)
    (tmp_path / "agent.py").write_text(AGENT)
    process = project.start()
    project.wait_for_step(process, 7)
    process.kill()
    process.wait()
    assert "follows a gap" not in project.train().stderr
    project.assert_accounted(15)
    prompts = [line["prompt_id"] for line in project.lines("ledger")]
    assert {prompts.count(prompt) for prompt in prompts} == {5}
    assert 1 < max(line["staleness_max"] for line in project.lines("metrics")) <= 6
    assert [line["step"] for line in project.lines("eval") if line["step"]] == [5, 10, 15]
