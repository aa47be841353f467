# @package _global_
# For `episweep train`: every turn is rewarded with one sample of the critic.
task: support
task.planner: encoder
task.dense_reward: true
task.reward_samples: 1
out: runs/dialogue/${task.name}/dense_discrete_reward
