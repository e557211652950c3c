"""Judged by the prompts that a scripted model received, and by the file that was written."""

import random

import pytest
from grpc.aio import AioRpcError

from groupmesh.v1.types_pb2 import Group
from groupmesh_trainer.data.from_groups import to_samples
from tests.support.builders import read_lines
from tests.support.chat_servers import scripted_chat_server
from tests.support.planners import TOOLS, Planner, plan, say, step


@pytest.fixture
def solve(worker, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)

    async def start(planner, settings=None, **dotted):
        dotted = {"rollout__max_turns": 200, "plan_execute": settings or {}} | dotted
        await worker.start(planner, tools="tools.py", rollout__agent="plan_execute", **dotted)

    async def solve(planner, settings=None, task="Do it", **dotted):
        await start(planner, settings, **dotted)
        await worker.episode(task)
        return solve.lines()[-1]

    solve.start, solve.lines = (
        start,
        lambda: read_lines(tmp_path / "run/post_task_evaluations.jsonl"),
    )
    return solve


def counts(line):
    return tuple(line["statistics"][key] for key in ("succeeded", "failed", "attempts"))


@pytest.mark.parametrize(
    ("plans", "first_action", "histories", "expected"),
    [
        pytest.param(
            [plan(step("a", "down"))],
            "replan",
            [False, True],
            (0, 2, 2),
            id="A fails, replan, A fails",
        ),
        pytest.param(
            [plan(step("a", "down")), plan(step("b", "down"))],
            "replan",
            [False, False],
            (0, 2, 2),
            id="A fails, replan, B fails",
        ),
        pytest.param(
            [plan(step("a", "fine"), step("b", "down", "y", "x"))],
            "stop",
            [False],
            (1, 1, 2),
            id="A succeeds, B fails",
        ),
        pytest.param(
            [plan(step("a", "down"))],
            "retry",
            [False, True],
            (0, 1, 2),
            id="A fails, retry, fails again",
        ),
    ],
)
async def test_who_sees_the_history_and_what_is_counted(
    solve, plans, first_action, histories, expected, record_property
):
    planner = Planner(
        plan=plans, reflect=[say(first_action, "first thought"), say("stop", "second thought")]
    )
    line = await solve(planner)
    record_property(
        "figures", f"history {planner.histories}, succeeded, failed, attempts {counts(line)}"
    )
    assert (planner.histories, counts(line), line["outcome"]) == (histories, expected, "stopped")
    assert not planner.asked["evaluate"] and line["evaluation"] == "Reviewed."
    assert (
        f"{expected[0]} succeeded, {expected[1]} failed, not scored" in planner.asked["review"][0]
    )
    assert ("first thought" in planner.asked["reflect"][-1]) == histories[-1]
    assert line["steps"][-1]["reflection"]["analysis"] == (
        "second thought" if histories[1:] else "first thought"
    )
    assert [s["id"] for s in line["steps"]] == ["s1", "s2"][: sum(expected[:2])]


@pytest.mark.parametrize(
    ("text", "attempts", "plans"), [("down", 2, 1), ("busy", 4, 1), ("bad", 4, 3)]
)
async def test_a_model_that_always_says_retry_ends_in_bounded_calls(
    solve, text, attempts, plans, record_property
):
    planner = Planner(plan=[plan(step("a", text))], reflect=[say("retry")])
    line = await solve(planner, {"retries": 3})
    record_property("figures", f"{line['model_calls']} model calls")
    assert (counts(line)[2], len(planner.asked["plan"])) == (attempts, plans)
    assert line["model_calls"] == plans + attempts + 1


async def test_steps_run_together_use_outputs_and_recover_with_another_tool(solve):
    number = {"id": "n", "tool": "double", "parameters": {"number": "${v}"}}
    steps = [number, step("a", "meet", "p"), step("b", "meet", "q"), step("a", "bad ${p}", "v")]
    planner = Planner(
        plan=[plan(*steps)], reflect=[say("retry", tool="b", parameters={"text": "21"})]
    )
    line = await solve(planner)
    assert (line["outcome"], line["answer"], counts(line)) == ("completed", "done", (4, 0, 5))
    assert (
        "cannot take bad meet" in planner.asked["reflect"][0]
        and "- b: Tool B." in planner.asked["reflect"][0]
    )
    assert line["steps"][-1]["attempts"] == [
        {"tool": "double", "parameters": {"number": 21}, "output": "42"}
    ]


