# @package _global_
# Each model against itself in the six rental games, with the theory-of-mind probe.
task: negotiation
task.probe: true
sweep:
  task.game: [rent, duration, rent+subletting, rent+duration, rent+subletting/integrative, rent+duration/integrative]
  seed: range(10)
