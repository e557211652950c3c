"""Agents, tools and engines of the user's own, through the real commands."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from groupmesh.local.ports import Ports
from tests.support.builders import write_lines
from tests.support.chat_servers import scripted_chat_server
from tests.support.commands import Project, groupmesh
from tests.support.docs import blocks
from tests.support.planners import TOOLS, Planner, plan, say, step

AGENT = """
from groupmesh.agents import AgentLoop, register

@register("checker")
class Checker(AgentLoop):
    async def run(self, episode):
        async with episode.tools() as tools:
            reply = await episode.chat()
            result = await tools.call("calculator", {"expression": "6*7"})
            episode.messages += [reply.message, {"role": "tool", "content": result.output}]
            await episode.chat(schema={"type": "string"})
"""
# It takes new weights and goes on with the old.
DEAF_ENGINE = """
from groupmesh.engines import Engine
from groupmesh.v1.generation_pb2 import GenerateResponse

class Deaf(Engine):
    def __init__(self, model, token):
        super().__init__(model)
        self.token = token
    async def load(self, policy, folder):
        pass
    async def generate(self, request):
        token = self.token + request.seed % 40
        yield GenerateResponse(token_ids=[token], logprobs=[-0.5], finish_reason=1)
"""


@pytest.mark.runs
def test_one_batch_mixes_agents_on_two_workers_while_engines_sleep_for_the_update(tiny, tmp_path):
    rollout = {
        "agents": "agent.py",
        "agent": "single_turn",
        "workers": 2,
        "turn_length": 8,
        "response_length": 80,
    }
    project = Project(
        tmp_path,
        tiny(),
        rollout=rollout,
        tools="calculator",
        engine={"share_gpu": True, "probe": True},
    )
    (tmp_path / "agent.py").write_text(AGENT)
    rows = [{"prompt": f"Say {n}", "agent_name": ["checker", None][n % 2]} for n in range(4)]
    write_lines(tmp_path / "train.jsonl", rows)
    ports = Ports()  # Nothing listens there, and a dead collector costs only the spans.
    project.train(env=os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{ports.reserve()}"})
    project.assert_accounted(3)
    for line in project.lines("metrics"):
        assert (line["turns_min"], line["turns_max"], line["tool_calls/ok"]) == (1, 2, 16)
        assert line["logprob_gap"] < 1e-4 and line["sampled_tokens"] <= 8 * 48
        assert line["slowest_episode_seconds"] >= line["generation_seconds_max"] > 0
    assert all(
        "accepted" in (project.run / f"logs/agent_loop-{n}.log").read_text() for n in range(2)
    )
    assert "the probe differs by 0.0000" in (project.run / "logs/engine.log").read_text()


@pytest.mark.runs
def test_a_users_engine_that_ignores_new_weights_is_caught_by_the_probe(tiny, tmp_path):
    project = Project(tmp_path, tiny(), engine={"kind": "deaf.py:Deaf", "options": {"token": 60}})
    (tmp_path / "deaf.py").write_text(DEAF_ENGINE)
    assert "the engine does not have the weights of step 1" in project.train(code=1).stderr


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        (
            {"agent_name": "tool_agent"},
            [],
            "row 0: agent_name 'tool_agent' is unknown, or needs `tools`",
        ),
        ({}, ["tools=calculator"], "1 of 1 prompts have more tokens than the model's context"),
        ({}, ["engine={kind: openai, urls: 'http://127.0.0.1:1/v1'}"], "not the token ids"),
    ],
)
def test_mistakes_are_found_before_any_weights_load(tiny, tmp_path, row, overrides, message):
    project = Project(tmp_path, tiny())
    write_lines(tmp_path / "train.jsonl", [{"prompt": "hi"} | row])
    assert message in project.train(*overrides, code=2).stderr and not project.run.exists()


async def test_solve_shows_each_step_and_prints_the_answer_as_text(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    planner = Planner(
        plan=[plan(step("a", "bad"))],
        reflect=[say("retry", "\x1b[2Jwrong", parameters={"text": "好"})],
        evaluate=[{"answer": "中午\x1b[2J", "score": 1}],
    )
    async with scripted_chat_server(planner) as server:
        config = {
            "model": "any",
            "output_dir": "out",
            "tools": "tools.py",
            "engine": {"kind": "openai", "urls": server.url},
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        result = await asyncio.to_thread(groupmesh, "solve", tmp_path / "config.yaml", "何时涨潮")
    assert result.stdout == "中午\ufffd[2J\n" and "\x1b" not in result.stderr
    shown = (
        "Plan for round 1",
        "failed (parameters)",
        "wrong -> retry",
        "gave: 好",
        "Ended, completed",
    )
    assert sorted(shown, key=result.stderr.index) == list(shown)
    assert "何时涨潮" in (tmp_path / "out/post_task_evaluations.jsonl").read_text()


@pytest.mark.runs
def test_the_documented_loop_claims_a_local_runs_episodes_until_it_ends(tiny, tmp_path):
    project = Project(
        tmp_path,
        tiny(),
        output_dir="runs/mine",
        trainer__steps=2,
        rollout={"agent": "external", "group_size": 2},
    )
    (tmp_path / "mine.py").write_text(blocks("openai-endpoint.md", "python")[0])
    agent = subprocess.Popen([sys.executable, "mine.py"], cwd=tmp_path)
    try:
        result = json.loads(project.train().stdout)
        assert agent.wait(30) == 0
    finally:
        agent.kill()
    assert (result["step"], result["episodes_failed"]) == (2, 0) and result["logprob_gap"] < 1e-4
