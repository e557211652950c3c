"""Scorers behind the real Score stream and real processes."""

import asyncio
import json
import shutil
import socket
import textwrap

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from groupmesh import rpc
from groupmesh.config.loading import validate
from groupmesh.config.rewards import RewardSettings
from groupmesh.errors import UserError
from groupmesh.models.chat import ChatFormat
from groupmesh.runs.evaluation import score_all
from groupmesh.v1.reward_pb2 import ScoreRequest, ScoreResponse
from groupmesh.v1.reward_pb2_grpc import RewardServiceServicer, RewardServiceStub
from groupmesh.v1.types_pb2 import Prompt
from groupmesh_services.reward.rubric import Rubric
from groupmesh_services.reward.servicer import Rewards
from groupmesh_services.worker.run_cache import RunCache
from tests.support.builders import trajectory
from tests.support.engines import ScriptedEngine
from tests.support.models import ARCHITECTURES, EOS, VOCABULARY, make_tokenizer


class Service:
    def __init__(self, channel):
        self.stub = RewardServiceStub(channel)

    async def rewards(self, *responses, truth="4", columns=None, asks="Q", group_size=0, **fields):
        prompt = Prompt(messages=[{"role": "user", "content": asks}], **fields)
        prompt.ground_truth_json, prompt.columns_json = json.dumps(truth), json.dumps(columns or {})
        items = [
            ScoreRequest(id=n, prompt=prompt, trajectory=trajectory([1], [2, 3]), step=7)
            for n in range(len(responses))
        ]
        for item, response in zip(items, responses, strict=True):
            item.trajectory.response, item.group_size = response, group_size
        return await score_all(self.stub, items)

    async def __call__(self, *responses, **options):
        return [r.error or r.value for r in await self.rewards(*responses, **options)]


@pytest.fixture
async def service(serve, tmp_path):
    caches = []

    async def start(reward="r.py", source="", **scoring):
        (tmp_path / "r.py").write_text(textwrap.dedent(source))
        given = {"reward": reward, "scoring": {"workers": 1, **scoring}}
        path = tmp_path / "config.json"
        path.write_text(validate(RewardSettings, given, "test", tmp_path).model_dump_json())
        caches.append(cache := RunCache(lambda config: Rubric.start(config, None), path, None))
        await cache.warm()
        return Service((await serve(Rewards(cache)))[1])

    yield start
    for rubric in (rubric for cache in caches for rubric in cache.built()):
        await rubric.close()


@pytest.mark.parametrize("workers", [0, 2])
async def test_gold_answers_score_one_and_errors_are_not_zero(service, workers):
    score = await service("math", workers=workers)
    assert await score("\\boxed{\\sqrt{16}}", "#### 4", "#### 5") == [1, 1, 0]
    assert "math: ValueError: the ground truth" in (await score("4", truth=None))[0]


async def test_concurrent_callers_share_batches_and_get_their_own_results(service):
    source = """
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": int(s), "size": len(solution_strs)} for s in solution_strs]
    """
    score = await service(source=source, batch_size=4, batch_wait=10)
    results = await asyncio.gather(*(score.rewards(str(n)) for n in range(8)))
    assert [(r.value, r.components["compute_score/size"]) for (r,) in results] == [
        (n, 4) for n in range(8)
    ]


UNRULY = """
import os, time
def one(text):
    print("noise on standard output")
    if text == "hang": time.sleep(600)
    if text == "crash": os._exit(7)
    if text == "swell":
        held = b"x" * 2**29
        time.sleep(600)
    if text == "pid":
        time.sleep(0.2)
        return os.getpid()
    return float(text)
def plain(solution_str): return one(solution_str)
def batch(solution_strs): return [one(text) for text in solution_strs]
"""


@pytest.mark.parametrize("function", ["plain", "batch"])
async def test_capacity_returns_after_more_failures_than_workers(service, function):
    score = await service(f"r.py:{function}", UNRULY, workers=2, timeout=2, memory_mb=200)
    results = await score("1", "hang", "2", "crash", "swell", "3", "crash", "hang", "oops", "4")
    assert [r for r in results if not isinstance(r, str)] == [1, 2, 3, 4]
    reasons = ["timeout", "exit code 7", "memory_mb", "exit code 7", "timeout", "ValueError"]
    errors = [r for r in results if isinstance(r, str)]
    assert [reason in error for reason, error in zip(reasons, errors, strict=True)] == [True] * 6
    workers = set()
    while len(workers) < 2:
        first = asyncio.create_task(score("pid"))
        await asyncio.sleep(0.05)  # So that the second needs another worker.
        workers.update(await score("pid"), await first)


