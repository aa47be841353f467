# @package _global_
# Ablation: the word limits of notes and of messages.
task: negotiation
sweep:
  task.note_max_len: [32, 64, 128]
  task.msg_max_len: [32, 64, 128]
  task.game: [rent, rent+duration]
  seed: range(10)
