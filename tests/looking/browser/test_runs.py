import json
import shutil

import pytest

from tests.support.builders import write_lines
from tests.support.commands import Project
from tests.support.models import make_model
from tests.support.pictured import pictured_project

pytestmark = pytest.mark.long
TERMS = """
def lower(solution_str, **_):
    return sum(c.isascii() and c.islower() for c in solution_str) / 12
def short(solution_str, **_):
    return 1 / (1 + len(solution_str))
"""


def test_duckdb_reads_the_episodes(healthy):
    import duckdb

    query = f"select avg(reward) from '{healthy.run}/episodes/*.parquet' where step = 6"
    assert duckdb.sql(query).fetchall()[0][0] == pytest.approx(
        healthy.lines("metrics")[-1]["reward_mean"]
    )


def test_episodes_are_text_and_the_view_is_in_the_address(healthy, browse, expect, tmp_path):
    copy = shutil.copytree(healthy.run, tmp_path / "runs/b")
    shutil.copytree(healthy.run, tmp_path / "runs/a")
    page = browse(tmp_path / "runs")
    page.choose("b")
    page.tab("Episodes")
    expect(page.locator("article")).to_have_count(8)
    expect(page.locator("article .masked").last).to_contain_text("<img src=x onerror=")
    expect(page.locator("article .event").first).to_contain_text("(ok): 42")
    assert page.locator("article").first.locator("pre > .trained").count() == 2
    assert "\x1b" not in page.content() and not page.locator("img").count()
    page.locator("#step").fill("2")
    page.locator("#step").press("Enter")
    expect(page.locator("#group")).to_have_value("4")
    page.locator("#group").select_option("6")
    page.reload()
    expect(page.locator("#group")).to_have_value("6")
    assert page.title() == "b · groupmesh"
    page.go_back()
    expect(page.locator("#group")).to_have_value("4")
    page.shoot("episodes")

    described = json.loads((copy / "run.json").read_text())
    described["config"]["model"] = str(tmp_path / "gone")
    (copy / "run.json").write_text(json.dumps(described))
    page.reload()
    roles = page.locator("article").first.locator(".role")
    expect(roles).to_have_text(["assistant", "tool", "assistant"])

    shutil.rmtree(copy / "episodes")
    write_lines(copy / "metrics.jsonl", [{"step": 1}, {"step": 2}])
    expect(page.locator("#task")).to_have_text("These episodes are not kept.")
    expect(page.locator("article")).to_have_count(0)