async def test_verls_signatures_and_results(service):
    source = """
    import asyncio, numpy
    def keywords(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        assert (data_source, ground_truth) == ("s", {"target": ["a"]})
        assert (extra_info["index"], extra_info["num_turns"]) == (3, 2)
        return {"score": numpy.float32(bonus), "acc": True, "pred": "text"}
    def positional(source, text, truth, info):
        return len(text)
    async def waits(solution_str, **kwargs):
        await asyncio.sleep(0)
        return kwargs["extra_info"]["index"]
    """
    terms = [{"name": "r.py:keywords", "options": {"bonus": 0.5}, "weight": 2}]
    score = await service([*terms, "r.py:positional", "r.py:waits"], source)
    row = {"truth": {"target": ["a"]}, "columns": {"extra_info": {"index": 3}}, "data_source": "s"}
    (reward,) = await score.rewards("ab", **row)
    assert reward.value == 6
    assert reward.components == {"keywords": 0.5, "keywords/acc": 1, "positional": 2, "waits": 3}


@pytest.mark.parametrize("workers", [0, 1])
async def test_trls_signature(service, workers):
    source = """
    def chat(prompts, completions, completion_ids, level, trainer_state, log_metric, **kwargs):
        if isinstance(prompts[0], str):
            return [None] * len(prompts)
        assert prompts[0] == [{"role": "user", "content": "Q"}] and completion_ids[0] == [2, 3]
        log_metric("step", trainer_state.global_step)
        return [len(c[0]["content"]) * n for c, n in zip(completions, level)]
    async def plain(completions, **kwargs):
        return [10 if c == "text" else None for c in completions]
    """
    score = await service(["r.py:chat", "r.py:plain"], source, workers=workers)
    (reward,) = await score.rewards("abc", columns={"level": 2})
    assert (reward.value, reward.components) == (6, {"chat": 6, "chat/step": 7})
    results = await score("text", "other", columns={"level": 2}, plain=True)
    assert results == [10, "no term of the reward applies to this row"]


GROUPS = """
import os
def compute_score(prompts, completions, log_metric, **kwargs):
    log_metric("call", len(prompts))
    if "crash" in completions: os._exit(7)
    return [prompts.count(prompt) + int(text) for prompt, text in zip(prompts, completions)]
"""


@pytest.mark.parametrize(("workers", "fault"), [(0, "oops"), (1, "crash")])
async def test_a_trl_function_gets_whole_groups_and_a_fault_fails_only_its_own(
    service, workers, fault
):
    score = await service(source=GROUPS, workers=workers, batch_size=8, batch_wait=0.05)

    def group(asks, *responses):
        return score.rewards(*responses, asks=asks, group_size=len(responses), plain=True)

    groups = [
        group(asks, *"0" * size) for asks, size in zip("abccde", [3, 3, 3, 3, 2, 1100], strict=True)
    ]
    results = await asyncio.gather(*groups)
    assert [{r.value for r in rewards} for rewards in results] == [{3}] * 4 + [{2}, {1100}]
    assert {r[0].components["compute_score/call"] for r in results} <= {2, 3, 6, 1100}
    good, bad = await asyncio.gather(group("a", "0", "1"), group("b", "0", fault))
    assert [r.value for r in good] == [2, 3] and all(r.error for r in bad)
    with pytest.raises(rpc.grpc.aio.AioRpcError, match="in the middle of a group"):
        await score("0", group_size=2)


async def test_what_is_not_a_number_is_an_error(service):
    score = await service(source="def compute_score(solution_str): return eval(solution_str)")
    for error in await score("None", "'1'", "float('nan')", "{'acc': 1}", "(1, 2)", "10**999"):
        assert "not a finite number" in error
    assert await score("True", "__import__('sys').exit(0)", "0") == [
        1,
        "compute_score: SystemExit: 0 (r.py, line 1)",
        0,
    ]


@pytest.mark.parametrize(
    ("reward", "message"),
    [("r.py", "needs 'answer'"), ({"name": "r.py:f", "options": {"x": 1}}, "takes no option 'x'")],
)
async def test_a_function_that_cannot_be_called_is_refused_at_the_start(service, reward, message):
    with pytest.raises(UserError, match=message):
        await service(reward, "def compute_score(answer): ...\ndef f(solution_str): ...")


async def test_text_scorers_by_data_source(service):
    score = await service(
        [
            {"name": "exact_match", "data_source": "qa", "options": {"ignore_case": True}},
            {"name": "regex", "data_source": "tags", "options": {"pattern": r"\[(\w+)\]"}},
            {"name": "format", "weight": 0.5, "options": {"pattern": "<think>.*</think>.+"}},
        ]
    )
    answers = "<think>\n</think> new  York", "New York!"
    assert await score(*answers, truth=["NYC", "New York"], data_source="qa") == [1.5, 0]
    assert await score("[3] [4]", "[4] [3]", "4", data_source="tags") == [1, 0, 0]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
