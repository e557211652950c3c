# Trains against a reward model: the score is a classifier's probability that a reply is positive.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/sentiment
data:
  train: train.csv
  eval: test.csv
rollout:
  response_length: 24
reward:
  name: model
  options: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
scoring:
  workers: 1
trainer:
  steps: 15
  learning_rate: 3.0e-4
eval:
  every: 15
  samples: 4
  pass_reward: 0.5
