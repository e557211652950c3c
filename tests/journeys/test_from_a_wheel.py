"""A new user's first hour, with the real model, from a wheel in an environment of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from statistics import fmean

import pytest

from groupmesh.demo import MODEL
from tests.support.builders import ROOT, read_lines
from tests.support.commands import wait_for
from tests.support.verl_project import write_verl_project

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
# Neither the checkout nor the tests' own settings may reach what is installed.
CLEAN = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "OMP_NUM_THREADS")}
ASK_THE_EXPORT = """
from transformers import pipeline
reply = pipeline("text-generation", "my-model")([{"role": "user", "content": %r}], max_new_tokens=24, do_sample=False)
print(reply[0]["generated_text"][-1]["content"])
"""  # noqa: E501


def run(*command, cwd, codes=(0,)):
    result = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert result.returncode in codes and "Traceback" not in result.stderr, result.stderr
    return result


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of an environment that has only the wheel and what it requires."""
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (wheel,) = folder.glob("groupmesh-*.whl")
    run("venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", wheel, cwd=folder)
    return folder / "venv/bin"


@pytest.fixture
def groupmesh(programs, tmp_path):
    return lambda *words, **options: run(programs / "groupmesh", *words, cwd=tmp_path, **options)


def test_the_demo(groupmesh, record_property):
    started = time.monotonic()
    before, after = map(float, re.findall(r"accuracy ([\d.]+)%", groupmesh("demo").stdout))
    assert after > before
    seconds = time.monotonic() - started
    record_property("figures", f"held-out accuracy {before}% -> {after}%, in {seconds:.0f} s")


def test_my_own_rows_and_reward_through_an_interrupt_to_an_export(
    groupmesh, programs, tmp_path, record_property
):
    config, directory = groupmesh("init", "mine").stdout.strip(), tmp_path / "mine/runs/first"
    metrics, started = directory / "metrics.jsonl", time.monotonic()
    with (tmp_path / "first.log").open("w") as log:
        command = [programs / "groupmesh", "train", config]
        training = subprocess.Popen(command, cwd=tmp_path, env=CLEAN, stderr=log)
    try:
        wait_for(
            lambda: training.poll() or (metrics.exists() and metrics.read_text().count("\n") >= 3),
            seconds=600,
        )
        looked = groupmesh("episodes", directory, "--step=1", "--limit=1")
        training.send_signal(signal.SIGINT)
        assert training.wait(120) == 130, (tmp_path / "first.log").read_text()
    finally:
        training.kill()
    assert json.loads(looked.stdout)["prompt"] in (tmp_path / "mine/train.csv").read_text()

    stopped = len(read_lines(metrics))
    assert f"Resuming from step {stopped}" in groupmesh("train", config).stderr
    assert [line["slot"] for line in read_lines(directory / "ledger.jsonl")] == list(range(80))
    rewards = [line["reward_mean"] for line in read_lines(metrics)]
    assert fmean(rewards[-5:]) > fmean(rewards[:5])
    groupmesh("doctor", directory)

    groupmesh("export", directory, "my-model")
    example = read_lines(directory / "eval.jsonl")[-1]["example"]
    answer = run(programs / "python", "-c", ASK_THE_EXPORT % example["prompt"], cwd=tmp_path).stdout
    assert answer.strip()
    record_property(
        "figures",
        f"resumed from step {stopped} of {len(rewards)}, mean reward of five steps "
        f"{fmean(rewards[:5]):.2f} -> {fmean(rewards[-5:]):.2f}, the export answers "
        f"{example['prompt']!r} with {answer.strip()!r}, in {time.monotonic() - started:.0f} s",
    )


def test_from_verl_with_my_files_unchanged(groupmesh, tmp_path, record_property):
    write_verl_project(tmp_path)
    imported, started = groupmesh("import-verl", "run_grpo.sh"), time.monotonic()
    *lines, total = imported.stderr.splitlines()
    for key in re.findall(r"^ +\+?([\w.]+)=", (tmp_path / "run_grpo.sh").read_text(), re.MULTILINE):
        assert sum(line.split()[1] == key for line in lines) == 1
    (tmp_path / "config.yaml").write_text(imported.stdout)
    assert MODEL in imported.stdout

    groupmesh("train", "config.yaml")
    metrics = read_lines(tmp_path / "runs/sums/grpo/metrics.jsonl")
    calls = sum(line.get("tool_calls/ok", 0) for line in metrics)
    assert len(metrics) == 3 and calls and not any(line["episodes_failed"] for line in metrics)
    assert any(line["grad_norm"] > 0 for line in metrics)
    record_property(
        "figures",
        f"keys: {total}. 3 steps with {calls:.0f} calls of the tool and a mean reward of "
        f"{fmean(line['reward_mean'] for line in metrics):.2f}, "
        f"in {time.monotonic() - started:.0f} s",
    )


def test_a_git_url_installs_the_last_commit(groupmesh, programs, tiny, tmp_path):
    source = f"git+file://{ROOT}"
    run(programs / "pip", "install", "--force-reinstall", "--no-deps", source, cwd=tmp_path)
    shown = groupmesh("demo", f"model={tiny()}", "trainer.steps=1", "eval.limit=2").stdout
    assert "After (step 1)" in shown