async def test_code_is_judged_by_its_tests_inside_the_sandbox(service, tmp_path):
    score = await service({"name": "code", "options": {"seconds": 2, "memory_mb": 256}})
    right = "def add(a, b):\n    return a + b\n"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        wrong = [
            "def add(a, b): return a - b",
            "import os; os._exit(0)",
            "while True: pass",
            right + "held = bytearray(2**29)",
            right + f"open({str(tmp_path / 'r.py')!r})",
            right + f"import socket; socket.create_connection({listener.getsockname()})",
        ]
        results = await score(
            f"So:\n```python\n{right}```", *wrong, truth=["assert add(1, 2) == 3"]
        )
    assert results == [1] + [0] * len(wrong)
    assert await score(right, wrong[0], truth="def test_it():\n    assert add(1, 2) == 3") == [1, 0]
    cases = {"inputs": ["2\n", "5\n"], "outputs": ["4\n", "10\n"]}
    assert await score("print(2 * int(input()))", "print(4)", truth=cases) == [1, 0]
    assert "SyntaxError" in (await score(right, truth="assert ("))[0]


async def test_code_is_refused_without_a_sandbox(service, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs bubblewrap"):
        await service("code")


async def test_a_reward_model_scores_a_batch_as_it_does_each_item(service, tiny, tmp_path):
    sizes = ARCHITECTURES["llama"] | {"vocab_size": VOCABULARY, "pad_token_id": EOS}
    config = AutoConfig.for_model("llama", id2label={0: "bad", 1: "good"}, **sizes)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_config(config).eval(),
        make_tokenizer(),
    )
    model.save_pretrained(tmp_path / "rm")
    tokenizer.save_pretrained(tmp_path / "rm")
    score = await service({"name": "model", "options": {"model": "rm", "label": "good"}}, workers=0)
    texts = ["a rather long answer", "no", "yes it is"]
    *results, overlong = await score(*texts, "x" * 300)
    for text, result in zip(texts, results, strict=True):
        ids = tokenizer.encode(f"u:Q<|end|>a:{text}<|end|>")
        assert result == pytest.approx(model(torch.tensor([ids])).logits.softmax(-1)[0, 1].item())
    assert "options.truncate" in overlong
    with pytest.raises(UserError, match="no trained classification head"):
        await service({"name": "model", "options": {"model": str(tiny())}}, workers=0)


async def test_a_judge_is_asked_through_a_gateway(service, serve, tiny):
    chat, engine = ChatFormat(tiny()), ScriptedEngine()
    options = {"address": (await serve(engine))[0], "model": str(tiny())}
    score = await service(
        {"name": "judge", "options": {"prompt": "{prompt}|{response}", **options}}
    )
    for reply, expected in [("No doubt: YES.", 1), ("no", 0), ("nothing", "named none of yes, no")]:
        engine.tokens = chat.tokenizer.encode(reply)
        (result,) = await score("{ground_truth}")
        assert result == expected or expected in result
    assert chat.decode(engine.requests[0].token_ids) == "u:Q|{ground_truth}a:"


class Lengths(RewardServiceServicer):
    async def Score(self, requests, context):
        for request in reversed([request async for request in requests]):
            if text := request.trajectory.response:
                yield ScoreResponse(id=request.id, reward={"value": len(text)})


async def test_a_remote_scorer_implements_one_rpc(service, serve):
    score = await service({"name": "remote", "options": {"address": (await serve(Lengths()))[0]}})
    one, skipped, three = await score("a", "", "abc")
    assert (one, three) == (1, 3) and "sent no result" in skipped


async def test_a_run_that_the_worker_cannot_look_up_is_refused(service):
    score = await service("math", workers=0)
    with pytest.raises(rpc.grpc.aio.AioRpcError, match="no config for the run"):
        await score_all(score.stub, [ScoreRequest(run="teams/t/runs/r")])


async def test_a_thousand_async_rewards_wait_at_once_and_a_culprit_fails_alone(service):
    source = """
    import asyncio, os
    arrived, everyone = [], asyncio.Event()
    async def compute_score(solution_str, **_):
        if solution_str == "dies":
            os._exit(3)
        if solution_str == "waits":
            arrived.append(1)
            if len(arrived) == 1000:
                everyone.set()
            await everyone.wait()
        await asyncio.sleep(0.02)
        return 1
    """
    score = await service(source=source, timeout=120)
    assert await score(*["waits"] * 1000) == [1] * 1000
    first, died, last = await score("a", "dies", "b")
    assert first == last == 1 and "exit code 3" in died
