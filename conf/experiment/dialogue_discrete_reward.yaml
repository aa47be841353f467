# @package _global_
# For `episweep train`: the reward comes from one sample of the critic.
task: support
task.planner: encoder
task.reward_samples: 1
out: runs/dialogue/${task.name}/discrete_reward