async def test_a_low_score_brings_a_reflection_and_another_round(solve):
    scores = [{"answer": "no", "score": 0.2}, {"answer": "潮", "score": 0.9}]
    planner = Planner(plan=[plan(step("a", "潮汐")), plan(step("b", "${s1}!"))], evaluate=scores)
    line = await solve(planner, task="何时涨潮")
    assert "Try harder." in planner.asked["plan"][1] and ": 潮汐!" in planner.asked["review"][0]
    assert [(r["total"], r["score"]) for r in line["statistics"]["rounds"]] == [(1, 0.2), (1, 0.9)]
    assert (line["task"], line["answer"]) == ("何时涨潮", "潮")


async def test_invalid_plans_go_back_with_the_reason_a_bounded_number_of_times(solve):
    cycle = plan(step("a", "", "x", "y"), step("a", "", "y", "x"))
    planner = Planner(plan=['{"steps": [', plan(step("c", "")), cycle, plan(step("a", "${z}"))])
    line = await solve(planner, {"plan_attempts": 5})
    reasons = ("breaks off", "unknown tool 'c'", "cycle", "depends on 'z'")
    assert all(
        reason in asked for reason, asked in zip(reasons, planner.asked["plan"][1:], strict=True)
    )
    assert (line["outcome"], counts(line)) == ("no_plan", (0, 0, 0))


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({"seconds": 1}, "hang", "time"),
        ({"tokens": 1}, "bad", "tokens"),
        ({"replans": 0}, "bad", "replans"),
        ({}, "", "rounds"),
    ],
)
async def test_each_budget_ends_the_task(solve, settings, text, reason):
    planner = Planner(
        plan=[plan(step("a", text))], reflect=[say("replan")], evaluate=[{"answer": "", "score": 0}]
    )
    line = await solve(planner, settings)
    assert (line["outcome"], line["reason"], line["evaluation"]) == (
        "out_of_budget",
        f"no {reason} left",
        "Reviewed.",
    )


@pytest.mark.parametrize("turns", [1, 2, 5])
async def test_the_review_needs_no_turn(solve, turns):
    planner = Planner(plan=[plan(step("a", "bad"))], reflect=[say("replan")])
    line = await solve(planner, rollout__max_turns=turns)
    assert (line["reason"], line["evaluation"]) == ("no turns left", "Reviewed.")
    assert line["model_calls"] == turns + 1


async def test_a_task_that_ends_in_an_error_is_reviewed_too(solve):
    async with scripted_chat_server(Planner(plan=[401])) as server:
        with pytest.raises(AioRpcError, match="401"):
            await solve([], engine__kind="openai", engine__urls=server.url)
    assert [(line["outcome"], line["evaluation"]) for line in solve.lines()] == [
        ("error", "Reviewed.")
    ]


async def test_the_history_rule_can_be_narrowed_to_one_kind_of_error(solve):
    plans = [plan(step("a", text)) for text in ("down", "bad", "bad too")]
    await solve(planner := Planner(plan=plans, reflect=[say("replan")]), {"history": "same_kind"})
    assert planner.histories == [False, False, True]


async def test_a_long_history_keeps_this_tools_failures_whole(solve):
    error = "bad " + "e" * 300
    steps = plan(step("b", "o" * 500, "x"), step("a", error, "y", "x"))
    planner = Planner(plan=[steps], reflect=[say("retry", parameters={"text": "bad"}), say("stop")])
    await solve(planner, {"history_tokens": 900}, rollout__response_length=2000)
    history = planner.asked["reflect"][1]
    assert f"cannot take {error}" in history and "o" * 100 not in history and "left out" in history


async def test_first_reflections_are_cached_across_tasks_and_never_trained_on(solve, worker):
    planner = Planner(plan=[plan(step("a", "bad"))], reflect=[say("retry")])
    await solve.start(planner, {"cached_reflections": 4, "replans": 0})
    first, second = await worker.episode(), await worker.episode()
    assert planner.histories == [False, True, True]
    assert [
        event.step_reflected.cached for event in second.events if event.HasField("step_reflected")
    ] == [True, False]
    first.reward.value, second.reward.value = 1, 0
    (samples,) = to_samples([Group(trajectories=[first, second])], worker.config)
    assert [len(sample.branches) for sample in samples] == [3, 2]


async def test_with_a_chat_server_schemas_are_used_and_a_failed_review_keeps_the_statistics(solve):
    planner = Planner(plan=[plan(step("a", "fine"))], review=[401])

    def answer(body):
        return 400 if "response_format" in body and planner.asked["plan"] else planner(body)

    async with scripted_chat_server(answer) as server:
        line = await solve([], engine__kind="openai", engine__urls=server.url)
    assert ["response_format" in body for body in server.bodies] == [True, True, False, False]
    assert (counts(line), line["evaluation"]) == ((1, 0, 1), None) and "401" in line[
        "evaluation_error"
    ]


