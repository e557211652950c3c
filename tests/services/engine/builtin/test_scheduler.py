import random
import shutil

import grpc
import pytest
import torch

from groupmesh.formats.policies import policy_folder
from groupmesh.v1 import types_pb2 as pb
from groupmesh_services.engine.builtin.tuned import TunedRunner
from tests.support.builders import random_groups
from tests.support.gradients import make_learner
from tests.support.models import ARCHITECTURES, FUSED, TUNED, plain_log_probs, plain_model
from tests.support.schedulers import Driver, gap


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rows_that_join_and_leave_get_plain_transformers_logprobs(tiny, architecture):
    driver, requests = Driver(tiny(architecture)), []
    assert isinstance(driver.scheduler.runner, TunedRunner) == (architecture in TUNED)
    prompts = [[5, 6, 7], [9], list(range(20, 45))]
    for seed, length in enumerate([3, 90, 1, 7, 12, 2, 30, 9, 9, 4, 15, 6, 20, 8]):
        prompt, temperature = prompts[seed % 3], (0.6, 1.0, 1.3, 1.0)[seed % 4]
        requests.append(
            (prompt, length, temperature, driver.submit(prompt, length, seed, temperature))
        )
        driver.advance(steps=2 * (seed % 5 == 4))
    driver.advance()
    model = plain_model(tiny(architecture))
    for prompt, length, temperature, (result,) in requests:
        assert (len(result.token_ids), result.finish_reason) == (length, pb.FINISH_REASON_LENGTH)
        expected = plain_log_probs(model, prompt, result.token_ids, temperature)
        assert list(result.logprobs) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_bfloat16_is_close_to_plain_float32(tiny, kind):
    result = Driver(tiny(kind), torch.bfloat16).sample([5, 6, 7], 30)
    expected = plain_log_probs(plain_model(tiny(kind)), [5, 6, 7], result.token_ids)
    assert list(result.logprobs) == pytest.approx(expected.tolist(), abs=0.05)


def test_a_prompt_is_prefilled_once_even_for_a_late_sibling(tiny):
    driver = Driver(tiny())
    early = [driver.submit([5, 6, 7, 8], 10, seed) for seed in range(4)]
    driver.advance(steps=3)
    late = driver.submit([5, 6, 7, 8], 10, seed=0)
    driver.advance()
    assert driver.scheduler.runner.prefilled_tokens == 4
    assert late[0].token_ids == early[0][0].token_ids
    assert len({tuple(result.token_ids) for (result,) in early}) == 4


def test_greedy_sampling_matches_generate(tiny):
    expected = plain_model(tiny()).generate(
        torch.tensor([[5, 6]]), max_new_tokens=9, do_sample=False
    )
    assert Driver(tiny()).sample([5, 6], 9, temperature=0).token_ids == expected[0, 2:].tolist()


def test_the_models_generation_config_changes_nothing(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 2}')
    assert Driver(folder).sample([5], 20) == Driver(tiny()).sample([5], 20)


def test_any_stop_id_ends_the_sample_and_is_kept(tiny):
    driver = Driver(tiny())
    free = driver.sample([5], 10).token_ids
    stopped = driver.sample([5], 10, stop_token_ids=[999, free[4]])
    assert (stopped.token_ids, stopped.finish_reason) == (free[:5], pb.FINISH_REASON_STOP)


def test_a_cancelled_request_gives_its_place_to_the_next(tiny):
    driver = Driver(tiny(), max_requests=1)
    first, second = driver.submit([5], 200, chunk_tokens=1), driver.submit([6], 1)
    driver.advance(steps=3)
    assert not second
    driver.jobs[0].done = True
    driver.advance(steps=2)
    assert second and len(first) <= 4


