# Shows the model a few games. Without this, it settles on a door by its place in the list.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/warm-start
environment: doors.py:Doors
data:
  train: {generator: "doors.py:lesson", size: 512}
  eval: {generator: seeds}
algorithm:
  preset: sft
rollout:
  prompts_per_step: 8
  turn_length: 6
trainer:
  steps: 5
  learning_rate: 5.0e-4
eval:
  every: 5
