"""The real `tinker` SDK and the cookbook's own recipes, against `groupmesh up`."""

import json
import os
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

from groupmesh.demo import MODEL
from tests.shared_mesh.conftest import started
from tests.support.builders import ROOT, read_lines, write_lines
from tests.support.commands import Project, groupmesh

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]
PYTHON, HERE = ROOT / ".venv-tinker/bin/python", Path(__file__).parent


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    with started(tmp_path_factory.mktemp("mesh"), tiny(), "--team=red", "--port=0") as mesh:
        yield mesh


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with started(tmp_path_factory.mktemp("mesh"), MODEL, "--team=red", "--port=0") as mesh:
        yield mesh


def client(mesh, *command):
    """Runs a program to its end, and kills each service that it names. Returns its last line."""
    key = f"tml-{mesh.token('red.member')}"
    variables = {"TINKER_BASE_URL": mesh.tinker_url, "TINKER_API_KEY": key, "TINKER_TELEMETRY": "0"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [PYTHON, *map(str, command)], env=os.environ | variables, **options
    ) as process:
        try:
            line = ""
            for line in process.stdout:
                if line.startswith("groupmesh_"):
                    mesh.find(f"-m {line.strip()} ").kill()
                    print(file=process.stdin, flush=True)
            assert process.wait() == 0
        finally:
            process.kill()
    return line


def test_the_sdk_trains_samples_and_saves_and_its_states_export_and_start_runs(small, tmp_path):
    run = json.loads(client(small, HERE / "with_sdk.py", "verbs", small.model))["run"]
    small.command("red.member", "runs", "download", run, tmp_path / "run")
    groupmesh("export", f"{tmp_path / 'run'}@4", tmp_path / "model")
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")] + ["lm_head"]
    project = Project(
        tmp_path / "project", small.model, start_from=f"{run}@4", trainer__lora={"targets": targets}
    )
    small.command("red.member", "runs", "submit", project.config, "--name=next")
    small.command("red.member", "runs", "watch", "next")
    assert small.client("red").get("next").metrics["logprob_gap"] < 1e-4
    usage = small.client("red").usage()
    assert min(usage.trainer_tokens, usage.trainer_milliseconds, usage.stored_bytes) > 0
    assert {"ForwardBackward", "OptimStep"} <= {span.name for _, span in small.spans.spans}


@pytest.mark.parametrize("case", ["refusals", "crashes"])
def test_the_sdk_hears_clearly_of(small, case):
    client(small, HERE / "with_sdk.py", case, small.model)


def recipe(mesh, folder, name, **settings):
    given = {
        "model_name": MODEL,
        "renderer_name": "role_colon",
        "log_path": folder / "logs",
    } | settings
    client(
        mesh, "-m", f"tinker_cookbook.recipes.{name}.train", *(f"{k}={v}" for k, v in given.items())
    )
    return read_lines(folder / "logs/metrics.jsonl")


def ends(lines, key, count):
    values = [line[key] for line in lines if key in line]
    return fmean(values[:count]), fmean(values[-count:])


def turns(number, answer):
    asked = {"role": "user", "content": f"What follows {number}?"}
    return [asked, {"role": "assistant", "content": answer}]


def test_the_supervised_recipes_loss_falls(real, tmp_path, record_property):
    rows = [{"messages": turns(n, f"After {n} comes {n + 1}.")} for n in range(64)]
    given = {"batch_size": 8, "learning_rate": 1e-3, "save_every": 4}
    lines = recipe(
        real, tmp_path, "chat_sl", dataset=write_lines(tmp_path / "a.jsonl", rows), **given
    )
    first, last = ends(lines, "train_mean_nll", 1)
    record_property("figures", f"loss {first:.2f} to {last:.2f} in {len(lines)} steps")
    assert last < 0.5 * first


def test_the_rl_recipes_reward_rises(real, tmp_path, record_property):
    given = {"groups_per_batch": 8, "group_size": 8, "learning_rate": 2e-4, "max_steps": 10}
    lines = recipe(
        real, tmp_path, "math_rl", env="arithmetic", loss_fn="importance_sampling", **given
    )
    first, last = ends(lines, "env/all/reward/total", 3)
    record_property(
        "figures", f"reward {first:.2f} to {last:.2f}, as means of 3 of {len(lines)} steps"
    )
    assert last > first + 0.05
    assert abs(ends(lines, "optim/kl_sample_train_v1", 3)[1]) < 1e-3


def test_the_multi_turn_recipe_trains(real, tmp_path, record_property):
    given = {"batch_size": 2, "group_size": 2, "max_tokens": 8, "eval_every": 0, "max_steps": 1}
    lines = recipe(real, tmp_path, "multiplayer_rl.guess_number", **given)
    lines = [line for line in lines if "env/all/turns_per_episode" in line]
    turns = lines[-1]["env/all/turns_per_episode"]
    record_property("figures", f"{len(lines)} steps, {turns} turns an episode")
    assert turns > 1 and abs(lines[-1]["optim/kl_sample_train_v1"]) < 1e-3


def test_the_dpo_recipes_loss_falls(real, tmp_path, record_property):
    def pair(number):
        (asked, good), (_, bad) = turns(number, f"It is {number + 1}."), turns(number, "No idea.")
        comparison = {"prompt_conversation": [asked], "completion_A": [good], "completion_B": [bad]}
        return {"comparison": comparison, "label": "A"}

    pairs = write_lines(tmp_path / "pairs.jsonl", map(pair, range(24)))
    client(real, HERE / "with_dpo.py", MODEL, pairs, tmp_path / "logs")
    first, last = ends(read_lines(tmp_path / "logs/metrics.jsonl"), "dpo_loss", 1)
    record_property("figures", f"loss {first:.2f} to {last:.2f}")
    assert first == pytest.approx(0.693, abs=0.01) and last < 0.5 * first
