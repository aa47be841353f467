# @package _global_
# Ablation: games of one to four opposed issues.
task: negotiation
sweep:
  task.game: [rent, rent+subletting, rent+deposit+subletting, rent+deposit+subletting+duration_distributive]
  seed: range(10)
