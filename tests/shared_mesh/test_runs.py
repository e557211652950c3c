import gzip
import json
import re
import shutil
import urllib.request
from pathlib import Path

import openai
import pytest

from groupmesh.client import Client
from groupmesh.errors import UserError
from groupmesh.runs.checkpoints import latest_checkpoint
from groupmesh.runs.episodes import read_step
from groupmesh.ui.groups import training_group
from groupmesh.ui.overview import Overviews
from groupmesh.ui.remote import RemoteMesh
from groupmesh.v1 import runs_pb2
from tests.support.builders import ROOT, read_lines, write_lines
from tests.support.commands import Project, wait_for


def test_two_teams_train_on_one_engine_and_both_improve(mesh, trained):
    for team, run in trained.items():
        lines = read_lines(Path(run.directory, "metrics.jsonl"))
        rewards = [line["reward_mean"] for line in lines]
        assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.05
        assert max(line["logprob_gap"] for line in lines) < 1e-4
        sampled = sum(line["sampled_tokens"] for line in lines)
        wait_for(lambda: mesh.client(team).usage().sampled_tokens >= sampled)  # noqa: B023


def test_one_trace_follows_a_group_and_the_step_links_to_it(mesh, trained):
    wait_for(lambda: sum(span.name == "train step" for _, span in mesh.spans.spans) >= 24)
    step = next(span for _, span in mesh.spans.spans if span.name == "train step")
    assert len(step.links) == 4
    trace = [
        (service, span)
        for service, span in mesh.spans.spans
        if span.trace_id == step.links[0].trace_id
    ]
    roles = ("coordinator", "agent-loop", "gateway", "engine", "reward")
    assert {service for service, _ in trace} == {f"groupmesh-{role}" for role in roles}
    ids = {span.span_id for _, span in trace}
    assert [span.name for _, span in trace if span.parent_span_id not in ids] == ["claim to sample"]
    keys = {attribute.key for _, span in trace for attribute in span.attributes}
    assert "gen_ai.usage.output_tokens" in keys and "Say" not in str(trace)
    text = "".join(log.read_text() for log in mesh.folder.glob("logs/*.reward.log"))
    # Users' code prints to the same log.
    logged = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    assert step.links[0].trace_id.hex() in {line.get("trace_id") for line in logged}


def test_a_teams_key_chats_with_its_latest_policy_in_the_clients_trace(mesh, trained):
    client = openai.OpenAI(base_url=mesh.base_url, api_key=mesh.token("red.member"))
    assert "main" in [model.id for model in client.models.list()]
    request = {
        "messages": [{"role": "user", "content": "Say 1"}],
        "max_tokens": 8,
        "temperature": 0,
    }
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    reply = client.chat.completions.create(model="main", extra_headers=headers, **request)
    assert sum(map(str.islower, reply.choices[0].message.content)) >= 4
    wait_for(lambda: sum(span.trace_id.hex() == "ab" * 16 for _, span in mesh.spans.spans) == 2)
    with pytest.raises(openai.PermissionDeniedError):
        client.chat.completions.create(model="teams/blue/runs/main", **request)


def test_a_hung_reward_holds_up_no_other_team_and_quotas_and_request_ids_hold(
    mesh, trained, tmp_path
):
    hung, fine = Project(tmp_path / "a", mesh.model), Project(tmp_path / "b", mesh.model)
    (hung.folder / "reward.py").write_text("import time\ndef compute_score(**row): time.sleep(999)")
    red = mesh.client("red")
    mesh.command("admin", "teams", "set", "red", "--max-runs=1")
    stuck = red.submit(hung.config, request_id="once")
    assert red.submit(hung.config, request_id="once").name == stuck.name
    with pytest.raises(UserError, match="has its 1 runs"):
        red.submit(fine.config)
    (kit := fine.folder / "kit" / "scores").mkdir(parents=True)
    (kit.parent / "sizes.py").write_text("size = len")
    (kit / "mine.py").write_text("from ..sizes import size\ndef f(reply): return size(reply)")
    terms = "reward=[kit.scores.mine:f, trl.rewards:think_format_reward]"
    # This run also has prompts that are too long, and skips them.
    rows = [{"id": f"{'long' * (n % 2)}{n}", "prompt": "x" * (1 + 99 * (n % 2))} for n in range(12)]
    write_lines(fine.folder / "train.jsonl", rows)
    skipping = [terms, "data.overlong=skip", "rollout.prompt_length=50", "eval.every=3"]
    *_, other = mesh.client("blue").watch(mesh.client("blue").submit(fine.config, skipping).name)
    ledger = read_lines(Path(other.directory, "ledger.jsonl"))
    assert not any("error" in line or "long" in line["prompt_id"] for line in ledger)
    assert {name for line in ledger for name in line.get("skipped", ())} == {
        row["id"] for row in rows[1::2]
    }
    evaluation = read_lines(Path(other.directory, "eval.jsonl"))[-1]
    assert (evaluation["prompts"], evaluation["prompts_skipped"]) == (6, 6)
    assert other.metrics["reward/f"] > 0 and "reward/think_format_reward" in other.metrics
    assert other.state == runs_pb2.RUN_STATE_SUCCEEDED and red.get(stuck.name).step == 0
    assert red.cancel(stuck.name).state == runs_pb2.RUN_STATE_CANCELLED
    changed = mesh.command("admin", "teams", "set", "red", "--max-bytes=10").stdout
    assert json.loads(changed)["max_runs"] == 1
    with pytest.raises(UserError, match="may store 10 bytes"):
        red.submit(fine.config)
    packed = fine.folder / "rows.jsonl.gz"
    packed.write_bytes(gzip.compress(b'{"prompt": "%s"}\n' % (b"x" * 10**5) * 30))
    mesh.command("admin", "teams", "set", "red", f"--max-bytes={red.usage().stored_bytes + 10**6}")
    with pytest.raises(UserError, match="with these rows unpacked, there is no room"):
        red.submit(fine.config, [f"data.train={packed}"])
    mesh.command("admin", "teams", "set", "red", "--max-runs=0", "--max-bytes=0")
    listed = mesh.command("red.member", "runs", "list").stdout.splitlines()
    assert {json.loads(line)["name"] for line in listed} >= {"teams/red/runs/main", stuck.name}


