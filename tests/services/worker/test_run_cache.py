"""A worker that outlives many runs."""

from unittest.mock import AsyncMock

from groupmesh_services.agent_loop.catalogue import load_agents
from groupmesh_services.worker.run_cache import RunCache
from tests.support.builders import make_config

AGENT = """
import sibling
from groupmesh.agents import AgentLoop, register

@register("mine")
class Mine(AgentLoop):
    version = sibling.VERSION
    async def run(self, episode): pass
"""


async def test_only_what_nobody_uses_is_closed():
    cache = RunCache(AsyncMock(side_effect=lambda _: AsyncMock()), None, None)
    async with cache.using('{"model": "ended"}') as ended:
        pass
    async with cache.using('{"model": "busy"}') as busy:
        await cache.close_idle(seconds=0)
    assert ended.close.called and cache.built() == [busy]


async def test_a_later_runs_files_of_the_same_names_are_its_own(tmp_path):
    async def version_of(run):
        config = make_config(rollout__agents=str(tmp_path / run / "agent.py"))
        return (await load_agents(config, {}))["mine"]().version

    for run in "ab":
        (tmp_path / run).mkdir()
        (tmp_path / run / "agent.py").write_text(AGENT)
        (tmp_path / run / "sibling.py").write_text(f"VERSION = {run!r}")
    assert [await version_of(run) for run in "aba"] == ["a", "b", "a"]
