# GSM8K (Cobbe et al., 2021), read as it is published. From the hub it needs `pip install datasets`.
# To use local copies: groupmesh train config.yaml data.train=train.jsonl data.eval=test.jsonl
#
# This model is small enough for a laptop and too small to learn the task. On a GPU, try a larger
# one with more prompts in each step.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/gsm8k
data:
  train: {dataset: openai/gsm8k, subset: main, split: train}
  eval: {dataset: openai/gsm8k, subset: main, split: test}
rollout:
  prompts_per_step: 4
  group_size: 8
  response_length: 256
reward: math
trainer:
  steps: 5
  learning_rate: 1.0e-4
eval:
  limit: 200
