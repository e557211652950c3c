"""Teams share the built-in engine, and that changes none of their results."""

import pytest

from groupmesh_services.engine.builtin import scheduler, turns
from tests.support.schedulers import Driver

RED, BLUE = {"team": "teams/red"}, {"team": "teams/blue"}
LONG = [5 + n * 7 % 90 for n in range(100)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(scheduler, "_CPU_CHUNK_TOKENS", 16)


@pytest.mark.parametrize("cache", [{}, {"prefix_cache_mb": 0}])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("scored", [0, 70])
def test_a_long_prompt_is_read_between_another_teams_tokens(tiny, architecture, scored, cache):
    alone = Driver(tiny(architecture)).sample(LONG, 4, prompt_logprobs=scored)
    driver = Driver(tiny(architecture), **cache)
    red = driver.submit([5, 6], 40, chunk_tokens=1, **RED)
    driver.advance(1)
    blue = driver.submit(LONG, 4, prompt_logprobs=scored, **BLUE)
    most, runner = 0, driver.scheduler.runner
    while not blue:
        before, tokens = runner.prefilled_tokens, len(red)
        driver.advance(1)
        most = max(most, runner.prefilled_tokens - before)
        assert len(red) == min(tokens + 1, 40)
    assert most <= 18 or cache or (scored and architecture != "llama")
    assert blue[0].token_ids == alone.token_ids and blue[0].cached_tokens <= alone.cached_tokens
    assert blue[0].logprobs == pytest.approx(alone.logprobs, abs=1e-4)
    assert blue[0].prompt_logprobs == pytest.approx(alone.prompt_logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "gpt2"])
def test_a_full_engine_makes_room_for_another_team(tiny, architecture):
    alone = [Driver(tiny(architecture)).sample([5, 6], 30, seed) for seed in range(4)]
    driver = Driver(tiny(architecture), max_requests=4)
    blue = [driver.submit([5, 6], 30, seed, **BLUE) for seed in range(4)]
    driver.advance(3)
    red = [driver.submit([7, 8], 3, seed, **RED) for seed in range(2)]
    driver.advance(8)
    assert all(red) and not any(blue)
    driver.advance()
    for (result,), wanted in zip(blue, alone, strict=True):
        assert result.token_ids == wanted.token_ids and result.cached_tokens <= 2
        assert result.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_prefill_is_shared_by_weight():
    class Job:
        def __init__(self, team, weight):
            self.team, self.weight = team, weight

    queue, seconds = turns.Turns(), {"a": 0, "b": 0}
    queue.push(Job("a", 1))
    queue.push(Job("b", 3))
    for _ in range(400):
        team = queue.next_team([])
        seconds[team] += (cost := {"a": 0.7, "b": 0.1}[team])
        queue.charge_prefill(team, cost)
    assert seconds["b"] / seconds["a"] == pytest.approx(3, rel=0.1)
