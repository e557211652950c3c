import gc

import pytest
import torch

from groupmesh.v1.types_pb2 import PolicyVersion
from groupmesh_services.engine.builtin import graphs, operations, triton_operations
from groupmesh_services.engine.builtin.operations import Heads
from groupmesh_services.engine.builtin.triton_operations import TritonOperations
from groupmesh_trainer.distributed.ranks import Ranks
from tests.support.gradients import make_learner
from tests.support.models import ARCHITECTURES, TUNED, make_model
from tests.support.pretend_cuda import activity, allocated_bytes
from tests.support.pretend_cuda.graphs import Graph
from tests.support.schedulers import Driver, gap

pytestmark = [pytest.mark.pretend_gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Triton's interpreter is slow, so it has one layer and one key head."""
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    return make_model(tmp_path_factory.mktemp("model"), "qwen3", **shape)


def published(model, folder, **options):
    learner = make_learner(model, **options)
    return learner, learner.publish(folder, PolicyVersion(run=folder.name))


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Heads(7, 1, 64), torch.bfloat16),
        (Heads(4, 2, 24), torch.half),
        (Heads(2, 2, 8), torch.float),
    ],
    ids=str,
)
def test_the_kernels_compute_what_torch_does(gpu, heads, dtype):
    triton_operations.compare_with_torch(heads, dtype, gpu)
    wide = torch.randn(2, 2 * 1100).to(gpu)
    torch.testing.assert_close(
        TritonOperations(heads).swiglu(wide), operations.Operations(heads).swiglu(wide)
    )


