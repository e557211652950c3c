"""The page in a real browser. `make check-ui` installs one, and runs these."""

import json
import os
import shutil
import subprocess

import pytest

from groupmesh.runs.directory import RunDescription, RunDirectory
from tests.support.builders import make_config, write_lines
from tests.support.commands import GROUPMESH


def made_run(root, rewards, **dotted):
    """Writes a run that has only its description and a reward for each step."""
    root.mkdir(parents=True, exist_ok=True)
    config = make_config(trainer__steps=len(rewards), **dotted)
    (directory := RunDirectory(root)).write(RunDescription(config, "rows"))
    write_lines(
        directory.metrics, [{"step": n, "reward_mean": r} for n, r in enumerate(rewards, 1)]
    )
    return directory


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def browse(tmp_path, record_property):
    """Serves `groupmesh ui ARGUMENT...`, and returns a page that shows it."""
    from playwright.sync_api import sync_playwright

    servers, errors, strays = [], [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def visit(*arguments, **variables):
            command, environment = [*GROUPMESH, "ui", *arguments], os.environ | variables
            servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            page.server, page.home = servers[-1], servers[-1].stdout.readline().decode().strip()
            page.on("pageerror", errors.append)
            page.on("request", lambda r: r.url.startswith(page.home) or strays.append(r.url))
            page.shoot = lambda name: page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
            page.chart = lambda title: page.get_by_role("img", name=title, exact=True)
            page.reading = lambda title: page.chart(title).locator("+ .readings")
            page.tab = lambda title: page.locator("#tabs").get_by_text(title).click()
            page.choose = lambda run: page.locator("#runs").get_by_text(run, exact=True).click()
            page.goto(page.home)
            return page

        yield visit
    for server in servers:
        server.kill()
        server.communicate()
    assert not errors and not strays, json.dumps([*map(str, errors), *strays])
    record_property("figures", f"screenshots in {tmp_path}")
