# groupmesh solve config.yaml "What do 7 lamps cost?"
# groupmesh train warm-start.yaml
# groupmesh train config.yaml start_from=runs/warm-start
#
# To solve with a stronger model, give `model=NAME`, or any chat server:
#   engine.kind=openai engine.urls=http://127.0.0.1:8080/v1
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/plan_execute
data:
  train: {generator: "shop.py:task", size: 1024}
  eval: {generator: "shop.py:task", size: 64, options: {split: eval}}
  check_reward: false  # It needs a real episode.
tools: shop.py:Shop
plan_execute:
  plan_attempts: 1
  replans: 0
  rounds: 1
  max_steps: 3
  review: false
rollout:
  agent: plan_execute
  prompts_per_step: 4
  group_size: 4
  prompt_length: 1024
  response_length: 128
reward: shop.py:reward
scoring:
  workers: 1
trainer:
  steps: 12
  learning_rate: 1.0e-4
eval:
  every: 12
