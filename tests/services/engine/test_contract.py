"""What every engine does, through a real engine process. GROUPMESH_TEST_VLLM adds vLLM."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from grpc import StatusCode
from grpc.aio import AioRpcError

from groupmesh import rpc
from groupmesh.models.chat import ChatFormat
from groupmesh.tools.constraints import ToolChoice, reply_grammar
from groupmesh.v1 import engines_pb2
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.engines_pb2_grpc import EngineServiceStub
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support.builders import make_config, random_groups
from tests.support.engines import ENGINES, WIDE_HEADS, engine_process
from tests.support.gradients import make_learner
from tests.support.models import TURN_END, VOCABULARY, make_model, plain_log_probs, plain_model
from tests.support.schedulers import gap

SAMPLING = {"temperature": 1, "top_p": 1, "max_tokens": 5, "top_k": 0, "top_logprobs": 0}
# Longer than a block of either prefix cache.
LONG = list(range(10, 110))


@pytest.fixture(scope="module", params=ENGINES, ids=lambda engine: engine["kind"])
def process(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    model = make_model(folder / "model", **WIDE_HEADS)
    (model / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 2, "eos_token_id": 1}'
    )
    with engine_process(folder, make_config(model, engine=request.param)) as address:
        yield SimpleNamespace(address=address, model=model)


@pytest.fixture
async def engine(process):
    async with rpc.connect(process.address) as channel:
        stub, control = GenerationServiceStub(channel), EngineServiceStub(channel)

        def request(token_ids=(5,), policy=None, seed=0, **fields):
            sampling = {key: fields.pop(key, usual) for key, usual in SAMPLING.items()}
            return GenerateRequest(
                token_ids=token_ids, policy=policy, seed=seed, sampling=sampling, **fields
            )

        def stream(*arguments, **fields):
            return stub.Generate(request(*arguments, **fields))

        async def sample(*arguments, **fields):
            return await stream(*arguments, **fields).read()

        async def status():
            return (await control.GetStatus(engines_pb2.GetStatusRequest())).status

        yield SimpleNamespace(
            stream=stream, sample=sample, status=status, control=control, model=process.model
        )


def trainer(engine, tmp_path, lora, **dotted):
    learner = make_learner(
        engine.model, trainer__lora=lora, trainer__learning_rate=0.01, engine__probe=True, **dotted
    )

    def step():
        learner.learn(random_groups(first_slot=4 * learner.step))
        version = pb.PolicyVersion(run=tmp_path.name, step=learner.step)
        return learner.publish(tmp_path / str(learner.step), version)

    return learner, step


@pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.3])
async def test_logprobs_are_those_of_the_distribution_asked_for(engine, temperature):
    result = await engine.sample([5, 6], temperature=temperature, max_tokens=40)
    expected = plain_log_probs(
        plain_model(engine.model), [5, 6], result.token_ids, temperature or 1
    )
    assert list(result.logprobs) == pytest.approx(expected.tolist(), abs=2e-3)


async def test_a_nucleus_is_renormalised_as_the_trainer_does(engine):
    learner = make_learner(engine.model, trainer__lora=None, rollout__top_p=0.7)
    assert gap(learner, [5, 6], await engine.sample([5, 6], top_p=0.7, max_tokens=30)) < 2e-3


@pytest.mark.parametrize("top_p", [1, 0.7])
async def test_top_k_is_renormalised_as_the_trainer_does(engine, top_p):
    learner = make_learner(engine.model, trainer__lora=None, rollout__top_k=5, rollout__top_p=top_p)
    result = await engine.sample([5, 6], top_k=5, top_p=top_p, max_tokens=30)
    assert gap(learner, [5, 6], result) < 2e-3


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_p": 0.8, "top_k": 20}])
async def test_a_grammars_mask_is_renormalised_as_the_trainer_does(engine, settings):
    chat, text = ChatFormat(engine.model), {"type": "string", "maxLength": 8}
    schema = {"type": "array", "items": text, "minItems": 2, "maxItems": 2}
    grammar = reply_grammar(chat, "hermes", schema, [], ToolChoice(), "none")
    fields = {"stop_token_ids": chat.stop_ids, "max_tokens": 200, **settings}
    free, *results = await asyncio.gather(
        engine.sample([5, 6], **fields),
        *(engine.sample([5, 6], seed=seed, grammar=grammar, **fields) for seed in range(4)),
    )
    rollout = {f"rollout__{key}": value for key, value in settings.items()}
    learner = make_learner(engine.model, trainer__lora=None, **rollout)
    assert not free.constrained and gap(learner, [5, 6], free) < 1e-3
    for result in results:
        assert result.constrained and result.token_ids[-1] == TURN_END
        assert len(json.loads(chat.decode(result.token_ids))) == 2
        assert gap(learner, [5, 6], result, grammar) < 1e-3 < 1 < gap(learner, [5, 6], result)


@pytest.mark.parametrize("grammar", ["start: nothing", "x" * 2**19], ids=["bad", "large"])
async def test_a_grammar_that_cannot_be_used_is_refused(engine, grammar):
    with pytest.raises(AioRpcError, match="rammar") as caught:
        await engine.sample(grammar=grammar)
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("top_k", [0, 2])
async def test_the_likeliest_tokens_are_reported_under_the_distribution_asked_for(engine, top_k):
    result = await engine.sample([5, 6], temperature=0.7, top_logprobs=3, top_k=top_k)
    logits = plain_model(engine.model)(torch.tensor([[5, 6, *result.token_ids]])).logits[0, 1:-1]
    kept = (logits / 0.7).topk(top_k or VOCABULARY)
    ids, found = (torch.tensor(x).view(-1, 3) for x in (result.top_token_ids, result.top_logprobs))
    assert torch.equal(ids[:, : top_k or 3], kept.indices[:, :3])
    assert torch.allclose(found[:, : top_k or 3], kept.values.log_softmax(-1)[:, :3], atol=2e-3)
    assert not top_k or (found[:, 2] == -9999).all()


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_a_prompts_logprobs_are_the_models_own_whatever_is_cached(engine, max_tokens):
    await engine.sample(LONG)
    asked = [(LONG, 99), (LONG, 1), ([*LONG[:70], 7, 8], 2), ([*LONG[:70], 9, 8], 2), ([5, 6], 1)]
    settings = {"max_tokens": max_tokens, "temperature": 0.5, "top_p": 0.5}
    results = await asyncio.gather(
        *(engine.sample(ids, prompt_logprobs=count, **settings) for ids, count in asked)
    )
    model = plain_model(engine.model)
    for (ids, count), result in zip(asked, results, strict=True):
        expected = plain_log_probs(model, ids[:-count], ids[-count:]).tolist()
        assert list(result.prompt_logprobs) == pytest.approx(expected, abs=2e-3)
        assert len(result.token_ids) == max_tokens and result.finish_reason


@pytest.mark.parametrize(
    "fields",
    [{"prompt_logprobs": 2}, {"prompt_logprobs": 1, "chunk_tokens": 1}, {"top_logprobs": 21}],
)
async def test_logprobs_that_cannot_be_given_are_refused(engine, fields):
    with pytest.raises(AioRpcError, match="_logprobs") as caught:
        await engine.sample([5, 6], **fields)
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT


async def test_seeds_differ_and_repeat_and_the_models_own_settings_are_ignored(engine):
    results = await asyncio.gather(
        *(engine.sample(seed=seed, temperature=2) for seed in [*range(16), 0])
    )
    assert results[0].token_ids == results[-1].token_ids
    assert len({result.token_ids[0] for result in results}) > 8


async def test_chunks_add_up_and_ids_beyond_the_tokenizer_are_accepted(engine):
    whole = await engine.sample([VOCABULARY - 1], max_tokens=60)
    chunks = [
        chunk async for chunk in engine.stream([VOCABULARY - 1], max_tokens=60, chunk_tokens=2)
    ]
    assert (
        len(chunks) > 1
        and [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    )
    assert [c.finish_reason for c in chunks] == [0] * (len(chunks) - 1) + [pb.FINISH_REASON_LENGTH]


async def test_a_stop_id_is_kept_and_a_full_context_is_reason_length(engine):
    free = (await engine.sample(max_tokens=10)).token_ids
    stopped = await engine.sample(max_tokens=10, stop_token_ids=[free[4]])
    assert stopped.token_ids == free[: free[:].index(free[4]) + 1]
    assert stopped.finish_reason == pb.FINISH_REASON_STOP
    full = await engine.sample([5] * 250, max_tokens=100)
    assert (len(full.token_ids), full.finish_reason) == (6, pb.FINISH_REASON_LENGTH)


async def test_bad_requests_get_their_codes(engine):
    absent = {"uri": "file:///absent", "kind": pb.WEIGHTS_KIND_LORA}
    for fields, reason in [
        ({"token_ids": []}, "empty"),
        ({"token_ids": [5] * 256}, "context is 256"),
        ({"token_ids": [VOCABULARY]}, "token ids"),
        ({"token_ids": [-1]}, "token ids"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"policy": {"base_revision": "abc"}}, "base model"),
        ({"policy": absent}, "cannot load"),
        ({"policy": absent | {"kind": pb.WEIGHTS_KIND_FULL}}, "cannot load"),
    ]:
        with pytest.raises(AioRpcError, match=reason) as caught:
            await engine.sample(**fields)
        assert caught.value.code() == (
            StatusCode.NOT_FOUND if "load" in reason else StatusCode.INVALID_ARGUMENT
        )
    assert await engine.sample()


async def test_cancelling_frees_the_request(engine):
    stream = engine.stream(max_tokens=250, chunk_tokens=1)
    await stream.read()
    stream.cancel()
    async with asyncio.timeout(30):
        while (await engine.status()).requests:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
async def test_after_an_update_under_load_and_after_sleep_no_cache_is_stale(engine, tmp_path, lora):
    (learner, step), policy = trainer(engine, tmp_path, lora), None
    base = await engine.sample(LONG)
    for _ in range(2):
        load = [engine.sample(LONG, policy, seed, max_tokens=100) for seed in range(4)]
        policy = step()
        *_, cold = await asyncio.gather(*load, engine.sample(LONG, policy))
        warm = await engine.sample([*LONG, *cold.token_ids], policy)
        assert cold.policy.step == learner.step and warm.cached_tokens > 60
        assert (
            gap(learner, LONG, cold) < 2e-3 and gap(learner, [*LONG, *cold.token_ids], warm) < 2e-3
        )
    await engine.control.Sleep(engines_pb2.SleepRequest())
    waiting = asyncio.create_task(engine.sample(LONG, policy))
    status = await engine.status()
    assert (
        status.asleep
        and not status.cache_bytes
        and policy.uri in status.policies
        and not waiting.done()
    )
    await engine.control.Wake(engines_pb2.WakeRequest())
    assert gap(learner, LONG, await waiting) < 2e-3
    assert list((await engine.sample(LONG)).logprobs) == pytest.approx(
        list(base.logprobs), abs=2e-3
    )


async def test_full_weights_never_go_back_and_say_which_sampled(engine, tmp_path):
    learner, step = trainer(engine, tmp_path, None)
    old, new = step(), step()
    await engine.sample(policy=new)
    result = await engine.sample(policy=old)
    assert result.policy.step == 2 and gap(learner, [5], result) < 2e-3


async def test_several_runs_adapters_are_served_at_once(engine, tmp_path):
    runs = [trainer(engine, tmp_path / name, {}, seed=seed) for seed, name in enumerate("abc")]
    policies = [step() for _, step in runs]
    results = await asyncio.gather(
        *(engine.sample(LONG, policy, max_tokens=30) for policy in policies)
    )
    assert all(
        gap(learner, LONG, result) < 2e-3
        for (learner, _), result in zip(runs, results, strict=True)
    )


async def test_each_team_has_its_own_prefix_cache(engine):
    teams = ("teams/red", "teams/red", f"teams/{'b' * 63}")
    cached = [(await engine.sample(LONG, team=team)).cached_tokens for team in teams]
    assert [count > 0 for count in cached] == [False, True, False]


async def test_weights_that_are_not_the_trainers_fail_the_probe(engine, tmp_path):
    _, step = trainer(engine, tmp_path, {})
    old, new = step(), step()
    shutil.copytree(tmp_path / "1", tmp_path / "2", dirs_exist_ok=True)
    new.digest = old.digest
    with pytest.raises(AioRpcError, match="does not have the weights of step 2") as caught:
        await engine.sample(policy=new)
    assert caught.value.code() == StatusCode.DATA_LOSS