def test_an_admin_sees_every_teams_runs_and_is_told_what_a_command_lacks(mesh, trained):
    listed = mesh.command("admin", "runs", "list").stdout.splitlines()
    assert {json.loads(line)["name"] for line in listed} >= {run.name for run in trained.values()}
    shown = mesh.command("admin", "runs", "show", "main", "--team=red").stdout
    assert json.loads(shown)["metrics"]["reward_mean"] > 0 and "NaN" not in shown
    assert json.loads(shown)["policy"]["step"] == 12
    assert json.loads(mesh.command("admin", "teams", "list").stdout)["teams"][0]["max_bytes"] > 0
    ledger = mesh.command("red.member", "runs", "ledger", "main").stdout.splitlines()
    assert [json.loads(line)["slot"] for line in ledger] == list(range(len(ledger))) != []
    assert "--team: " in mesh.command("admin", "teams", "token", "member", code=2).stderr
    with pytest.raises(UserError, match="Set GROUPMESH_TOKEN"):
        Client(mesh.address, "").usage()


def test_the_dashboards_metrics_exist_and_need_a_monitors_token(mesh, trained):
    def scrape(address, token):
        headers = {"Authorization": f"Bearer {token}"}
        request = urllib.request.Request(f"http://{address}/metrics", headers=headers)
        return urllib.request.urlopen(request).read().decode()

    monitor, pages = mesh.command("admin", "teams", "token", "monitor").stdout.strip(), {}
    for entry in json.loads((mesh.folder / "prometheus.json").read_text()):
        with pytest.raises(OSError, match="403"):
            scrape(*entry["targets"], mesh.token("red.member"))
        pages[entry["labels"]["instance"]] = scrape(*entry["targets"], monitor)
    assert 'groupmesh_tokens_total{kind="sampled",team="blue"}' in pages["gateway"]
    for panel in json.loads((ROOT / "docker/grafana-dashboard.json").read_text())["panels"]:
        for name in re.findall(r"groupmesh_\w+", panel["targets"][0]["expr"]):
            assert f"# TYPE {name} " in "".join(pages.values())


@pytest.mark.runs
def test_runs_and_tokens_outlast_the_loss_of_redis_and_a_watch_outlasts_the_coordinator(
    mesh, trained, tmp_path
):
    blue = mesh.client("blue")
    project = Project(tmp_path, mesh.model, trainer__steps=30)
    watching = blue.watch(blue.submit(project.config, run_id="long").name)
    next(run for run in watching if run.step >= 2)
    (redis := mesh.find("redis-server")).suspend()
    shutil.rmtree(mesh.folder / "redis/appendonlydir")
    redis.kill()
    mesh.find("groupmesh_services.coordinator").kill()
    *_, last = watching
    assert (last.state, last.step) == (runs_pb2.RUN_STATE_SUCCEEDED, 30)
    assert blue.get("main").state == runs_pb2.RUN_STATE_SUCCEEDED
    assert [line["slot"] for line in read_lines(Path(last.directory, "ledger.jsonl"))] == list(
        range(120)
    )


def test_the_page_shows_a_team_only_its_own_runs(mesh, trained, monkeypatch):
    monkeypatch.setenv("GROUPMESH_TOKEN", mesh.token("red.member"))
    source = RemoteMesh(mesh.address, None, mesh.gateway)
    overviews = Overviews(source)
    assert source.runs()["main"].status.state == "succeeded" and overviews.run("main")["step"] == 12
    whole = (metrics := source.directory("main").metrics).read_bytes()
    for copy in (whole[:-5000], whole[:-9] + b"another lineage"):
        metrics.write_bytes(copy)
        assert source.directory("main").metrics.read_bytes() == whole
    assert source.kept_steps("main") == [*range(1, 13)]
    assert len(training_group(source, "main", 12)["episodes"]) == 8
    assert list(source.live("main")) == ["queues"]
    for other in (
        lambda: RemoteMesh(mesh.address, "blue", None).runs(),
        lambda: source.directory("../../blue/runs/main"),
    ):
        with pytest.raises(UserError):
            other()


def test_a_member_downloads_a_run_with_its_last_weights(mesh, trained, tmp_path):
    copy, original = tmp_path / "copy", Path(trained["red"].directory)
    assert mesh.command("red.member", "runs", "download", "main", copy).stdout == f"{copy}\n"
    assert read_lines(copy / "ledger.jsonl") == read_lines(original / "ledger.jsonl")
    assert latest_checkpoint(copy / "checkpoints").policy.digest == trained["red"].policy.digest
    assert len(read_step(copy / "episodes", 12)) == 32


def test_a_revision_of_the_model_is_refused_and_weights_are_probed(mesh, trained, tmp_path):
    with pytest.raises(UserError, match="model_revision: "):
        mesh.client("red").submit(Project(tmp_path, mesh.model).config, ["model_revision=v2"])
    assert (
        "step 11 of teams/red/runs/main: the probe" in (mesh.folder / "logs/engine.log").read_text()
    )
