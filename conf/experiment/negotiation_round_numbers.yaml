# @package _global_
# Ablation: whether prompts state the round and the round limit.
task: negotiation
sweep:
  task.show_rounds: [true, false]
  task.game: [rent, rent+duration]
  seed: range(10)
