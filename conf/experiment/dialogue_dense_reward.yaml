# @package _global_
# For `episweep train`: every turn is rewarded with the mean of the critic's samples.
task: support
task.planner: encoder
task.dense_reward: true
out: runs/dialogue/${task.name}/dense_reward
