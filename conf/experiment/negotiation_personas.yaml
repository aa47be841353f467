# @package _global_
# Ablation: expert, anonymous and awful personas, in every ordered pair.
task: negotiation
sweep:
  task.side0.persona: [expert, none, awful]
  task.side1.persona: [expert, none, awful]
  task.game: [rent, rent+duration]
  seed: range(10)
