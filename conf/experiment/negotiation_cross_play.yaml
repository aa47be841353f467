# @package _global_
# Every pair of models in the six rental games, in both seatings and with both starters.
task: negotiation
task.play: cross
task.probe: true
sweep:
  task.game: [rent, duration, rent+subletting, rent+duration, rent+subletting/integrative, rent+duration/integrative]
  seed: range(5)
