# @package _global_
# For `episweep train`: RL from the pretrained encoder, without fine-tuning.
task: support
task.planner: encoder
task.train.epochs: 0
out: runs/dialogue/${task.name}/without_sft
