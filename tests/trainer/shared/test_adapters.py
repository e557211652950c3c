"""The four verbs over gRPC, beside plain transformers and PEFT."""

import asyncio
import json
import random
import time

import pytest
import torch
from grpc import StatusCode
from grpc.aio import AioRpcError
from peft import PeftModel

from groupmesh.config import Config
from groupmesh.formats.policies import policy_folder
from groupmesh.models.weights import read_weights
from groupmesh.runs.export import export
from groupmesh.v1 import adapters_pb2 as pb
from groupmesh.v1 import runs_pb2, teams_pb2
from groupmesh.v1.runs_pb2_grpc import RunServiceStub
from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.loop.learner import Learner
from groupmesh_trainer.loop.link import Link
from groupmesh_trainer.shared.remote import RemoteLearner
from tests.support.builders import random_groups, settings
from tests.support.gradients import CASES, CPU
from tests.support.models import plain_log_probs, plain_model
from tests.support.shared_trainer import shared_trainer

ADAM = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-6, "weight_decay": 0.1, "max_grad_norm": 5}
ENTROPY = {"name": "cross_entropy"}
EVERY_LAYER = {"rank": 4, "targets": ["q_proj", "down_proj", "lm_head"]}


@pytest.fixture
async def served(tiny, tmp_path, redis_server, serve):
    async with shared_trainer(tiny(), tmp_path / "storage", redis_server, serve) as made:
        yield made


def rows(seed, *names):
    chance, made = random.Random(seed), []
    for length in (3, 9, 6):
        ids = [chance.randrange(3, 270) for _ in range(length + 2)]
        spans = {"weights": (0, 2), "advantages": (-1, 1), "sampler_log_probs": (-7, -4)}
        made.append(
            (ids, {name: [chance.uniform(*spans[name]) for _ in ids[2:]] for name in names})
        )
    return made


def samples(seed=0, *names):
    return [
        {
            "branches": [{"prompt": ids[:2], "tokens": ids[2:], "targets": range(len(ids) - 2)}],
            "columns": {name: pb.Column(values=values) for name, values in columns.items()},
        }
        for ids, columns in rows(seed, *names)
    ]


async def step(adapter, seed=0):
    await adapter.send("ForwardBackward", samples=samples(seed), loss=ENTROPY)
    return await adapter.send("OptimStep", learning_rate=0.01)


async def logprobs(adapter):
    return [list(c.values) for c in (await adapter.send("Forward", samples=samples(9))).logprobs]


async def refusal(call):
    with pytest.raises(AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.details()


def plain_loss(name, p, given):
    if name == "cross_entropy":
        return -(given["weights"] * p).sum()
    q, advantages = given["sampler_log_probs"], given["advantages"]
    ratio = (p - q).exp()
    return -{
        "importance_sampling": ratio * advantages,
        "ppo": torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages),
        "cispo": ratio.clamp(0, 4).detach() * p * advantages,
        "dro": p * advantages - 0.5 * 0.05 * (p - q) ** 2,
    }[name].sum()


async def test_losses_logprobs_and_adam_steps_equal_those_of_peft(served, tiny):
    adapter = await served.create("a", lora=EVERY_LAYER)
    first = (await adapter.send("SaveState")).state.policy
    model = PeftModel.from_pretrained(plain_model(tiny()), policy_folder(first), is_trainable=True)
    trained = [p for p in model.parameters() if p.requires_grad]
    adamw = torch.optim.AdamW(trained, 0.01, (0.9, 0.95), 1e-6, 0.1)
    for number, name in enumerate(("cross_entropy", "importance_sampling", "ppo", "cispo", "dro")):
        columns = ("weights",) if name == "cross_entropy" else ("advantages", "sampler_log_probs")
        for seed in (2 * number, 2 * number + 1):  # Gradients add up.
            fields = {"samples": samples(seed, *columns), "loss": {"name": name}}
            measured, found = [
                await adapter.send(v, **fields) for v in ("Forward", "ForwardBackward")
            ]
            total = 0
            for (ids, given), column in zip(rows(seed, *columns), found.logprobs, strict=True):
                p = plain_log_probs(model, ids[:2], ids[2:])
                assert list(column.values) == pytest.approx(p.tolist(), abs=1e-4)
                total += plain_loss(name, p, {key: torch.tensor(x) for key, x in given.items()})
            total.backward()
            assert found.metrics["loss"] == pytest.approx(total.item(), rel=1e-4, abs=1e-4)
            assert measured.metrics["loss"] == pytest.approx(found.metrics["loss"], abs=1e-4)
        norm = (await adapter.send("OptimStep", learning_rate=0.01, adam=ADAM)).grad_norm
        assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(trained, 5)), rel=1e-4)
        adamw.step()
        adamw.zero_grad()
    ours = read_weights((await adapter.send("SaveState")).state.policy)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(
                ours[name.replace(".default", "")], parameter, atol=1e-4, rtol=0
            )


