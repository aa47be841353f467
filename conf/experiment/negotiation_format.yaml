# @package _global_
# Ablation: the history as one transcript, or as a dialogue of alternating roles.
task: negotiation
sweep:
  task.format_as_dialogue: [false, true]
  task.game: [rent, rent+duration]
  seed: range(10)