def test_graphs_follow_rows_and_adapters_that_come_and_go(model, gpu, tmp_path):
    driver = Driver(model, device=gpu)
    owners = [
        published(model, tmp_path / "a"),
        published(model, tmp_path / "b", seed=1, trainer__lora={"rank": 2, "targets": "v_proj"}),
        (make_learner(model, trainer__lora=None), None),
    ]
    contexts = [(owner, [*range(5, 25), n % 2]) for n, owner in enumerate([0, 0, 0, 1, 2])]
    replays = Graph.replays
    for _ in range(2):
        results = []
        for n, (owner, context) in enumerate(contexts):
            results.append(driver.submit(context, 3 + n % 3, n // 3, policy=owners[owner][1]))
            driver.advance(steps=int(n == 2))
        driver.advance()
        for (owner, context), (result,) in zip(contexts, results, strict=True):
            assert gap(owners[owner][0], context, result) < 1e-4
            context += [*result.token_ids, 7]
    assert driver.scheduler.path == "Triton kernels, CUDA graphs" and Graph.replays > replays + 8


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_transformers_layers_take_the_kernels_and_if_they_can_graphs(gpu, tmp_path, kind):
    model = make_model(tmp_path / "model", kind, num_key_value_heads=1)
    driver, (learner, policy) = Driver(model, device=gpu), published(model, tmp_path / "a")
    results = [driver.submit([5, 6, 7, 8], 5, seed, policy=policy) for seed in range(2)]
    driver.advance()
    assert all(gap(learner, [5, 6, 7, 8], result) < 1e-4 for (result,) in results)
    assert driver.scheduler.path == "Triton kernels" + ", CUDA graphs" * (kind == "gemma3_text")


def test_a_token_takes_one_replay_and_one_sync_and_a_new_version_no_capture(model, gpu, tmp_path):
    driver, captures = Driver(model, device=gpu), []
    for seed in (1, 2):
        learner, policy = published(model, tmp_path / str(seed), seed=seed)
        results = [driver.submit([5, 6], 6, n, n / 2, policy=policy) for n in range(2)]
        driver.advance(steps=2)
        before = activity["sync"], Graph.replays
        driver.advance(steps=3)
        assert (activity["sync"], Graph.replays) == (before[0] + 3, before[1] + 3)
        driver.advance()
        captures.append(Graph.captures)
        assert gap(learner, [5, 6], driver.sample([5, 6], 3, policy=policy)) < 1e-4
        assert all(result.finish_reason for (result,) in results)
    assert captures[0] == captures[1]


def test_an_adapter_that_has_diverged_spoils_no_other_row_of_a_graph(model, gpu, tmp_path):
    driver, learner = Driver(model, device=gpu), make_learner(model)
    expected = driver.sample([5], 3)
    policy = learner.publish(tmp_path / "a", PolicyVersion())
    results = [driver.submit([5], 3, policy=p) for p in (policy, None)]
    driver.advance(steps=1)
    for adapter in driver.scheduler.runner.adapters.values():
        next(iter(adapter.fused.values())).up.data[:] = torch.nan
    driver.advance()
    assert "not finite" in str(results[0][0]) and results[1][0].token_ids == expected.token_ids


@pytest.mark.parametrize("architecture", [None, "gpt2"], ids=["tuned", "generic"])
def test_the_card_holds_one_copy_and_sleep_gives_it_back(tiny, model, gpu, tmp_path, architecture):
    folder = tiny(architecture) if architecture else model
    learner = make_learner(folder, trainer__lora=None)
    size = sum(parameter.nbytes for parameter in learner.policy.parameters.values())
    gc.collect()
    empty, driver = allocated_bytes(), Driver(folder, device=gpu)
    driver.scheduler.residency.load_base()
    assert size <= allocated_bytes() - empty < 1.02 * size
    for step in (1, 2):
        next(iter(learner.policy.parameters.values())).data *= 1.5
        policy = learner.publish(tmp_path / str(step), PolicyVersion(step=step))
        assert gap(learner, [5], driver.sample([5], 3, policy=policy)) < 1e-4
    driver.scheduler.release_memory()
    assert allocated_bytes() - empty < 0.01 * size
    assert gap(learner, [5], driver.sample([5], 3, policy=policy)) < 1e-4


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_samples_without_the_fast_paths(
    tiny, gpu, tmp_path, architecture, caplog
):
    driver, options = Driver(tiny(architecture), device=gpu), {"rollout__top_p": 0.9}
    learner, policy = published(tiny(architecture), tmp_path / "a", **options)
    results = [driver.submit([5, 6], 3 + n, n, top_p=0.9, policy=policy) for n in range(3)]
    driver.advance()
    assert all(gap(learner, [5, 6], result) < 1e-4 for (result,) in results)
    assert ("Triton kernels steps aside" in caplog.text) == (architecture in TUNED)
    assert "Triton" not in driver.scheduler.path


@pytest.mark.usefixtures("without_triton")
def test_a_tensor_that_is_left_on_the_host_fails_the_batch(model, gpu, monkeypatch):
    mask = operations.KVCache.step_mask
    monkeypatch.setattr(operations.KVCache, "step_mask", lambda *a, **k: mask(*a, **k).cpu())
    assert "at least two devices" in str(Driver(model, device=gpu).sample([5], 2))


def test_kernels_that_compute_something_else_step_aside(model, gpu, monkeypatch, caplog):
    gate = TritonOperations.swiglu
    monkeypatch.setattr(TritonOperations, "swiglu", lambda self, both: gate(self, both.flip(1)))
    result = Driver(model, device=gpu).sample([5], 3)
    assert gap(make_learner(model, trainer__lora=None), [5], result) < 1e-4
    assert "Triton kernels steps aside" in caplog.text


@pytest.mark.parametrize("fault", ["a stale adapter", "a sync in a later capture"])
def test_graphs_step_aside_if_they_differ_or_fail(model, gpu, tmp_path, fault, monkeypatch, caplog):
    if fault == "a stale adapter":
        monkeypatch.setattr(graphs._HeldAdapter, "take", lambda *arguments: None)
    driver = Driver(model, device=gpu)
    driver.scheduler.residency.load_base()
    if fault != "a stale adapter":
        gate = TritonOperations.swiglu
        monkeypatch.setattr(
            TritonOperations, "swiglu", lambda self, x: x.tolist() and gate(self, x)
        )
    learner, policy = published(model, tmp_path / "a")
    assert gap(learner, [5], driver.sample([5], 3, policy=policy)) < 1e-4
    assert driver.scheduler.path == "Triton kernels" and "CUDA graphs steps aside" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_prompt_logprobs_and_top_k_are_those_of_a_cpu(tiny, gpu, architecture):
    fields = {"prompt_logprobs": 3, "top_k": 4, "top_logprobs": 2}
    ours, plain = (
        Driver(tiny(architecture), **place).sample([5, 6, 7, 8, 9], 2, **fields)
        for place in ({"device": gpu}, {})
    )
    assert ours.top_token_ids == plain.top_token_ids and len(ours.prompt_logprobs) == 3
    for name in ("prompt_logprobs", "top_logprobs"):
        assert list(getattr(ours, name)) == pytest.approx(list(getattr(plain, name)), abs=1e-4)


@pytest.mark.usefixtures("without_triton")
def test_a_grammars_masks_reach_the_device_in_the_engine_and_in_the_trainer(model, gpu):
    grammar = "start: /[a-f]{3}/"
    result = Driver(model, device=gpu).sample([5], 3, grammar=grammar)
    assert gap(make_learner(model, Ranks(gpu)), [5], result, grammar) > 0  # Its adapter is not 0.
    assert gap(make_learner(model, Ranks(gpu), trainer__lora=None), [5], result, grammar) < 1e-4
