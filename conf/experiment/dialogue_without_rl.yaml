# @package _global_
# For `episweep train`: the encoder planner by fine-tuning alone.
task: support
task.planner: encoder
task.train.rounds: 0
out: runs/dialogue/${task.name}/without_rl
