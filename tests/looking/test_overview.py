import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groupmesh.errors import GroupmeshError
from groupmesh.runs.episodes import Filter, find_episodes
from groupmesh.runs.history import Metrics
from groupmesh.runs.status import running, status_of
from groupmesh.ui.curves import thinned
from groupmesh.ui.overview import Overviews
from groupmesh.ui.searching import follow, search
from groupmesh.ui.sources import Folders
from tests.looking.browser.conftest import made_run
from tests.support.builders import write_lines


@given(st.integers(2501, 30_000), st.integers(0, 99))
@settings(max_examples=25, derandomize=True, deadline=None)
def test_thinning_keeps_the_ends_every_spike_and_a_gap(count, seed):
    chance = np.random.default_rng(seed)
    values, (high, low, gap) = chance.random(count), chance.choice(count, 3, replace=False)
    values[[high, low, gap]] = 100, -100, math.nan
    assert {0, count - 1, high, low, gap} <= set(places := thinned(values)) and len(places) < 1000


def test_metrics_follow_appends_torn_lines_and_rollbacks(tmp_path):
    lines = [
        {"step": n, "a": n / 2} | {"b": None} if n % 2 else {"step": n, "a": 1} for n in (1, 2, 3)
    ]
    path, metrics = write_lines(tmp_path / "metrics.jsonl", lines[:1]), Metrics()
    metrics.catch_up(path)
    whole, lineage = write_lines(path, lines).read_bytes(), metrics.lineage
    for size, count in ((len(whole) - 3, 2), (len(whole), 3)):
        path.write_bytes(whole[:size])
        metrics.catch_up(path)
        assert metrics.ends(0, 9) == lines[:count] and metrics.lineage == lineage
    assert metrics.ends(0, 1) == lines[::2] and metrics.ends(2, 9) == lines[2:]
    metrics.catch_up(
        write_lines(path, again := [lines[0], *({"step": n, "a": 7} for n in range(2, 9))])
    )
    assert metrics.ends(0, 9) == again and metrics.lineage != lineage


def test_a_run_has_one_state(tmp_path):
    directory = made_run(tmp_path, [0, 1])
    assert status_of(directory).state == "succeeded"
    write_lines(directory.metrics, [{"step": 1}])
    assert status_of(directory).state == "unfinished"
    with pytest.raises(GroupmeshError), running(directory):
        assert status_of(directory).state == "running"
        left_by_a_kill = directory.status.read_text()
        raise GroupmeshError("why")
    assert vars(status_of(directory)) == {"state": "failed", "reason": "why"}
    directory.status.write_text(left_by_a_kill)
    assert status_of(directory).state == "stopped"


@pytest.mark.parametrize(
    ("best", "verdicts"),
    [(None, ["Not checked", "Problem"]), (0, ["Problem", "Not checked"]), (1, ["Fine", "Problem"])],
)
def test_a_flat_reward_is_only_fine_if_reference_answers_earn_more(tmp_path, best, verdicts):
    line = {"step": 1, "reward_mean": 0, "groups_without_signal": 4, "groups_all_wrong": 4}
    if best is not None:
        line |= {"reference_rows": 2, "reference_rows_scored": 2}
        line |= {"reference_reward_mean": best, "reference_reward_max": best}
    write_lines(made_run(tmp_path / "a", [0]).metrics, [line])
    findings = Overviews(Folders([tmp_path])).run("a")["findings"]
    assert [finding["verdict"] for finding in findings[:2]] == verdicts
    assert [finding["verdict"] for finding in findings[3:]] == ["Not checked"] * 3


def test_a_search_pages_through_every_match_once_and_a_prompt_is_followed(healthy):
    source, found, start = Folders([healthy.run]), [], None
    json.dumps(Overviews(source).run("run"), allow_nan=False)
    while not found or start:
        page = search(source, "run", Filter(text="SAY "), False, start)
        found, start = found + page["episodes"], page["next"]
    stored = find_episodes(healthy.run / "episodes", Filter(), newest_first=True)
    assert [(hit["key"], hit["index"]) for hit in found] == [
        (str(row["slot"]), row["index"]) for row in stored
    ]
    steps = [line["step"] for line in healthy.lines("ledger") if line["prompt_id"] == "1"]
    assert [visit["step"] for visit in follow(source, "run", "1", False)["visits"]] == steps != []
