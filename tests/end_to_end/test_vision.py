"""Images and video through the real mesh."""

import base64
import json

import pytest
import torch

from groupmesh.runs.episodes import read_step
from groupmesh.ui.groups import training_group
from groupmesh.ui.sources import Folders
from groupmesh.v1.types_pb2 import Trajectory
from tests.support.builders import write_lines
from tests.support.commands import Project, groupmesh
from tests.support.pictured import pictured_project
from tests.support.vision import Gallery, noise, saved


@pytest.fixture(scope="module")
def trained(tiny_vision, tmp_path_factory):
    project = pictured_project(tmp_path_factory.mktemp("vision"), tiny_vision("qwen2_vl"))
    # Two sharded ranks meet different numbers of pictures, and one may meet none.
    project.train("trainer.processes=2", "trainer.shard=true", "vision.train_tower=true")
    return project


def test_every_kind_of_row_trains_with_the_samplers_logprobs(trained):
    trained.assert_accounted(2, prompts=6)
    assert {line["status"] for line in trained.lines("ledger")} == {"trained"}
    for line in trained.lines("metrics"):
        assert line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 and not line["episodes_failed"]


def test_pictures_are_stored_once_and_episodes_hold_only_their_names(trained):
    sizes = sorted(file.stat().st_size for file in (trained.run / "media").iterdir())
    assert len(sizes) == 5 and sizes[-1] > 4 * 2**20
    rows = read_step(trained.run / "episodes", 1, whole=True)
    assert max(len(row["trajectory_pb"]) + len(row["prompt_pb"]) for row in rows) < 5000
    later = next(row for row in rows if row["prompt_id"] == "tool")
    segments = Trajectory.FromString(later["trajectory_pb"]).sequences[0].segments
    assert [len(segment.media) for segment in segments] == [0, 0, 1, 0]


def test_the_page_is_sent_a_groups_pictures(trained):
    slots = {line["prompt_id"]: line["slot"] for line in trained.lines("ledger")[:6]}
    video = training_group(Folders([trained.run]), "run", 1, str(slots["video"]))
    assert video["prompt"] == "<video>What?" and len(video["thumbnails"][video["media"][0]]) == 4
    tool = training_group(Folders([trained.run]), "run", 1, str(slots["tool"]))
    segment = tool["episodes"][0]["sequences"][0][2]
    assert segment["text"].count("<|image_pad|>") == 1 and segment["media"] == [*tool["thumbnails"]]


@torch.no_grad()
def test_the_export_has_the_processor_and_the_trained_tower(trained, tiny_vision, tmp_path):
    groupmesh("export", trained.run, tmp_path / "model")
    before, after = (
        Gallery(f, tmp_path / "m") for f in (tiny_vision("qwen2_vl"), tmp_path / "model")
    )
    text = after.image(1)
    assert after.context(text) == before.context(text)
    weights = (gallery.plain.model.visual.merger.mlp[0].weight for gallery in (before, after))
    assert not torch.equal(*weights)


@pytest.mark.runs
def test_rows_that_the_model_cannot_take_are_refused_by_line(tiny, tiny_vision, tmp_path):
    url = f"data:image/png;base64,{base64.b64encode(saved(noise(1, 900, 900))).decode()}"
    for model, row, problem in [
        (tiny(), {"image": url}, "line 2: the model takes only text"),
        (tiny_vision("idefics3"), {"video": [url]}, "line 2: the model takes no video"),
        (tiny_vision("idefics3"), {"prompt": "<image>"}, "line 2: the prompt has <image>, and"),
        (tiny_vision("qwen2_vl"), {"image": url}, "line 2 (1033)"),
    ]:
        project = Project(tmp_path, model, data__eval=None)
        write_lines(tmp_path / "train.jsonl", [{"prompt": "a"}, {"prompt": "a"} | row])
        assert problem in project.train(code=2).stderr
        assert not project.run.exists()
    shown = json.loads(groupmesh("data", "show", tmp_path / "train.jsonl").stdout.splitlines()[1])
    assert shown["messages"][0]["content"].startswith("<image:")
