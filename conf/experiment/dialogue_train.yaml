# @package _global_
# For `episweep train`: the encoder planner with the paper's settings.
task: support
task.planner: encoder
out: runs/dialogue/${task.name}/full
