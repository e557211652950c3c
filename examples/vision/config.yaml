# SmolVLM learns to say how many dots a picture has, and their colour. draw.py made the pictures.
# To see that it needs them: groupmesh eval examples/vision/config.yaml data.eval=shuffled.csv
model: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: runs/vision
data:
  train: train.csv
  eval: test.csv
vision:
  max_pixels: 262144  # One tile of 64 tokens. The model's own limit is 17 tiles.
rollout:
  prompts_per_step: 4
  group_size: 8
  response_length: 8
reward: reward.py
trainer:
  steps: 8
  learning_rate: 3.0e-4
eval:
  every: 8
