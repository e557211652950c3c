"""Signals, crashes and neighbours."""

import signal

import pytest

from groupmesh.runs.checkpoints import latest_checkpoint
from tests.support.commands import Project, alive, wait_for

ENDLESS = ("trainer.steps=100000", "trainer.checkpoint_every=3")
DYING = """
import os
if "RANK" in os.environ:
    print("last words", flush=True)
    os._exit(9)
"""
# From the third step on, the kernel takes an adapter's file but not the optimizer's.
FILLING = """
import itertools, resource, time
from groupmesh_trainer.algorithms import register_advantage
steps = itertools.count(1)

@register_advantage("filling")
def filling(rewards, groups):
    if next(steps) == 3:
        time.sleep(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return rewards
"""


@pytest.fixture
def start():
    started = []

    def start(project, *overrides):
        started.append(project.start(*overrides))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def assert_gone(processes):
    assert len(processes) >= 10
    wait_for(lambda: not any(map(alive, processes)), seconds=30)


def only(processes, module):
    (found,) = [p for p in processes if alive(p) and p.cmdline()[2:4] == ["-m", module]]
    return found


@pytest.mark.runs
def test_any_way_of_stopping_leaves_nothing_behind_and_resumes(tiny, tmp_path, start):
    project, reached = Project(tmp_path, tiny()), 0

    def run_on(*overrides):
        process = start(project, *ENDLESS, *overrides)
        return process, project.wait_for_step(process, reached + 5)

    process, children = run_on()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and "Traceback" not in project.stderr
    assert_gone(children)
    reached = len(project.lines("metrics"))
    assert list(project.run.glob(f"checkpoints/{reached}-*/manifest.json"))

    process, children = run_on()
    assert f"Resuming from step {reached}" in project.stderr
    process.kill()
    assert_gone(children)
    reached = len(project.lines("metrics"))

    process, children = run_on("recovery.restarts=0")
    only(children, "groupmesh_services.engine").kill()
    assert process.wait() == 1
    assert "the engine service died (signal 9)" in project.stderr
    assert "listening on" in project.stderr
    assert_gone(children)

    ledger, steps = project.lines("ledger"), len(project.lines("metrics")) + 2
    project.train(f"trainer.steps={steps}")
    project.assert_accounted(steps)
    resumed = project.lines("ledger")[: len(ledger)]
    assert [line["prompt_id"] for line in resumed] == [line["prompt_id"] for line in ledger]


@pytest.mark.runs
def test_two_runs_coexist_on_loopback_and_a_second_on_one_directory_is_refused(
    tiny, tmp_path, start
):
    first, second = Project(tmp_path / "a", tiny()), Project(tmp_path / "b", tiny())
    endless, short = start(first, *ENDLESS, "trainer.processes=2"), start(second)
    children = first.wait_for_step(endless, 1)
    listening = [c for child in children for c in child.net_connections() if c.status == "LISTEN"]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
    assert "another run is using" in first.train(code=2).stderr
    assert short.wait() == 0
    second.assert_accounted(3)
    endless.terminate()
    assert endless.wait() == 130
    assert_gone(children)
    steps = len(first.lines("metrics"))
    first.assert_accounted(steps)
    assert list(first.run.glob(f"checkpoints/{steps}-*/manifest.json"))


@pytest.mark.long
def test_a_trainer_that_keeps_dying_ends_the_run_with_its_log(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(DYING)
    project = Project(tmp_path, tiny(), algorithm={"plugins": "mine.py"}, recovery__restarts=1)
    errors = project.train(code=1).stderr
    assert "the trainer died again and again" in errors and "last words" in errors


@pytest.mark.long
def test_a_full_disk_is_named_and_the_last_checkpoint_resumes(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(FILLING)
    project = Project(tmp_path, tiny(), algorithm={"plugins": "mine.py", "advantage": "filling"})
    errors = project.train("trainer.steps=9", "trainer.checkpoint_every=1", code=1).stderr
    assert "is full. The last checkpoint is intact" in errors and "Traceback" not in errors
    assert latest_checkpoint(project.run / "checkpoints").step == 2
    assert not list(project.run.glob("checkpoints/3-*"))