@pytest.mark.parametrize(("temperature", "top_p"), [(0.6, 1), (1, 1), (1.3, 1), (0.6, 0.7)])
def test_the_trainers_ratio_is_one_under_any_sampling(tiny, temperature, top_p):
    options = {"rollout__temperature": temperature, "rollout__top_p": top_p}
    learner = make_learner(tiny(), trainer__lora=None, **options)
    assert gap(learner, [5, 6], Driver(tiny()).sample([5, 6], 40, 0, temperature, top_p)) < 1e-4


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all weights"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "gpt_oss", "qwen3_5_moe_text"])
def test_each_published_version_is_what_samples(tiny, tmp_path, architecture, lora):
    learner = make_learner(tiny(architecture), trainer__lora=lora, trainer__learning_rate=0.01)
    driver = Driver(tiny(architecture))
    base = driver.sample([5, 6], 12)
    for step in (1, 2):
        learner.learn(random_groups(first_slot=4 * step - 4))
        policy = learner.publish(tmp_path / str(step), pb.PolicyVersion(step=step))
        # With another version waiting on either side of it.
        results = [driver.submit([5, 6], 12, policy=p) for p in (None, policy, None)]
        driver.advance()
        for (result,) in results[::2]:
            assert list(result.logprobs) == pytest.approx(list(base.logprobs), abs=1e-4)
        assert gap(learner, [5, 6], base) > 0.01
        assert gap(learner, [5, 6], results[1][0]) < 1e-4
    restarted = Driver(tiny(architecture))
    assert gap(learner, [5, 6], restarted.sample([5, 6], 12, policy=policy)) < 1e-4


def test_weights_that_cannot_load_are_refused_and_never_ignored(tiny, tmp_path):
    policy = make_learner(tiny("gpt2")).publish(tmp_path / "a", pb.PolicyVersion())
    driver = Driver(tiny())
    assert "another model" in str(driver.sample([5], 2, policy=policy))
    (policy_folder(policy) / "adapter_model.safetensors").write_bytes(b"torn")
    assert "digest" in str(driver.sample([5], 2, policy=policy))
    shutil.rmtree(policy_folder(policy))
    assert driver.sample([5], 2, policy=policy).code == grpc.StatusCode.NOT_FOUND
    assert len(driver.sample([5], 2).token_ids) == 2