async def test_requests_are_applied_in_order_and_once_however_they_come(served):
    plain, shuffled = await served.create("a"), await served.create("b")
    calls = []
    for seed in range(3):
        await step(plain, seed)
        calls += [("ForwardBackward", 2 * seed + 1, {"samples": samples(seed), "loss": ENTROPY})]
        calls += [("OptimStep", 2 * seed + 2, {"learning_rate": 0.01})]
    random.Random(0).shuffle(calls := calls * 3)
    await asyncio.gather(*(shuffled.send(verb, number, **fields) for verb, number, fields in calls))
    await shuffled.send("OptimStep", 6, learning_rate=0.01)
    shuffled.sequence = 6
    assert (
        await logprobs(shuffled)
        == await logprobs(plain)
        != await logprobs(await served.create("c"))
    )


BAD_BRANCHES = {
    "token ids must be": {"prompt": [1], "tokens": [999], "targets": [0]},
    "rising": {"prompt": [1], "tokens": [3, 4], "targets": [1, 1]},
    "needs a prompt": {"tokens": [3], "targets": [0]},
    "takes 200 in a branch": {"prompt": [1] * 300, "tokens": [3], "targets": [0]},
    "a label": {"prompt": [1], "tokens": [3], "targets": [0], "labels": [1, 2]},
}


async def test_a_bad_batch_or_an_overflow_changes_no_weights_here_or_elsewhere(served):
    alone, beside, bad = [
        await served.create(name, "blue" if name == "c" else "red") for name in "abc"
    ]
    await step(alone)
    await beside.send("ForwardBackward", samples=samples(), loss=ENTROPY)
    before = await logprobs(bad)
    for reason, branch in BAD_BRANCHES.items():
        await bad.send("ForwardBackward", samples=samples(), loss=ENTROPY)
        code, text = await refusal(
            bad.send("ForwardBackward", samples=[{"branches": [branch]}], loss=ENTROPY)
        )
        assert code == StatusCode.INVALID_ARGUMENT and "sample 0" in text and reason in text
        assert "discarded" in (await refusal(bad.send("OptimStep", learning_rate=1)))[1]
    for loss, columns in (
        ({"name": "gspo"}, ()),
        (ENTROPY, ("advantages",)),
        ({"name": "ppo"}, ()),
    ):
        _, text = await refusal(bad.send("Forward", samples=samples(0, *columns), loss=loss))
        assert ("gspo" if loss["name"] == "gspo" else "advantages") in text
    huge = samples(0, "advantages", "sampler_log_probs")
    huge[0]["columns"]["sampler_log_probs"].values[0] = -1e30
    await bad.send("ForwardBackward", samples=huge, loss={"name": "importance_sampling"})
    assert not torch.tensor((await bad.send("OptimStep", learning_rate=1)).grad_norm).isfinite()
    await beside.send("OptimStep", learning_rate=0.01)
    assert await logprobs(bad) == before and await logprobs(beside) == await logprobs(alone)


async def test_a_saved_state_goes_on_exactly_is_the_teams_and_exports(served, tiny, tmp_path):
    first = await served.create("a", lora=EVERY_LAYER)
    await step(first)
    state = (await first.send("SaveState", label="one", with_optimizer=True)).state
    at_one = await logprobs(first)
    again = first.send("SaveState", label="one", with_optimizer=True)
    assert (await refusal(again))[0] == StatusCode.ALREADY_EXISTS
    resumed = await served.create("b", state=state.name, with_optimizer=True)
    fresh = await served.create("c", state=state.name)
    for adapter in (first, resumed, fresh):
        await step(adapter, 1)
    assert await logprobs(first) == await logprobs(resumed) != await logprobs(fresh)

    blue = served.stubs["blue"]
    for call in (
        served.create("d", "blue", state=state.name),
        blue.ListStates(pb.ListStatesRequest(name="teams/red/runs/a")),
        blue.DeleteState(pb.DeleteStateRequest(name=state.name)),
        blue.Forward(pb.ForwardRequest(adapter=first.name, sequence=1)),
        blue.KeepAdapters(pb.KeepAdaptersRequest(prefix="teams/red/adapters/", drop=True)),
    ):
        assert (await refusal(call))[0] == StatusCode.PERMISSION_DENIED

    run = await served.state.run("teams/red/runs/a")
    assert run.state == runs_pb2.RUN_STATE_SUCCEEDED
    export(f"{run.directory}@1", tmp_path / "merged")
    ids, _ = rows(9)[0]
    merged = plain_log_probs(plain_model(tmp_path / "merged"), ids[:2], ids[2:])
    assert merged.tolist() == pytest.approx(at_one[0], abs=1e-4)

    await served.adapters.tidy(time.monotonic() + 3600)
    code, text = await refusal(logprobs(first))
    assert code == StatusCode.NOT_FOUND and state.name in text


