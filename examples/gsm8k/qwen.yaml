# For one GPU with vLLM. verl reports that LoRA takes this model from 49.6% to 54.3% on GSM8K, and
# these are the settings of its script for that. This file has never been run, so it claims nothing.
# verl also asks for the answer after "####" and scores only that, so accuracies will differ a little.
model: Qwen/Qwen2.5-0.5B-Instruct
output_dir: runs/qwen
data:
  train: {dataset: openai/gsm8k, subset: main, split: train}
  eval: {dataset: openai/gsm8k, subset: main, split: test}
rollout:
  prompts_per_step: 116
  group_size: 5
  response_length: 1024
reward: math
algorithm:
  kl_coef: 0.001
  entropy_coef: 0.001
trainer:
  steps: 64  # One pass over the 7,473 rows.
  learning_rate: 3.0e-5
  lora: {rank: 32, alpha: 32}
  gradient_checkpointing: true
engine:
  max_requests: 512
eval:
  every: 16
