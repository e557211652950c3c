import asyncio
import json
import re
import time
from contextlib import suppress

import psutil
import pytest

from groupmesh.agents import outputs
from groupmesh.errors import UserError
from groupmesh.v1.types_pb2 import FINISH_REASON_TURNS

GAME = """
import os, pathlib, random, subprocess

class Count:
    def __init__(self, goal=2):
        self.goal, self.moves = goal, 0

    def reset(self, seed, colour="none"):
        return f"{seed} {colour} {random.randrange(10**6)}", {}

    async def step(self, action):
        self.moves += 1
        if action == "hang":
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
            sum(range(10**12))
        if action == "die":
            os._exit(3)
        if action == "odd":
            return None, 1, False
        return f"<|end|>{action}", 1 / int(action), False, self.moves == self.goal, {}

    def close(self):
        pathlib.Path(__file__).with_name("closed").touch()
"""


@pytest.fixture
def play(worker):
    (worker.folder / "game.py").write_text(GAME)

    async def play(script, name="game.py:Count", options=None, **dotted):
        environment = {"name": name, "options": options or {}, "timeout": dotted.pop("timeout", 30)}
        return await worker.start(script, environment=environment, **dotted)

    return play


async def test_a_game_is_one_sequence_whose_rewards_add_up(play):
    worker = await play(["<think>So</think>2", "4"])
    episode = await worker.episode(
        "Go: {observation}!", columns_json='{"seed": "7", "colour": "red"}'
    )
    assert worker.model.prompts[1] == (
        "<s>u:Go: 7 red 339563!<|end|>a:<think>So</think>2<|end|>u:<\u200b|end|>2<|end|>a:"
    )
    assert (episode.agent_reward, len(outputs(episode))) == (0.75, 1)
    assert (worker.folder / "closed").exists()


async def test_a_groups_episodes_get_one_game_and_one_out_of_turns_is_scored_as_it_stands(play):
    worker = await play(lambda _: "1", options={"goal": 9}, rollout__max_turns=2)
    episodes = await worker.episodes("Go", seeds=(1, 2, 3), id="a")
    assert {(e.agent_reward, e.stop_reason) for e in episodes} == {(2, FINISH_REASON_TURNS)}
    assert len(set(worker.model.prompts)) == 2
    await worker.episode("Go", id="b")
    assert len(set(worker.model.prompts)) == 4


async def test_one_that_hangs_dies_or_raises_fails_only_its_episode(play):
    worker = await play(["hang", "die", "0", "odd", "1"], options={"goal": 1}, timeout=2)
    episodes = await worker.episodes(seeds=range(5))
    assert sorted(e.reward.error.removeprefix("agent environment: ") for e in episodes) == [
        "",
        "step took longer than environment.timeout",
        "the environment's process died in step",
        "the environment's step: ZeroDivisionError: division by zero (game.py, line 21)",
        "the environment's step: step returned None as its observation, and not text",
    ]
    for pid in map(int, (worker.folder / "pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            assert await asyncio.to_thread(ends, psutil.Process(pid))


def ends(process):
    deadline = time.monotonic() + 20
    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.05)
    return process.status() == psutil.STATUS_ZOMBIE


async def test_a_host_that_has_died_is_started_again(play):
    worker = await play(lambda _: "1")
    (host,) = (
        p for p in psutil.Process().children() if "environments.host" in " ".join(p.cmdline())
    )
    host.kill()
    while host.is_running():
        await asyncio.sleep(0.05)
    assert (await worker.episode()).agent_reward == 2


async def test_a_textarena_game_is_seeded_and_shows_each_message_once(play):
    def halve(prompt):
        low, high = 1, 20
        for hint in re.findall(r"number is (higher|lower)", prompt):
            middle = (low + high) // 2
            low, high = (middle + 1, high) if hint == "higher" else (low, middle - 1)
        return str((low + high) // 2)

    worker = await play(halve, "textarena", {"game": "GuessTheNumber-v0"})
    rows = [json.dumps({"seed": seed}) for seed in (1, 2, 1)]
    episodes = await asyncio.gather(
        *(worker.episode("{observation}", columns_json=r) for r in rows)
    )
    assert [episode.agent_reward for episode in episodes] == [1, 1, 1]
    assert episodes[0].response == episodes[2].response != episodes[1].response
    assert all(prompt.count("You are playing") == 1 for prompt in worker.model.prompts)


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("game.py:Cuont", {}, "Did you mean 'Count'"),
        ("game.py:Count", {"gaol": 1}, "unexpected keyword argument 'gaol'"),
        ("textarena", {"game": "TicTacToe-v0"}, "must be a game for one player"),
    ],
)
async def test_a_mistake_is_found_at_the_start(play, name, options, problem):
    with pytest.raises(UserError, match=problem):
        await play([], name, options)
