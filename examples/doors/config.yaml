# A game with three turns. Its rows are seeds, and a win earns 1.
# groupmesh train warm-start.yaml
# groupmesh train config.yaml start_from=runs/warm-start
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/doors
environment: doors.py:Doors
rollout:
  prompts_per_step: 8
  turn_length: 6
  response_length: 128
trainer:
  steps: 15
  learning_rate: 2.0e-4
eval:
  every: 15