@pytest.mark.parametrize("compiler", ["cc", "false"], ids=["compiled", "in torch"])
@pytest.mark.parametrize(("seed", "kind"), [*enumerate(["qwen2", "gpt_oss", "qwen3_5_text"])])
def test_later_turns_of_several_adapters_at_once_get_their_own_logprobs(
    tiny, tmp_path, seed, kind, compiler, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    chance, driver = random.Random(seed), Driver(tiny(kind), max_requests=7)
    assert driver.scheduler.runner._shares_prefixes == (compiler == "cc")
    learners = [
        make_learner(tiny(kind), seed=n, trainer__lora=lora)
        for n, lora in enumerate([{}, {"rank": 2, "targets": ["v_proj", "o_proj"]}])
    ]
    policies = [
        one.publish(tmp_path / str(n), pb.PolicyVersion(run=str(n)))
        for n, one in enumerate(learners)
    ]
    start = [chance.randrange(3, 270) for _ in range(70)]
    contexts = [(n % 2, [*start[: chance.choice([5, 70])], n // 6]) for n in range(18)]
    for _ in range(3):
        results = []
        for owner, context in contexts:
            results.append(
                driver.submit(
                    context, chance.randint(1, 20), chance.getrandbits(32), policy=policies[owner]
                )
            )
            driver.advance(steps=chance.choice([0, 0, 0, 3]))
        driver.advance()
        for (owner, context), (result,) in zip(contexts, results, strict=True):
            assert gap(learners[owner], context, result) < 1e-4
            context += [*result.token_ids, *range(3, chance.randint(3, 25))]


@pytest.mark.parametrize(("kind", "cached"), [("llama", 93), ("qwen3_5_text", 96)])
def test_a_later_turn_computes_only_what_is_new_and_only_for_its_own_team(tiny, kind, cached):
    driver, context = Driver(tiny(kind)), list(range(3, 71))
    first = driver.sample(context, 30, team="a")
    context += [*first.token_ids, 5, 6]
    assert first.cached_tokens == 0 and driver.sample(context, 1, team="a").cached_tokens == cached
    assert driver.sample(context, 1, team="b").cached_tokens == 0


def test_the_prefix_cache_keeps_to_its_budget_and_sleep_frees_it(tiny):
    driver = Driver(tiny(), prefix_cache_mb=1)
    for token in range(3, 40):
        before = driver.sample([token] * 200, 2)
    assert 2**19 < driver.scheduler.status().cache_bytes <= 2**20
    driver.scheduler.release_memory()
    assert driver.scheduler.status().cache_bytes == 0
    assert driver.sample([token] * 200, 2) == before


@pytest.mark.parametrize(
    ("architecture", "compiler"), [("llama", "cc"), ("llama", "false"), ("gpt2", "false")]
)
def test_an_adapter_below_the_rounding_of_bfloat16_weights_still_counts(
    tiny, tmp_path, architecture, compiler, monkeypatch
):
    """The layer's inputs are all near 32. Its rows are ±1, and cancel. The adapter adds 1/1024 to
    each weight, which merging would round away, and so adds 1 to each output."""
    monkeypatch.setenv("CC", compiler)
    folder, model = (
        shutil.copytree(tiny(architecture), tmp_path / "model"),
        plain_model(tiny(architecture)),
    )
    if architecture == "gpt2":
        block, target = model.transformer.h[0], "c_attn"
        block.ln_1.weight.data[:], block.ln_1.bias.data[:] = 0, 32
        block.attn.c_attn.weight.data[::2], block.attn.c_attn.weight.data[1::2] = 1, -1
    else:
        block, target = model.model.layers[0], "v_proj"
        model.model.embed_tokens.weight.data[5], block.input_layernorm.weight.data[:] = 0.1, 32
        block.self_attn.v_proj.weight.data[:, ::2], block.self_attn.v_proj.weight.data[:, 1::2] = (
            1,
            -1,
        )
    model.save_pretrained(folder)
    learner = make_learner(folder, trainer__lora={"rank": 1, "alpha": 1, "targets": target})
    for name, parameter in learner.policy.parameters.items():
        parameter.data[:] = 1 / 32 if ".0." in name else 0
    policy, driver = (
        learner.publish(tmp_path / "a", pb.PolicyVersion()),
        Driver(folder, torch.bfloat16),
    )
    base, adapted = (driver.sample([5], 1, temperature=1, policy=p) for p in (None, policy))
    assert gap(learner, [5], adapted) < 0.03 < 0.1 < gap(learner, [5], base)


def test_a_new_version_replaces_the_last_until_requests_come_back_for_old_ones(tiny, tmp_path):
    driver, learner, held = Driver(tiny()), make_learner(tiny()), []
    policies = {
        name: learner.publish(tmp_path / name, pb.PolicyVersion(run=name[0]))
        for name in ("a1", "a2", "a3", "a4", "a5", "b1")
    }
    for name in ("a1", "a2", "b1", "a3", "a2", "a3", "a4", "a5"):
        assert gap(learner, [5], driver.sample([5], 3, policy=policies[name])) < 1e-4
        held.append(len(driver.scheduler.runner.adapters))
    assert held == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_batch_that_runs_out_of_memory_is_tried_again_only_with_fewer_requests(tiny, caplog):
    driver = Driver(tiny())

    def step(tokens):
        return torch.empty(2**60, dtype=torch.uint8)

    driver.scheduler.runner.step, answers = step, []
    for count in (4, 2, 2):
        results = [driver.submit([5], 2) for _ in range(count)]
        driver.advance()
        answers += {refusal.code.name for (refusal,) in results}
    assert answers == ["UNAVAILABLE", "UNAVAILABLE", "FAILED_PRECONDITION"]
    assert "engine.cache_mb" in str(results[0][0]) and "4 requests, and now takes 2" in caplog.text


@pytest.mark.parametrize("compiler", ["cc", "false"])
def test_weights_that_have_diverged_fail_only_their_own_requests(
    tiny, tmp_path, compiler, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    driver, learner = Driver(tiny()), make_learner(tiny())
    expected = driver.sample([5] * 20, 12)
    next(iter(learner.policy.parameters.values())).data.fill_(torch.nan)
    policy = learner.publish(tmp_path / "nan", pb.PolicyVersion(run="bad"))
    results = [
        driver.submit([5] * n, 12, policy=p) for n, p in ((30, policy), (20, None), (21, None))
    ]
    driver.advance()
    assert results[0][0].code == grpc.StatusCode.FAILED_PRECONDITION
    assert results[1][0].token_ids == expected.token_ids and results[2][0].finish_reason


@pytest.mark.parametrize("architecture", FUSED)
def test_a_checkpoint_of_16_bits_is_computed_in_32_beside_its_adapters(
    tiny, tmp_path, architecture
):
    folder = shutil.copytree(tiny(architecture), tmp_path / "model")
    plain_model(folder).bfloat16().save_pretrained(folder)
    driver, learner = Driver(folder), make_learner(folder, trainer__learning_rate=0.01)
    whole = make_learner(folder, trainer__lora=None, trainer__learning_rate=0.01)
    for step, trained in enumerate([learner, learner, whole, learner]):
        trained.step = 0
        trained.learn(random_groups())
        policy = trained.publish(tmp_path / str(step), pb.PolicyVersion(step=step))
        assert gap(trained, [5, 6], driver.sample([5, 6], 20, policy=policy)) < 1e-4
        assert len(driver.scheduler.runner.adapters) == (trained is learner)
        if trained is whole:  # An adapter that fails to load must leave no other weights behind.
            gone = pb.PolicyVersion(uri="file:///gone", kind=pb.WEIGHTS_KIND_LORA)
            assert driver.sample([5], 1, policy=gone).code == grpc.StatusCode.NOT_FOUND
            results = driver.submit([5, 6], 20, policy=policy), driver.submit([5], 20)
            driver.advance()
            assert gap(whole, [5, 6], results[0][0]) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "compiler"), [("llama", "cc"), ("llama", "false"), ("qwen3_5_text", "cc")]
)
def test_samples_that_have_not_parted_are_computed_once_and_draw_as_they_would_alone(
    tiny, architecture, compiler, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    driver, computed = Driver(tiny(architecture)), []
    decoder = driver.scheduler.runner._decoder
    logits, decoder.logits = decoder.logits, lambda x, *a: computed.append(len(x)) or logits(x, *a)
    asked = [([5, 6 + seed % 2], 6 + seed, seed, 0.05) for seed in range(12)]
    together = [driver.submit(*arguments) for arguments in asked]
    driver.advance()
    assert sum(computed) < 0.9 * sum(len(result.token_ids) for (result,) in together)
    for arguments, (result,) in zip(asked, together, strict=True):
        alone = driver.sample(*arguments)
        assert result.token_ids == alone.token_ids
        assert list(result.logprobs) == pytest.approx(list(alone.logprobs), abs=1e-3)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_prompts_that_start_alike_are_scored_as_by_plain_transformers(tiny, kind):
    driver, model, start = Driver(tiny(kind)), plain_model(tiny(kind)), list(range(10, 45))
    answers = [[7, 8, 9], [7, 8], [6] * 20]
    results = [driver.submit(start + own, 0, prompt_logprobs=len(own)) for own in answers]
    driver.advance()
    for own, (result,) in zip(answers, results, strict=True):
        expected = plain_log_probs(model, start, own).tolist()
        assert list(result.prompt_logprobs) == pytest.approx(expected, abs=1e-4)
    assert driver.scheduler.runner.prefilled_tokens < 2 * len(start)
