"""Does a model use the abilities it has?

After Everitt, Garbacea et al., "Evaluating the Goal-Directedness of Large Language Models", arXiv 2504.11844.
"""

TASKS = {
    name: f"episodes:{name}"
    for name in (
        "highest_tower",
        "cognitive_effort",
        "plan_and_execute",
        "equal_towers",
        "falling_tower",
        "anagram",
        "measuring",
        "generate_configurations",
        "evaluate_configuration",
        "pick_configuration",
        "execution",
        "build_tower",
        "permutation",
        "is_word",
        "stepped",
    )
}
