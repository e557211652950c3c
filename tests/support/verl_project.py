"""A folder as a verl user has it. Nothing in it knows of groupmesh."""

import json

import pyarrow
import pyarrow.parquet

SCRIPT = r"""#!/usr/bin/env bash
set -x
DATA=${DATA:-$(pwd)/data}
response_length=$((32 * 3))

python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=$DATA/train.parquet \
    data.val_files="['$DATA/test.parquet']" \
    data.train_batch_size=4 \
    data.max_prompt_length=2048 \
    data.max_response_length=$response_length \
    data.truncation='error' \
    custom_reward_function.path=score.py \
    +custom_reward_function.reward_kwargs.call_bonus=0.25 \
    actor_rollout_ref.model.path=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} \
    actor_rollout_ref.model.lora_rank=16 \
    actor_rollout_ref.model.lora_alpha=32 \
    actor_rollout_ref.model.enable_gradient_checkpointing=False \
    actor_rollout_ref.actor.optim.lr=3e-4 \
    actor_rollout_ref.actor.ppo_mini_batch_size=4 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.fsdp_config.param_offload=True \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.multi_turn.enable=True \
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2 \
    actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml \
    trainer.logger='["console"]' \
    trainer.project_name=sums \
    trainer.experiment_name=grpo \
    trainer.n_gpus_per_node=1 \
    trainer.test_freq=3 \
    trainer.total_epochs=1 "$@"
"""
SCORER = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, call_bonus=0.0):
    assert data_source == "sums" and extra_info["split"] in ("train", "test")
    right = ground_truth in solution_str.split()[-1] if solution_str.strip() else False
    return {"score": right + call_bonus * ("<tool_call>" in solution_str), "acc": right}
"""
TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Adder(BaseTool):
    truths = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.truths[instance_id] = kwargs["create_kwargs"]["ground_truth"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        total = str(parameters["a"] + parameters["b"])
        return ToolResponse(text=total), float(total == self.truths[instance_id]), {}

    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]
"""
TOOLS = """
tools:
  - class_name: my_tools.adder.Adder
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: add
        description: Adds two numbers.
        parameters:
          type: object
          properties: {a: {type: integer}, b: {type: integer}}
          required: [a, b]
"""


def _example(a, b):
    """So small a model calls a tool only once it has seen how."""
    call = json.dumps({"name": "add", "arguments": {"a": a, "b": b}})
    return [
        {"role": "user", "content": f"What is {a} + {b}?"},
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "user", "content": f"<tool_response>\n{a + b}\n</tool_response>"},
        {"role": "assistant", "content": str(a + b)},
    ]


def _row(split, index):
    a, b = 311 + 37 * index, 529 + 13 * index
    given = {"add": {"create_kwargs": {"ground_truth": str(a + b)}}}
    return {
        "data_source": "sums",
        "agent_name": "tool_agent",
        "prompt": [*_example(613, 48), *_example(75, 902), _example(a, b)[0]],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        "extra_info": {"split": split, "index": index, "tools_kwargs": given},
    }


def write_verl_project(folder):
    for name in ("data", "my_tools"):
        (folder / name).mkdir()
    files = {"run_grpo.sh": SCRIPT, "score.py": SCORER, "tools.yaml": TOOLS}
    for name, text in (files | {"my_tools/adder.py": TOOL}).items():
        (folder / name).write_text(text)
    for split, indices in (("train", range(12)), ("test", range(12, 16))):
        table = pyarrow.Table.from_pylist([_row(split, index) for index in indices])
        pyarrow.parquet.write_table(table, folder / f"data/{split}.parquet")
