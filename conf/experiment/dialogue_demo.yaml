# @package _global_
# The prompted dialogue planners on model-written cases, with every role scripted. Needs no key.
model: scripted/coachable
task.critic_samples: 3
sweep:
  task: [bargaining, support, tutoring]
  task.planner: [standard, proactive, proactive_label, procot, procot_label, ask_an_expert, icl_aif]