def test_a_live_run_keeps_what_is_read_and_says_that_it_was_killed(browse, expect, tiny, tmp_path):
    live = Project(tmp_path / "live", tiny())
    text = "مرحبا بالعالم!\r\n" + "A line\r\n" * 25
    write_lines(live.folder / "train.jsonl", [{"prompt": f"{text}{n}"} for n in range(8)])
    training = live.start("trainer.steps=100000")
    try:
        live.wait_for_step(training, 1)
        page = browse(tmp_path)
        expect(page.locator("#state")).to_have_text("running")
        expect(page.locator("#live")).to_contain_text("up · ")
        for name, scheme, width in (("dark", "dark", 1400), ("narrow", "light", 390)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_timeout(1000)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.shoot(name)
        page.set_viewport_size({"width": 1400, "height": 900})
        page.tab("Episodes")
        prompt = page.locator("#task pre")
        expect(prompt).to_have_css("direction", "rtl")
        assert "\ufffd" not in prompt.inner_text() and prompt.bounding_box()["height"] < 300
        page.locator("#task").get_by_text("Show all").click()
        page.locator("article summary").first.click()
        read = page.locator("#episodes").inner_text()
        expect(page.locator("#progress")).not_to_have_text(page.locator("#progress").inner_text())
        assert page.locator("#episodes").inner_text() == read
        assert prompt.bounding_box()["height"] > 400
        page.shoot("live")
    finally:
        training.kill()
        training.wait()
    expect(page.locator("#state")).to_have_text("stopped")
    expect(page.locator("#about")).to_contain_text("was killed")


def test_a_scorer_that_gives_nothing_and_one_that_fails(browse, expect, tiny, tmp_path):
    for name, body, code in (("zero", "return 0", 0), ("fails", "raise KeyError('oops')", 1)):
        project = Project(tmp_path / name, tiny())
        (project.folder / "reward.py").write_text(f"def compute_score(solution_str, **_): {body}")
        project.train(code=code)
    page = browse(tmp_path)
    expect(page.locator("#state")).to_have_text("failed")
    expect(page.locator("#about")).to_contain_text("KeyError: 'oops'")
    page.choose("zero/run")
    expect(page.locator("#problems p")).to_contain_text(["Even the reference answers"])
    assert "Fine" not in page.locator("#findings").inner_text().partition("Are answers")[0]
    assert "group_size" not in page.locator("main").inner_text()
    page.shoot("zero")
    page.get_by_text("See an episode").click()
    expect(page.locator("article[aria-current] .reward")).to_have_text("0")


def test_terms_sets_changes_branches_and_what_was_won(browse, expect, tiny, tmp_path):
    terms = ["reward.py:lower", "reward.py:short"]
    project = Project(tmp_path, tiny(), reward=terms, eval={"every": 4, "pass_reward": 0.4})
    (tmp_path / "reward.py").write_text(TERMS)
    project.train("trainer.steps=8")
    project.train("trainer.steps=1", "start_from=run", "output_dir=second")
    project.train("trainer.steps=10", "rollout.response_length=7")
    page = browse(tmp_path)
    expect(page.locator("#marks")).to_contain_text("After step 8: rollout.response_length")
    expect(page.locator("#marks")).to_contain_text("After step 8: second branched off")
    expect(page.chart("Reward").locator(".shapelayer path")).to_have_count(2)
    for title in ("Reward: lower", "Reward: short", "Reward on even"):
        expect(page.reading(title)).to_contain_text("step ")
    expect(page.chart("Held-out accuracy: odd").locator(".trace")).to_have_count(2)
    page.shoot("curves")

    page.chart("Held-out accuracy: odd").click()
    expect(page.locator("#evaluation")).to_be_in_viewport()
    expect(page.locator("#group option")).to_have_count(6)
    page.get_by_text("Follow this prompt").click()
    expect(page.locator("#visits tbody tr")).to_have_count(len(project.lines("eval")))

    page.tab("Won and lost")
    page.locator("#after").select_option(index=2)
    first, _, third, *_ = project.lines("eval")
    expect(page.locator("#changed")).to_contain_text(
        f"from {first['accuracy']:.1%} to {third['accuracy']:.1%} on 12 prompts"
    )
    page.shoot("won")

    page.tab("Search")
    page.get_by_label("Text").fill("say 11")
    page.keyboard.press("Enter")
    drawn = [line for line in project.lines("ledger") if line["prompt_id"] == "11"]
    expect(page.locator("#found tbody tr")).to_have_count(8 * len(drawn))
    page.shoot("search")
    for _ in range(7):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("article[aria-current]")).to_be_visible()
    page.get_by_text("Follow this prompt").press("Enter")
    expect(page.locator("#visits tbody a")).to_have_text([f"step {d['step']}" for d in drawn])
    page.shoot("prompt")
    page.choose("second")
    expect(page.locator("#about")).to_have_text("Branched from run at step 8")


def test_supervised_and_distillation_runs(browse, expect, tiny, tmp_path):
    Project(tmp_path / "sft", tiny(), algorithm__preset="sft").train()
    teacher = make_model(tmp_path / "teacher", "qwen3", initializer_range=0.3)
    teaching = {"model": str(teacher), "add_reward": False}
    Project(tmp_path / "distill", tiny(), algorithm__preset="distill", teacher=teaching).train()
    page = browse(tmp_path)
    for run, curve, heading in (
        ("distill", "KL from the teacher", "KL "),
        ("sft", "Loss", "Target"),
    ):
        page.choose(f"{run}/run")
        expect(page.locator("figcaption").first).to_have_text(curve)
        expect(page.chart("Reward")).to_have_count(0)
        page.shoot(run)
        page.tab("Episodes")
        expect(page.locator("article .reward").first).to_contain_text(heading)
        assert bool(page.locator("article .disputed").count()) == (run == "distill")
        page.shoot(f"{run}-episodes")


def test_a_groups_pictures_are_shown(browse, expect, tiny_vision, tmp_path):
    project = pictured_project(tmp_path, tiny_vision("qwen2_vl"))
    project.train("trainer.steps=1")
    slots = {line["prompt_id"]: str(line["slot"]) for line in project.lines("ledger")}
    (page := browse(project.run)).tab("Episodes")
    for row, where, count in (
        ("several", "#task", 2),
        ("video", "#task", 4),
        ("tool", "article", 8),
    ):
        page.locator("#group").select_option(slots[row])
        expect(page.locator(f"{where} img:visible")).to_have_count(count)
        assert page.locator(f"{where} img").first.evaluate("image => image.naturalWidth")
