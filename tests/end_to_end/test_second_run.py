"""Changing a run, branching from it, and evaluating, comparing and chatting with its steps."""

import json
import os
import pty
import shutil
import signal
import subprocess

import pytest
from transformers import AutoTokenizer

from groupmesh.formats.terminal import printable
from groupmesh.runs.checkpoints import checkpoint_steps
from groupmesh.runs.episodes import read_step
from groupmesh.ui.overview import Overviews
from groupmesh.ui.sources import Folders
from tests.support.builders import read_lines, write_lines
from tests.support.commands import GROUPMESH, Project, groupmesh, wait_for
from tests.support.models import save_adapter

pytestmark = pytest.mark.runs
# Evaluation is told the step, so this one peaks at step 2, where it alone passes `Say 1`.
PEAKED = """
def peaked(completions, prompts, trainer_state, **row):
    step = trainer_state.global_step
    right = {0: ["Say 0"], 2: ["Say 1", "Say 2"]}.get(step, [])
    return [float(p in right) + len(c) / 1000 for p, c in zip(prompts, completions)]
"""


def test_a_change_after_a_crash_trains_nothing_that_was_sampled_before_it(tiny, tmp_path):
    project = Project(tmp_path, tiny(), trainer__steps=1000, trainer__checkpoint_every=1000)
    project.train("trainer.steps=2")
    with project.start() as process:
        project.wait_for_step(process, 6)
        process.kill()
    rows = [{"id": f"new {n}", "prompt": f"New {n}"} for n in range(8)]
    write_lines(tmp_path / "train.jsonl", rows)
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str):\n    return 5 + sum(map(ord, solution_str)) % 2"
    )
    changes = ["rollout.group_size=3", "rollout.response_length=5", "rollout.temperature=0.7"]
    changes += ["trainer.learning_rate=0.001", "algorithm.kl_coef=0.1", "trainer.steps=4"]
    assert "From step 3 on: " in project.train(*changes).stderr

    project.assert_accounted(4)
    trained = sorted(line["prompt_id"] for line in project.lines("ledger")[8:])
    assert trained == [row["id"] for row in rows]
    for line in project.lines("metrics")[2:]:
        assert line["length_max"] <= 5 <= line["reward_mean"] and line["logprob_gap"] < 1e-4
        assert line["learning_rate"] == 0.001 and line["kl_loss"] > 0
        assert len(read_step(project.run / "episodes", line["step"])) == 12
    (change,) = project.lines("changes")
    assert change["step"] == 2 and change["changed"]["rollout.group_size"] == {"from": 8, "to": 3}
    (mark,) = Overviews(Folders([project.run])).run("run")["marks"]
    assert mark["step"] == 2 and "reward.py has been edited" in mark["text"]


def test_the_best_is_kept_the_run_stops_early_and_steps_are_compared(tiny, tmp_path):
    held = [{"path": "train.jsonl"}, {"path": "more.jsonl", "name": "more"}]
    settings = {"trainer__steps": 50, "trainer__keep_checkpoints": 1, "data__eval": held}
    project = Project(tmp_path, tiny(), eval={"every": 2, "patience": 2, "samples": 2}, **settings)
    write_lines(tmp_path / "more.jsonl", [{"prompt": "More"}])
    (tmp_path / "reward.py").write_text(PEAKED + "compute_score = peaked")
    said = project.train().stderr
    assert "stopped early, at step 6" in said and "\n  more: 0.0% (1 prompts" in said
    project.assert_accounted(6)
    assert checkpoint_steps(project.run / "checkpoints") == [2, 6]
    assert "stopped early" in project.train().stderr
    assert "raise eval.patience" in project.train("trainer.learning_rate=1", code=2).stderr

    result = groupmesh("compare", f"{project.run}@0", f"{project.run}@best")
    outcomes = [(x["outcome"], x["prompt"]) for x in map(json.loads, result.stdout.splitlines())]
    assert outcomes == [("won", "Say 1"), ("won", "Say 2"), ("lost", "Say 0")]
    assert "on 13 prompts: 2 won, 1 lost" in result.stderr
    listed = groupmesh("episodes", project.run, "--eval", "--step=2", "--min-reward=1").stdout
    assert len(listed.splitlines()) == 4
    refused = groupmesh("eval", project.config, "--step=4", code=2).stderr
    assert "Its kept steps are: 0, 2, 6" in refused

    write_lines(tmp_path / "more.jsonl", [{"prompt": "Other"}])
    project.train("trainer.steps=8", "eval.every=4")
    old, new, last = project.lines("eval")[3:]
    assert (old["step"], new["step"], last["step"]) == (6, 6, 8)
    curves = [{k: v["curve"] for k, v in x["by_data_source"].items()} for x in (old, new)]
    assert curves[0]["odd"] == curves[1]["odd"] and curves[0]["more"] != curves[1]["more"]
    assert old["curve"] != new["curve"] and 2 in checkpoint_steps(project.run / "checkpoints")


