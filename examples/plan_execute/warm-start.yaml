# Teaches the plans and reflections that config.yaml then trains with a reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/warm-start
data:
  train: {generator: "lessons.py:lesson", size: 512}
algorithm:
  preset: sft
rollout:
  prompts_per_step: 8
trainer:
  steps: 30
  learning_rate: 1.0e-3
