import json

from groupmesh.runs.directory import RunDescription, RunDirectory
from groupmesh.runs.episodes import EpisodeWriter, kept_steps, read_step, step_file
from groupmesh.ui.groups import training_group
from groupmesh.ui.overview import Overviews
from groupmesh.ui.sources import Folders
from tests.looking.conftest import HOSTILE
from tests.support.builders import make_config, random_groups
from tests.support.commands import groupmesh


def episodes(project, *arguments):
    output = groupmesh("episodes", project.run, *arguments, cwd=project.folder).stdout
    assert "\x1b" not in output and "\x9b" not in output
    return list(map(json.loads, output.splitlines()))


def test_filters_and_a_new_reward(healthy):
    everything = episodes(healthy)
    assert len(everything) == 6 * 32 and everything[0]["response"].endswith(HOSTILE)
    middle = sorted(row["reward"] for row in everything)[96]
    wanted = [
        r
        for r in everything
        if r["step"] >= 5 and r["reward"] >= middle and r["data_source"] == "odd"
    ]
    assert (
        wanted
        and episodes(healthy, "--step=5:", f"--min-reward={middle}", "--data-source=odd") == wanted
    )
    (healthy.folder / "new.py").write_text(
        "def compute_score(completions, prompts, **_):\n"
        "    return [len(c) + prompts.count(p) - 8 for c, p in zip(completions, prompts)]"
    )
    again = episodes(healthy, "--step=2", "--stop-reason=length", "--limit=5", "--reward=new.py")
    assert len(again) == 5 and all(row["new_reward"] == len(row["response"]) for row in again)


def test_the_oldest_steps_go_and_a_resume_rolls_back(tmp_path):
    writer = EpisodeWriter(tmp_path, 0, 30_000)
    for step in range(1, 21):
        writer.write(step, random_groups())
    kept = kept_steps(tmp_path)
    assert (
        kept[-1] == 20
        and 15_000 < sum(step_file(tmp_path, n).stat().st_size for n in kept) <= 30_000
    )
    EpisodeWriter(tmp_path, 19, 30_000)
    assert kept_steps(tmp_path) == kept[:-1]
    step_file(tmp_path, 19).write_bytes(b"torn")
    assert (len(read_step(tmp_path, 18)), read_step(tmp_path, 19)) == (12, [])


def test_an_empty_run_and_a_half_written_line_are_no_error(tmp_path):
    (directory := RunDirectory(tmp_path)).write(RunDescription(make_config(), ""))
    directory.metrics.write_text('{"step": 1, "rew')
    (name,) = (source := Folders([tmp_path])).runs()
    assert Overviews(source).run(name)["step"] == 0
    assert not training_group(source, name, 1)["episodes"]
    assert (
        "No step" in groupmesh("doctor", tmp_path).stdout
        and not groupmesh("episodes", tmp_path).stdout
    )