def test_a_branch_of_a_peft_adapter_on_two_shards_and_a_chat_with_its_start(tiny, tmp_path):
    theirs = save_adapter(tiny(), tmp_path / "adapter", use_rslora=True)
    settings = {"algorithm__kl_coef": 0.1, "trainer__processes": 2, "trainer__shard": True}
    project = Project(tmp_path, tiny(), start_from="adapter", eval__every=3, **settings)
    before = json.loads(groupmesh("eval", project.config).stdout)
    project.train()
    assert project.lines("eval")[0] == before
    first, *later = project.lines("metrics")
    assert first["kl_loss"] < 1e-9 < min(line["kl_loss"] for line in later)
    assert max(line["logprob_gap"] for line in (first, *later)) < 1e-4

    shutil.rmtree(tmp_path / "adapter")
    tokenizer, turns, expected = AutoTokenizer.from_pretrained(tiny()), [], ""
    for text in ("Say 1", "Say é"):
        turns.append({"role": "user", "content": text})
        given = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(**given, max_new_tokens=4)[0, given["input_ids"].shape[1] :]
        turns.append(
            {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        )
        expected += printable(turns[-1]["content"]) + "\n"
    result = groupmesh("chat", f"{project.run}@0", "--max-tokens=4", input="Say 1\r\n\nSay é")
    assert result.stdout == expected


def test_an_interrupted_eval_scores_only_what_it_had_not(tiny, tmp_path):
    project = Project(tmp_path, tiny(), scoring__workers=2, scoring__batch_size=1)
    (tmp_path / "reward.py").write_text(
        "import pathlib, time\nHERE = pathlib.Path(__file__).parent\n"
        "def compute_score(solution_str, ground_truth):\n"
        "    while ground_truth == '7' and not (HERE / 'go').exists():\n"
        "        time.sleep(0.1)\n"
        "    with (HERE / 'scored').open('a') as file:\n"
        "        print(ground_truth, file=file)\n"
        "    return int(ground_truth) % 2\n"
    )

    def kept():
        return sum(p.read_text().count("\n") for p in project.run.glob("evaluations/*.partial"))

    with subprocess.Popen([*GROUPMESH, "eval", project.config]) as process:
        wait_for(lambda: kept() == 11)
        process.kill()
    (tmp_path / "scored").unlink()
    project.config.with_name("go").touch()
    result = json.loads(groupmesh("eval", project.config).stdout)
    assert (result["prompts"], result["accuracy"]) == (12, 0.5) and not kept()
    assert set((tmp_path / "scored").read_text().split()) == {"7"}
    (stored,) = project.run.glob("evaluations/0-*.jsonl")
    assert [line["prompt_id"] for line in read_lines(stored)] == list(map(str, range(12)))


def test_weights_that_blow_up_are_not_saved_and_doctors_advice_mends_the_run(tiny, tmp_path):
    project = Project(tmp_path, tiny(), trainer__checkpoint_every=1, trainer__steps=4)
    project.train("trainer.steps=1")
    assert "not finite" in project.train("trainer.learning_rate=1e39", code=1).stderr
    assert checkpoint_steps(project.run / "checkpoints") == [1]
    advice = groupmesh("doctor", project.run, code=1).stdout
    assert "Lower trainer.learning_rate" in advice and "Raise trainer.learning_rate" not in advice
    project.train()
    project.assert_accounted(4)
    assert [line["step"] for line in project.lines("changes")] == [1, 1]


def test_closing_the_terminal_saves(tiny, tmp_path):
    project = Project(tmp_path, tiny(), trainer__steps=1000, trainer__checkpoint_every=1000)
    ours, theirs = pty.openpty()
    command, environment = [*GROUPMESH, "train", project.config], os.environ | {"TERM": "xterm"}

    def as_a_shell_would():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(theirs)

    with subprocess.Popen(command, preexec_fn=as_a_shell_would, env=environment) as process:
        os.close(theirs)
        shown = b""
        while b" left" not in shown:
            shown += os.read(ours, 65536)
        os.close(ours)
        process.send_signal(signal.SIGHUP)  # The shell passes one on too.
    assert process.returncode == 130 and b"Waiting for the trainer" in shown
    (step,) = checkpoint_steps(project.run / "checkpoints")
    project.assert_accounted(step)


def test_a_breakpoint_says_how_to_get_a_prompt_and_that_mode_is_quiet(tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str):\n    breakpoint()\n    return 1"
    )
    write_lines(tmp_path / "rows.jsonl", [{"response": "marker", "ground_truth": "1"}])
    command = "score", "--reward=reward.py", "rows.jsonl"
    assert "scoring.workers=0" in json.loads(groupmesh(*command, cwd=tmp_path).stdout)["error"]
    result = groupmesh(*command, "scoring.workers=0", cwd=tmp_path, input="p solution_str\nc\n")
    assert json.loads(result.stdout) == {"reward": 1} and "(Pdb) 'marker'" in result.stderr
    assert "DEBUG" not in result.stderr and "INFO" not in result.stderr
