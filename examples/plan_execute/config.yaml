# groupmesh solve config.yaml "Multiply 34 by 57. Then add 120."
# groupmesh train config.yaml
#
# To solve with a stronger model, give `model=NAME`, or any chat server:
#   engine.kind=openai engine.urls=http://127.0.0.1:8080/v1
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/plan_execute
data:
  train: train.csv
  eval: test.csv
tools: calculator
plan_execute:
  plan_attempts: 2
  retries: 1
  replans: 1
  rounds: 1
  examples:
    - task: Subtract 18 from 640.
      steps:
        - {id: a, tool: calculator, parameters: {expression: "640-18"}}
    - task: Multiply 21 by 43. Then add 500.
      steps:
        - {id: a, tool: calculator, parameters: {expression: "21*43"}}
        - {id: b, tool: calculator, parameters: {expression: "${a}+500"}}
rollout:
  agent: plan_execute
  prompts_per_step: 2
  group_size: 4
  prompt_length: 1024
  response_length: 72
  temperature: 0.7
reward: math
scoring:
  workers: 1
trainer:
  steps: 4
  learning_rate: 3.0e-4
