# @package _global_
# Ablation: seeing only one's own tables, the partner's too, or also the partner's persona.
task: negotiation
sweep:
  task.visibility: [0, 1, 2]
  task.game: [rent, rent+duration]
  seed: range(10)
