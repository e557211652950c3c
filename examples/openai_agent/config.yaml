# Trains agent.py, which uses only the OpenAI Agents SDK: `pip install openai-agents`. It is run
# once for each episode, with OPENAI_BASE_URL and OPENAI_API_KEY set, and is evaluated before and
# after.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/openai_agent
data:
  train: train.csv
  eval: test.csv
external:
  command: [python, agent.py]
  parallel: 16
rollout:
  prompts_per_step: 2
  max_turns: 2
  turn_length: 48
  response_length: 160
reward: math
scoring:
  workers: 1
trainer:
  steps: 8
  learning_rate: 3.0e-4
eval:
  every: 8
  temperature: 1.0
