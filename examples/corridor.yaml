# A game with state, of four to six turns. First make its rows: python examples/corridor.py
task: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter:
  rank: 16
environment: examples/corridor.py:Corridor
rewards: [examples/corridor.py:found]
data:
  train: corridor/train.jsonl
  eval: corridor/dev.jsonl
rollout:
  max_new_tokens: 6
  max_turns: 6
train:
  batch_size: 4
  max_steps: 60
output: runs/corridor
