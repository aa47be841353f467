# @package _global_
# Ablation: how many of its own notes an agent sees when it writes a note, and a message.
task: negotiation
sweep:
  task.note_input_note_history: [0, 1, -1]
  task.msg_input_note_history: [0, 1, -1]
  task.game: [rent, rent+duration]
  seed: range(10)
