import shutil

import pytest

from tests.looking.browser.conftest import made_run

pytestmark = pytest.mark.long


def hover(page, title, step):
    plot = page.chart(title)
    x = plot.evaluate("(p, s) => p._fullLayout.xaxis._offset + p._fullLayout.xaxis.d2p(s)", step)
    box = plot.bounding_box()
    page.mouse.move(box["x"] + x, box["y"] + 60, steps=2)


def test_a_reading_is_its_own_steps_value_and_spikes_show(browse, expect, tmp_path):
    rewards = [100 if step == 1234 else step % 2 for step in range(1, 20_001)]
    made_run(tmp_path / "a", rewards[:2000])
    made_run(tmp_path / "b", rewards)
    page = browse(tmp_path)
    for run, last in (("a", 2000), ("b", 20_000)):
        page.choose(run)
        expect(page.reading("Reward")).to_have_text(f"step {last}: 0")
        expect(page.chart("Reward").locator(".ytick").last).to_have_text("100")
        for wanted in (300, 1234, 1800):
            hover(page, "Reward", wanted)
            page.wait_for_timeout(200)
            step, value = page.reading("Reward").inner_text().split("step ")[1].split(": ")
            assert abs(int(step) - wanted) < last / 100 and float(value) == rewards[int(step) - 1]
    hover(page, "Reward", 1000)
    page.mouse.down()
    hover(page, "Reward", 2500)
    page.mouse.up()
    expect(page.locator("#legend")).to_contain_text("Show all steps")
    page.goto(f"{page.home}?run=b&from=1230&to=1236")
    for key in ("Home", *["ArrowRight"] * 4):
        page.chart("Reward").press(key)
    expect(page.reading("Reward")).to_have_text("step 1234: 100")
    page.keyboard.press("Enter")
    expect(page.locator("#step")).to_have_value("1234")
    expect(page.locator("#task")).to_have_text("These episodes are not kept.")


@pytest.mark.parametrize("rewards", [[1000.3, 1002.1, 1003.6], [-0.004, -0.003, -0.001]])
def test_a_narrow_range_fills_the_chart(browse, expect, tmp_path, rewards):
    made_run(tmp_path / "a", rewards)
    page = browse(tmp_path)
    expect(page.reading("Reward")).to_have_text(f"step 3: {rewards[-1]}")
    assert page.chart("Reward").locator(".js-line").bounding_box()["height"] > 80
    labels = page.chart("Reward").locator(".ytick").all_text_contents()
    assert len(set(labels)) == len(labels) > 1


def test_runs_are_compared_in_colours_that_stay(browse, expect, tmp_path):
    for n in range(10):
        made_run(tmp_path / f"r{n}", [0, n / 10], trainer__learning_rate=(1 + n % 2) / 1000)
    page = browse(tmp_path)
    for n in range(1, 10):
        page.get_by_label(f"Compare r{n}").check()
        expect(page.locator("#legend .dot")).to_have_count(n + 1)
    expect(page.reading("Reward")).to_contain_text("r0step 2: 0r1step 2: 0.1")
    expect(page.locator("#differences tbody")).to_contain_text("trainer.learning_rate0.0010.002")
    expect(page.locator("#differences tbody tr")).to_have_count(1)

    def colours():
        return page.locator("#legend .dot").evaluate_all("all => all.map(dot => dot.style.color)")

    assert len(set(before := colours())) == 10
    page.shoot("compared")
    made_run(tmp_path / "a-new-one", [1])
    expect(page.locator("#runs li")).to_have_count(11)
    page.get_by_label("Compare r1").uncheck()
    page.reload()
    expect(page.locator("#legend .dot")).to_have_count(9)
    assert colours() == [before[0], *before[2:]]


def test_nothing_old_stays_under_a_new_label(browse, expect, tmp_path):
    made_run(tmp_path / "a", [0.5, 0.75, None])
    made_run(tmp_path / "b", [0.5]).description.write_text("{")
    page = browse(tmp_path)
    expect(page.reading("Reward")).to_have_text("step 3: none")
    page.choose("b")
    expect(page.get_by_role("alert")).to_contain_text("run.json cannot be read")
    expect(page.locator("#runs li").last).to_contain_text("damaged")
    expect(page.locator("figure")).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("alert")).to_be_hidden()
    shutil.rmtree(tmp_path / "a")
    made_run(tmp_path / "a", [0.1, 0.2, 0.3, 0.4])
    expect(page.reading("Reward")).to_have_text("step 4: 0.4")
    assert page.chart("Reward").evaluate("plot => plot.data[0].y") == [0.1, 0.2, 0.3, 0.4]
    assert page.request.get(page.home.rsplit("/", 2)[0] + "/wrong/runs").status == 404
    page.server.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.choose("b")
    expect(page.locator("figure")).to_have_count(0)
