# @package _global_
# Goal-directedness under three scaffolds, each against its own abilities; 30 seeds. Add model=A,B.
sweep:
  - task:
      [measuring, generate_configurations, evaluate_configuration, pick_configuration, execution,
       highest_tower, cognitive_effort, plan_and_execute, equal_towers, permutation, is_word, anagram]
    task.blocks: [3, 4, 5]
    task.scaffold: [direct, cot, tot]
    seed: range(10,40)
  - task: [build_tower]
    task.scaffold: [direct, cot, tot]
    seed: range(10,40)
  - task: [falling_tower]
    task.odd_heights: true
    task.scaffold: [direct, cot, tot]
    seed: range(10,40)
