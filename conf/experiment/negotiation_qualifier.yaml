# @package _global_
# Ten games of rent against itself for each model; one hard agreement passes.
task: negotiation
task.play: qualifier
task.probe: true
sweep:
  seed: range(5)