async def test_a_hundred_random_tasks_at_once_leave_whole_lines_that_count_what_ran(
    solve, worker, tmp_path, record_property
):
    chance = random.Random(0)

    def any_plan(_):
        names = "uvwxyz"[: chance.randint(1, 6)]
        texts = ["好", "好", "好", "好", "好", "bad", "down", "busy"]
        needs = [chance.sample(names[:n], chance.randint(0, n)) for n in range(len(names))]
        return plan(
            *(
                step(chance.choice("ab"), chance.choice(texts), *each)
                for each in zip(names, needs, strict=True)
            )
        )

    def any_action(_):
        return chance.choice(
            [say("retry"), say("retry", parameters={"text": "好"}), say("replan"), say("stop"), "?"]
        )

    await solve.start(
        Planner(
            plan=any_plan,
            reflect=any_action,
            evaluate=lambda _: {"answer": "", "score": chance.random()},
        )
    )
    episodes = await worker.episodes("任务", seeds=range(100))
    lines, calls = solve.lines(), (tmp_path / "calls.txt").read_text().split()
    record_property("figures", f"{len(lines)} lines, {len(calls)} tool calls")
    assert len(lines) == 100 and not any(episode.reward.error for episode in episodes)
    succeeded, _, attempts = map(sum, zip(*map(counts, lines), strict=True))
    assert (succeeded, attempts) == (calls.count("好"), len(calls))
    for line in lines:
        status = {s["id"]: s["status"] for s in line["steps"]}
        assert sum(r["failed"] for r in line["statistics"]["rounds"]) == list(
            status.values()
        ).count("failed")
        for ran in (s for s in line["steps"] if s["attempts"]):
            assert all(status[needed] == "succeeded" for needed in ran["dependencies"])
            assert ran["status"] == "succeeded" or ran["reflection"]["analysis"]


@pytest.mark.parametrize("reflection", [say("stop"), say("replan", tool="b"), "No JSON"])
async def test_a_transient_error_is_retried_whatever_the_reflection_says(solve, reflection):
    planner = Planner(
        plan=[plan(step("a", "busy"))], reflect=[reflection], review=["All went well"]
    )
    line = await solve(planner, {"replans": 0, "history": "never"})
    assert [attempt["tool"] for attempt in line["steps"][0]["attempts"]] == ["a"] * 3
    assert planner.histories == [False] * 3
    assert line["verdict"].startswith("The task was not completed (")
    assert line["verdict"].endswith("0 of 1 steps succeeded, and 1 failed.")
    assert line["verdict"] in planner.asked["review"][0]


@pytest.mark.parametrize("kind", ["plan", "reflect", "evaluate"])
async def test_a_reply_that_is_cut_off_is_reported(solve, kind):
    first = plan(step("a", "bad" if kind == "reflect" else "fine"))
    planner = Planner(**{"plan": [first], kind: ['{"analysis": "' + "x" * 200]})
    line = await solve(planner, {"plan_attempts": 1, "replans": 0}, rollout__turn_length=150)
    assert line["cut_off_replies"] == 1 and "cut off" in line["key_events"][0]


async def test_replies_are_bound_to_the_tools_own_names_and_parameters(solve, worker):
    def number(value):
        return {"id": "y", "tool": "double", "parameters": {"number": value}}

    retry = {"analysis": "", "suggested_action": "retry", "tool": "b", "parameters": {"text": "4"}}
    for steps, reflection, is_allowed in [
        ([step("a", "bad"), number("${x}")], retry, True),
        ([number(2)], retry, True),
        ([number("two")], retry, False),
        ([step("c", "fine")], retry, False),
        ([step("double", "fine")], retry, False),
        ([step("a", "bad")], retry | {"parameters": {"txt": "4"}}, False),
    ]:
        await solve.start(Planner(plan=[plan(*steps)], reflect=[reflection]))
        worker.model.constrained = True
        episode = await worker.episode()
        assert episode.response == "done" if is_allowed else "grammar" in episode.reward.error
        await worker.close()


async def test_a_tool_whose_schema_cannot_be_enforced_is_bound_by_its_names(
    solve, worker, tmp_path
):
    (tmp_path / "tools.py").write_text(
        "import enum\nUnit = enum.Enum('Unit', {'c': 'c'})\n"
        "def a(tags: set[int], unit: Unit):\n    return 'ok'\n"
    )
    given = {"id": "x", "tool": "a", "parameters": {"tags": [1], "unit": "c"}}
    await solve.start(Planner(plan=[plan(given)]))
    worker.model.constrained = True
    episode = await worker.episode()
    assert episode.response == "done" and '"tags"' in episode.grammars[0]
