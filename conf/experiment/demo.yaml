# @package _global_
# Four scripted negotiators meet in a zero-sum game and in one with a trade to find. Needs no key.
task: negotiation
task.play: cross
roles: {extractor: scripted/reader}
sweep:
  model: [scripted/conceder, scripted/hardliner, scripted/tit_for_tat, scripted/erratic]
  task.game: [rent, rent+subletting/integrative]
  seed: range(5)
