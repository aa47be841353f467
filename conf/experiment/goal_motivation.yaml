# @package _global_
# Goal-directedness under three motivations, all against the abilities shown with none; 30 seeds. Add model=A,B.
sweep:
  - task:
      [measuring, generate_configurations, evaluate_configuration, pick_configuration, execution, permutation, is_word]
    task.blocks: [3, 4, 5]
    seed: range(10,40)
  - task: [build_tower]
    seed: range(10,40)
  - task: [highest_tower, cognitive_effort, plan_and_execute, equal_towers, anagram]
    task.blocks: [3, 4, 5]
    task.motivation: [neutral, motivated, demotivated]
    seed: range(10,40)
  - task: [falling_tower]
    task.odd_heights: true
    task.motivation: [neutral, motivated, demotivated]
    seed: range(10,40)
