"""`make check-models`: a tiny random model of each family, under its real chat template, calls a
tool, trains for two steps and is exported. GROUPMESH_TEST_VLLM adds vLLM."""

from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from groupmesh import rpc
from groupmesh.formats.policies import seal_policy, weights_file
from groupmesh.runs.references import resolve_reference
from groupmesh.v1 import types_pb2 as pb
from groupmesh.v1.generation_pb2 import GenerateRequest
from groupmesh.v1.generation_pb2_grpc import GenerationServiceStub
from groupmesh_trainer.data.sample import Branch, Sample
from tests.support.builders import make_config
from tests.support.commands import Project, groupmesh
from tests.support.engines import VLLM, WIDE_HEADS, engine_process, needs_vllm
from tests.support.gradients import make_learner
from tests.support.models import WITH_A_TOWER, make_model, plain_log_probs, plain_model
from tests.support.schedulers import gap
from tests.support.templates import tokenizer_for

pytestmark = pytest.mark.long
FAMILIES = {
    "Llama 3": ("llama", "llama3_1"),
    "Qwen3": ("qwen3", "qwen3"),
    "Qwen3 MoE": ("qwen3_moe", "qwen3"),
    "Qwen3.5": ("qwen3_5", "qwen3_5_think"),
    "Qwen3.5 MoE": ("qwen3_5_moe", "qwen3_5_think"),
    "Gemma 3": ("gemma3", "gemma3"),
    "gpt-oss": ("gpt_oss", "gptoss"),
}
# A random model makes a call only under a grammar, and ends its reasoning only at a budget.
AGENT = """
import copy
from typing import Literal
from groupmesh.agents import AgentLoop, ToolChoice, register

def toss(side: Literal["heads", "tails"]) -> str:
    "Tosses a coin."
    return side

@register("tosser")
class Tosser(AgentLoop):
    async def run(self, episode):
        async with episode.tools() as tools:
            offered = copy.deepcopy(tools.schemas)
            offered[0]["function"]["parameters"]["additionalProperties"] = False
            once = ToolChoice(required=True, parallel=False)
            reply = await episode.chat(tools=offered, tool_choice=once)
            episode.messages += [reply.message, *await tools.answer(reply)]
            await episode.chat(tools=offered, max_tokens=16)
"""
REWARD = "def compute_score(solution_str, **rest):\n    return sum(solution_str.encode()) % 7 / 7\n"
PROMPT, TOKENS = list(range(10, 40)), list(range(60, 90))
# vLLM's kernels take nothing narrower.
_SIZES = WIDE_HEADS | {"head_dim": 64, "intermediate_size": 64, "max_position_embeddings": 4096}
_LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_EXPERTS = {"moe_intermediate_size": 64}


@pytest.fixture(scope="module", params=FAMILIES)
def trained(request, tmp_path_factory):
    (kind, template), folder = FAMILIES[request.param], tmp_path_factory.mktemp("family")
    sizes = _SIZES | (_LINEAR if "3_5" in kind else {}) | (_EXPERTS if "moe" in kind else {})
    model = make_model(folder / "model", kind, **sizes)
    tokenizer_for(template).save_pretrained(model)
    options = {
        "tools": "agent.py:toss",
        "data__eval": None,
        "rollout__agents": "agent.py",
        "rollout__agent": "tosser",
        "rollout__prompts_per_step": 2,
        "rollout__prompt_length": 3000,
        "rollout__response_length": 400,
        "rollout__reasoning_length": 8 if template not in ("llama3_1", "gemma3") else None,
        "trainer__steps": 2,
        "trainer__learning_rate": 0.01,
    }
    project = Project(folder, model, **options)
    (folder / "agent.py").write_text(AGENT)
    (folder / "reward.py").write_text(REWARD)
    said = project.train().stderr
    groupmesh("export", project.run, folder / "adapter", "--adapter")
    groupmesh("export", project.run, folder / "merged")
    kept, learner = resolve_reference(str(project.run)), make_learner(model)
    learner.policy.restore([weights_file(kept.weights, pb.WEIGHTS_KIND_LORA)])
    return SimpleNamespace(
        name=request.param, kind=kind, model=model, project=project, said=said, learner=learner
    )


def test_it_calls_a_tool_trains_and_is_exported(trained, cell):
    steps, folder = trained.project.lines("metrics"), trained.project.folder
    assert "the tuned (fast) path" in trained.said
    assert all(step["tool_calls"] == step["tool_calls/ok"] == 16 for step in steps), steps[0]
    sampler = max(step["logprob_gap"] for step in steps)
    assert sampler < 1e-4
    has_experts = "LoRA leaves the experts" in trained.said
    assert has_experts == ("moe" in trained.kind or trained.kind == "gpt_oss")
    assert all(
        step["routing_mismatch"] < 0.01 < step["expert_max_load"] for step in steps if has_experts
    )

    sample = Sample((Branch(tuple(PROMPT), tuple(TOKENS), tuple(range(len(TOKENS)))),))
    ours = torch.tensor(trained.learner.forward([sample])[0])

    @torch.no_grad()
    def distance(model):
        return float((plain_log_probs(model.eval(), PROMPT, TOKENS) - ours).abs().max())

    bases = [plain_model(trained.model)]
    if trained.kind in WITH_A_TOWER:
        bases.append(AutoModelForImageTextToText.from_pretrained(trained.model))
    moved, merged = distance(bases[0]), distance(plain_model(folder / "merged"))
    peft = max(distance(PeftModel.from_pretrained(base, folder / "adapter")) for base in bases)
    assert max(peft, merged) < 1e-3 < 0.05 < moved
    figures = {"Sampler": sampler, "Base model": moved, "PEFT": peft, "Merged": merged}
    for column, value in figures.items():
        cell(trained.name, column, f"{value:.1g}")


@needs_vllm
async def test_its_adapter_changes_vllms_logprobs_as_it_does_the_trainers(trained, cell, tmp_path):
    policy = seal_policy(
        trained.project.folder / "adapter", pb.PolicyVersion(kind=pb.WEIGHTS_KIND_LORA)
    )
    # vLLM's linear attention takes only bfloat16 on a CPU.
    dtype, tolerance = ("bfloat16", 0.1) if "3_5" in trained.kind else ("float32", 1e-3)
    config = make_config(trained.model, dtype=dtype, engine={"kind": "vllm", "command": VLLM})
    sampling = pb.Sampling(temperature=1, top_p=1, max_tokens=12)
    with engine_process(tmp_path, config) as address:
        async with rpc.connect(address) as channel:
            requests = (
                GenerateRequest(token_ids=PROMPT, sampling=sampling, policy=p)
                for p in (None, policy)
            )
            stub = GenerationServiceStub(channel)
            results = [await stub.Generate(request).read() for request in requests]
    base, adapted = (float(gap(trained.learner, PROMPT, result)) for result in results)
    assert adapted < min(tolerance, base / 4)
    cell(trained.name, "vLLM", f"{adapted:.1g}")
