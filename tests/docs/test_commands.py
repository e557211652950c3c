"""The commands that the docs show. `make check-docs` runs those that train, on a tiny model."""

import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.request
from contextlib import ExitStack

import pytest
import typer

from groupmesh import cli
from groupmesh.demo.starter import write_starter
from tests.support.builders import ROOT, read_lines
from tests.support.commands import GROUPMESH, groupmesh
from tests.support.docs import blocks
from tests.support.verl_project import write_verl_project

PAGES = ["../README.md", *sorted(path.name for path in (ROOT / "docs").glob("*.md"))]


def shown(page):
    """The lines that start with `groupmesh`, `export` or `cd`, as words."""
    text = "".join(blocks(page, "bash") + blocks(page, "console")).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?((?:groupmesh|export|cd) .*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


class Reader:
    """Types a page's commands, and adds only what makes them short."""

    def __init__(self, folder, model, stack):
        self.folder, self.model, self._stack = folder, model, stack
        self.environment, self.printed, self.address = dict(os.environ), {}, ""
        self.shortening = ["trainer.steps=2", "rollout.group_size=2", "rollout.turn_length=8"]
        self.shortening += ["rollout.prompt_length=9000", "eval.limit=2"]

    def follow(self, page):
        for program, *words in shown(page):
            if program == "export":
                words = [re.sub(r"127\.0\.0\.1:\d+", self.address, word) for word in words]
                self.environment |= dict(word.split("=", 1) for word in words)
            elif program == "cd":
                self.folder /= words[0]
            else:
                self.type(*words)

    def type(self, *words):
        name = " ".join(words[: 2 if words[0] in ("runs", "teams") else 1])
        words = [self.token_id() if word == "ID" else word for word in words]
        if name in ("train", "eval", "demo", "solve", "runs submit"):
            words += [f"model={self.model}", *self.shortening]
        if name == "chat":
            words += ["--max-tokens=8"]
        if name == "up":
            self.address = json.loads(self._serve(*words, "--port=0", f"model={self.model}"))[
                "address"
            ]
        elif name == "ui":
            self.printed[name] = urllib.request.urlopen(self._serve(*words) + "runs").read()
        else:
            target = words[words.index(">") + 1] if ">" in words else None
            command = [*GROUPMESH, *(words[: words.index(">")] if target else words)]
            options = {"cwd": self.folder, "env": self.environment, "text": True}
            result = subprocess.run(command, input="Hello\n", capture_output=True, **options)
            # The doctor may well find fault with a random model.
            assert result.returncode <= (name == "doctor"), result.stderr
            assert result.returncode >= 0 and "Traceback" not in result.stderr, result.stderr
            self.printed[name], self._errors = result.stdout, result.stderr
            if target:
                (self.folder / target).write_text(result.stdout)

    def token_id(self):
        return self._errors.split()[-1]

    def _serve(self, *words):
        options = {"cwd": self.folder, "env": self.environment, "text": True}
        server = subprocess.Popen([*GROUPMESH, *words], stdout=subprocess.PIPE, **options)
        self._stack.enter_context(server)
        self._stack.callback(server.kill)
        return server.stdout.readline().strip()


@pytest.fixture
def reader(tmp_path, roomy):
    with ExitStack() as stack:
        yield Reader(tmp_path, roomy, stack)


def test_every_command_on_every_page_exists_and_takes_its_arguments(monkeypatch):
    monkeypatch.setenv("GROUPMESH_ADDRESS", "unused")
    lines = [words for page in PAGES for words in shown(page) if words[0] == "groupmesh"]
    assert len(lines) > 10
    for name, *words in lines:
        command = typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(name, words[: words.index(">")] if ">" in words else words)


@pytest.mark.parametrize("page", ["data.md", "rewards.md"])
def test_a_console_session_prints_what_is_shown(tmp_path, page):
    (tmp_path / "mine.csv").write_text("question,answer\nWhat is 3 + 4?,7\n")
    for step in blocks(page, "console")[0].split("$ ")[1:]:
        line, _, output = step.partition("\n")
        program, *words = shlex.split(line)
        if program == "cat":
            (tmp_path / words[0]).write_text(output)
        else:
            assert groupmesh(*words, cwd=tmp_path).stdout == output


@pytest.mark.long
def test_the_readme_and_then_a_look_at_its_episodes(reader, tmp_path):
    write_starter(tmp_path)
    for config in blocks("../README.md", "yaml")[:1]:
        (tmp_path / "config.yaml").write_text(config)
    reader.follow("../README.md")
    assert json.loads(reader.printed["eval"])["step"] == 2
    assert (tmp_path / reader.printed["export"].strip() / "model.safetensors").exists()

    run = json.loads(reader.printed["train"])["output_dir"]
    if not (tmp_path / "runs/demo").exists():
        shutil.copytree(run, tmp_path / "runs/demo")
    shutil.copy(tmp_path / "reward.py", tmp_path / "better.py")
    reader.follow("looking.md")


@pytest.mark.long
def test_the_tutorial_and_then_the_pages_on_a_second_run(reader, tmp_path):
    reader.shortening = []
    reader.follow("tutorial.md")
    runs = tmp_path / "sums/runs"
    (change,) = read_lines(runs / "first/changes.jsonl")
    assert change["changed"] == {"rollout.response_length": {"from": 4, "to": 24}}
    evaluations = read_lines(runs / "first/eval.jsonl")
    assert [line["step"] for line in evaluations] == [0, 4, 4, 10, 20]
    assert "To do: Raise rollout.response_length from 4" in reader.printed["doctor"]
    assert len(read_lines(runs / "second/metrics.jsonl")) == 10 and reader.printed["chat"]
    assert (tmp_path / "sums/my-model/model.safetensors").exists()

    shutil.rmtree(runs / "second")
    reader.follow("branching.md")
    assert len(read_lines(runs / "first/changes.jsonl")) == 2
    reader.follow("evaluation.md")
    assert (tmp_path / "sums/best-adapter/adapter_config.json").exists()


@pytest.mark.long
def test_coming_from_verl(reader, tmp_path):
    write_verl_project(tmp_path)
    reader.follow("verl.md")
    assert json.loads(reader.printed["train"])["episodes_failed"] == 0


@pytest.mark.long
def test_plan_execute(reader, tmp_path):
    unwanted = shutil.ignore_patterns("runs")
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=unwanted)
    solve, warm_start, train = (words[1:] for words in shown("plan-execute.md"))
    reader.type(*warm_start)
    reader.type(*train)
    assert json.loads(reader.printed["train"])["step"] == 2
    reader.type(*solve)


@pytest.mark.long
def test_images(reader, tiny_vision, tmp_path):
    unwanted = shutil.ignore_patterns("runs")
    shutil.copytree(ROOT / "examples/vision", tmp_path / "examples/vision", ignore=unwanted)
    reader.model = tiny_vision("idefics3")
    reader.follow("vision.md")
    assert json.loads(reader.printed["train"])["episodes_failed"] == 0


@pytest.mark.long
def test_a_mesh_for_teams(reader, tmp_path):
    write_starter(tmp_path)
    reader.follow("teams.md")
    run = json.loads(reader.printed["runs watch"])
    assert len(read_lines(tmp_path / "runs/first/metrics.jsonl")) == 2
    assert (tmp_path / "my-model/config.json").exists() and not os.path.exists(run["directory"])
    assert json.loads(reader.printed["teams set"])["weight"] == 2


@pytest.mark.long
def test_a_warm_start_and_rows_from_episodes(reader, tmp_path):
    write_starter(tmp_path)
    (tmp_path / "sft.yaml").write_text(blocks("supervised.md", "yaml")[0])
    reader.follow("supervised.md")
    assert (tmp_path / "runs/first/start").is_dir() and (tmp_path / "rows.jsonl").exists()
