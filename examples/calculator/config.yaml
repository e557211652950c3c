# Teaches a small model to call a calculator and to report its result.
# The task is shaped for so small a model: a short call format, a worked example, a staged reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/calculator
data:
  train: train.csv
  eval: test.csv
tools: calculator
tool_calls:
  format: llama_json
  examples:
    - {role: user, content: "What is 613 times 48?"}
    - {role: assistant, content: '{"name": "calculator", "parameters": {"expression": "613*48"}}'}
    - {role: tool, content: "29424"}
    - {role: assistant, content: "29424"}
rollout:
  max_turns: 2
  turn_length: 32
  response_length: 96
reward:
  - {name: "reward.py:called", weight: 0.25}
  - {name: "reward.py:computed", weight: 0.25}
  - {name: math, weight: 0.5}
scoring:
  workers: 1
trainer:
  steps: 12
  learning_rate: 3.0e-4
eval:
  every: 12
  temperature: 1.0
