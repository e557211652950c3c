"""OpenEnv's server and verifiers, each in a virtual environment: `make check-environments`."""

import json
import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from groupmesh.local.ports import Ports, is_listening
from tests.support.agents import Worker
from tests.support.builders import ROOT
from tests.support.commands import Project

pytestmark = pytest.mark.long
HERE = ROOT / "tests/environments"


@contextmanager
def openenv(kind, sessions):
    ports = Ports()
    address = ports.reserve()
    ports.release()
    command = [ROOT / ".venv-openenv/bin/python", HERE / "openenv_server.py"]
    with subprocess.Popen([*command, address.partition(":")[2], kind, str(sessions)]) as server:
        try:
            while not is_listening(address):
                assert server.poll() is None
                time.sleep(0.1)
            yield {"name": "openenv", "options": {"url": f"http://{address}"}}
        finally:
            server.kill()


@pytest.fixture
async def worker(serve, tmp_path, roomy):
    yield (worker := Worker(serve, tmp_path, roomy))
    await worker.close()


async def test_a_group_waits_its_turn_at_a_server_with_one_session(worker):
    with openenv("text", 1) as environment:
        await worker.start(
            lambda prompt: "end" if "Again" in prompt else "go", environment=environment
        )
        episodes = await worker.episodes(
            "{observation}", seeds=range(6), columns_json='{"seed": 5}'
        )
    assert [(e.agent_reward, e.reward.error) for e in episodes] == [(2, "")] * 6
    assert worker.model.prompts[-1] == "<s>u:Say 5<|end|>a:go<|end|>u:Again<|end|>a:"


async def test_an_action_with_several_fields_is_written_under_the_servers_schema(worker):
    with openenv("json", 8) as environment:
        await worker.start(['{"message": "end", "times": 3}'], environment=environment)
        worker.model.constrained = True
        episode = await worker.episode()
    assert episode.agent_reward == 3 and episode.grammars


async def test_a_session_that_hangs_raises_or_loses_its_server_fails_only_its_episode(worker):
    with openenv("text", 8) as environment:
        await worker.start(
            ["hang", "raise", "end", "die"], environment=environment | {"timeout": 2}
        )
        errors = sorted(e.reward.error for e in await worker.episodes(seeds=range(3)))
        assert not errors[0] and "took longer" in errors[1] and "no luck" in errors[2]
        assert "server left in step" in (await worker.episode()).reward.error


def test_a_verifiers_taskset_trains_through_the_endpoint(tiny, tmp_path, record_property):
    options = {"taskset": "gm-letters", "python": str(ROOT / ".venv-verifiers/bin/python")}
    seeds = {"generator": "seeds", "size": 2}
    project = Project(
        tmp_path,
        tiny(),
        environment={"name": "verifiers", "options": options},
        data={"train": seeds | {"start": 2, "size": 6}, "eval": seeds | {"start": 0}},
        reward="agent",
        rollout={"group_size": 4, "prompts_per_step": 2, "response_length": 16},
        trainer__steps=2,
        eval={"every": 2},
    )
    result = json.loads(project.train(env=os.environ | {"PYTHONPATH": str(HERE)}).stdout)
    assert result["episodes_failed"] == 0 and result["logprob_gap"] < 1e-4
    assert result["reward_mean"] > 0 and result["grad_norm"] > 0
    assert {line["prompt_id"] for line in project.lines("ledger")} <= {
        f"seeds-{n}" for n in range(2, 8)
    }
    record_property("figures", f"a step of 8 episodes takes {result['seconds']:.0f} s")
