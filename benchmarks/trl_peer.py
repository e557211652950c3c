"""Trains a groupmesh config with TRL's GRPOTrainer, and prints each step's time and tokens."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from groupmesh.config import load_config
from groupmesh.data.rows import read_rows
from groupmesh.models.loading import pick_device, pick_dtype
from groupmesh_services.reward.scorers.maths import score_math


def main() -> None:
    config = load_config(Path(sys.argv[1]), sys.argv[2:])
    rollout, settings = config.rollout, config.trainer
    rows = [
        {"prompt": row["messages"], "answer": row["ground_truth"]}
        for _, row in read_rows(config.data.train, config.data)
    ]
    ends, tokens = [], []
    # Without the instructions for it, bfloat16 makes TRL many times slower.
    dtype = pick_dtype(config.dtype, pick_device())

    def reward(completions, completion_ids, answer, **unused):
        tokens.append(sum(map(len, completion_ids)))
        pairs = zip(completions, answer, strict=True)
        return [float(score_math(turns[0]["content"], truth)) for turns, truth in pairs]

    class Clock(TrainerCallback):
        def on_train_begin(self, *arguments, **unused):
            ends.append(time.monotonic())

        on_step_end = on_train_begin

    GRPOTrainer(
        model=config.model,
        reward_funcs=reward,
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(
            r=settings.lora.rank, lora_alpha=settings.lora.alpha, target_modules="all-linear"
        ),
        callbacks=[Clock()],
        args=GRPOConfig(
            output_dir=f"{config.output_dir}-trl",
            model_init_kwargs={"dtype": dtype},
            bf16=dtype == torch.bfloat16,
            use_cpu=not torch.cuda.is_available(),
            # On by default in TRL, where it costs time. groupmesh runs without it too.
            gradient_checkpointing=False,
            per_device_train_batch_size=rollout.prompts_per_step * rollout.group_size,
            num_generations=rollout.group_size,
            max_completion_length=rollout.response_length,
            temperature=rollout.temperature,
            learning_rate=settings.learning_rate,
            lr_scheduler_type="constant",
            max_steps=settings.steps,
            seed=config.seed,
            save_strategy="no",
            report_to="none",
        ),
    ).train()
    steps = zip(ends, ends[1:], tokens, strict=False)
    print(json.dumps([{"seconds": b - a, "sampled_tokens": count} for a, b, count in steps]))


if __name__ == "__main__":
    main()
