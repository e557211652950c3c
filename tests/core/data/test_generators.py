import pytest

from groupmesh.config import Config, load_config
from groupmesh.data.snapshot import read_snapshot
from groupmesh.errors import UserError
from groupmesh.runs.copying import copy_rows
from groupmesh.runs.uploads import data_files
from tests.support.builders import read_lines, settings, write_lines

MINE = """
import random

def sums(seed, most=9):
    print("noise")
    a, b = random.randint(0, most), random.randint(0, most)
    return {"prompt": f"{a}+{b}", "answer": a + b, "order": list({"x", "y", "z", "w"}), "n": seed}

def broken(seed):
    return {"prompt": "?", "answer": 1 // (3 - seed)}

def text(seed):
    return "1+1"
"""


def config_of(folder, **data):
    (folder / "mine.py").write_text(MINE)
    return load_config(settings(data=data), folder=folder)


def rows_of(config, folder, split="train"):
    digest = copy_rows(getattr(config.data, split), config, folder / "rows")
    return digest, list(read_snapshot(folder / "rows"))


def test_rows_are_the_same_each_time_and_none_is_held_out(tmp_path):
    sums = {"generator": "mine.py:sums", "options": {"most": 4}}
    held = write_lines(tmp_path / "held.jsonl", [{"question": "0+0 ", "answer": 0}])
    config = config_of(tmp_path, train=sums | {"size": 300}, eval=[sums | {"size": 12}, str(held)])
    (digest, rows), (_, others) = rows_of(config, tmp_path), rows_of(config, tmp_path, "eval")
    trained, evaluated = ({r["messages"][0]["content"].strip() for r in x} for x in (rows, others))
    assert len(trained | evaluated) == 25 == len(trained) + len(evaluated)
    assert rows_of(config, tmp_path)[0] == digest and rows[0]["data_source"] == "sums"
    uploaded = [(read_lines(file), named) for file, named in data_files(config, "train")]
    assert [row["id"] for row in uploaded[0][0]] == [row["id"] for row in rows]
    assert uploaded[0][1] == {"name": "sums"}


def test_levels_become_sources_and_a_stored_config_reads_back_the_same(tmp_path):
    source = {"generator": "reasoning_gym:leg_counting", "size": 3, "options": {"min_animals": 1}}
    levels = [{"max_animals": 1}, {"max_animals": 9}]
    config = config_of(tmp_path, train=source | {"levels": levels}, curriculum=True)
    assert Config.model_validate_json(config.model_dump_json()).model_dump() == config.model_dump()
    assert [term.name for term in config.reward] == ["reasoning_gym"]
    sources = [row["data_source"] for row in rows_of(config, tmp_path)[1]]
    assert sources == ["leg_counting-1"] * 3 + ["leg_counting-2"] * 3


def test_an_environments_held_out_seeds_are_not_played_in_training(tmp_path):
    seeds = {"generator": "seeds", "size": 6}
    given = settings(
        environment="game.py:Game", data={"train": seeds, "eval": seeds | {"start": 4}}
    )
    rows = rows_of(load_config(given, folder=tmp_path), tmp_path)[1]
    assert [row["columns"]["seed"] for row in rows] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"train": {"generator": "mine.py:broken"}}, r"broken: seed 3: ZeroDiv.*mine.py, line 10"),
        ({"train": {"generator": "mine.py:text"}}, "seed 0: .*not a dict of columns"),
        ({"train": {"generator": "mine.py:summs"}}, "Did you mean 'sums'"),
        ({"train": {"generator": "reasoning_gym:leg_countin"}}, "Did you mean 'leg_counting'"),
        ({"train": {"generator": "leg_counting"}}, "generator: should be reasoning_gym:TASK"),
        ({"train": {"generator": "seeds"}}, "environment: is required"),
        ({"train": [{"generator": "reasoning_gym:gcd"}, "a.csv"]}, "reward: is required"),
        ({"train": "a.csv", "eval": {"path": "b.csv", "weight": 2}}, "eval.0.weight: would be ign"),
        (
            {
                split: {"generator": "mine.py:sums", "size": 5, "start": 0}
                for split in ("train", "eval")
            },
            "data.eval has every row",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, data, problem):
    with pytest.raises(UserError, match=problem):
        rows_of(config_of(tmp_path, **data), tmp_path)
