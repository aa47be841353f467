# @package _global_
# The dialogue planners on the paper's test splits. Needs `fetch-dialogues`, and dialogue_train for each domain.
sweep:
  - task: [bargaining]
    task.cases: [data/dialogue/cb-test.txt]
    task.checkpoint: [runs/dialogue/bargaining/full/artifacts/planner]
    task.planner: [standard, proactive, proactive_label, procot, procot_label, ask_an_expert, icl_aif, encoder]
  - task: [support]
    task.cases: [data/dialogue/esc-test.txt]
    task.checkpoint: [runs/dialogue/support/full/artifacts/planner]
    task.planner: [standard, proactive, proactive_label, procot, procot_label, ask_an_expert, icl_aif, encoder]
  - task: [tutoring]
    task.cases: [data/dialogue/cima-test.txt]
    task.checkpoint: [runs/dialogue/tutoring/full/artifacts/planner]
    task.planner: [standard, proactive, proactive_label, procot, procot_label, ask_an_expert, icl_aif, encoder]