async def test_states_count_towards_the_quota_and_expire(served):
    adapter, listing = await served.create("a"), pb.ListStatesRequest(name="teams/red/runs/a")
    await adapter.send("SaveState", label="brief", ttl_seconds=0.5)
    await adapter.send("SaveState", label="kept")
    served.state.registry.set_team(teams_pb2.Team(name="teams/red", max_bytes=1000, max_runs=1))
    assert "no room" in (await refusal(adapter.send("SaveState", label="more")))[1]
    await served.create("b")
    assert "has its 2 adapters" in (await refusal(served.create("c")))[1]
    await asyncio.sleep(0.5)
    assert [state.label for state in (await adapter.stub.ListStates(listing)).states] == ["kept"]


async def test_adapters_hold_no_copy_of_the_base(served):
    await served.create("a")
    await served.create("b", "blue", lora={"rank": 8})
    base = {p.untyped_storage() for p in served.base.model.parameters()}
    for tenant in served.adapters._tenants.values():
        frozen = [p for p in tenant.adapter.policy.model.parameters() if not p.requires_grad]
        assert {p.untyped_storage() for p in frozen} == base


async def test_teams_get_the_device_by_their_weights(served, monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(
        "groupmesh_trainer.shared.device.time", type("", (), {"monotonic": lambda: clock[0]})
    )
    served.device.weights.update({"teams/red": 3, "teams/blue": 1})

    def work(team):
        clock[0] += 1
        order.append(team)

    async def keep_busy(team):
        while len(order) < 80:
            await served.device.run(f"teams/{team}", lambda: work(team))

    await asyncio.gather(keep_busy("red"), *(keep_busy("blue") for _ in range(5)))
    assert 57 <= order[:80].count("red") <= 63


async def submitted(served, model, name, dotted):
    runs, content = RunServiceStub(served.coordinator), b"question,answer\na,1\n"
    upload = {"folder": "f", "name": "rows.csv", "size": len(content), "content": content}
    path = (await runs.UploadFile([runs_pb2.UploadFileRequest(parent="teams/red", **upload)])).path
    spec = json.dumps(settings(model, data__train=path, rollout__prompt_length=20, **dotted))
    request = runs_pb2.CreateRunRequest(parent="teams/red", run_id=name, config_json=spec)
    return (await runs.CreateRun(request)).run


async def test_runs_learn_the_same_in_company_as_with_a_trainer_of_their_own(served, tiny):
    batches = [random_groups(seed=n, first_slot=4 * n) for n in range(3)]
    loop, jobs, expected = asyncio.get_running_loop(), [], []
    for rank, case in enumerate(("extra terms", "epochs", "ppo", "score centering"), 2):
        keys = CASES[case] | {"trainer__lora": {"rank": rank}, "trainer__learning_rate": 0.01}
        run = await submitted(served, tiny(), f"r{rank}", keys)
        config = Config.model_validate_json(run.config_json)
        own = Learner(config, Ranks(CPU))
        expected.append(list(map(own.learn, batches)))

        def learn(run=run, config=config):
            link = Link(served.address, run.name, "", loop=loop)
            remote = RemoteLearner(config, "float32", served.stubs["admin"], link, lambda: False)
            return list(map(remote.learn, batches))

        jobs.append(learn)
    for found, wanted in zip(
        await asyncio.gather(*map(asyncio.to_thread, jobs)), expected, strict=True
    ):
        for ours, theirs in zip(found, wanted, strict=True):
            assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-5, nan_ok=True)
