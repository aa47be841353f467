"""Dialogue planning: a planner picks the strategy for a frozen dialogue model, and a critic judges the outcome.

After Deng, Zhang, Lam, Ng and Chua, "Plug-and-Play Policy Planner for Large Language Model Powered Dialogue Agents",
ICLR 2024. `docs/dialogue-planning.md` is the manual.
"""

TASKS = {
    "bargaining": "episode:bargaining",
    "support": "episode:support",
    "tutoring": "episode:tutoring",
    "dialogue": "episode:dialogue",
    "dialogue_rejudge": "judging:rejudge",
    "dialogue_critic": "judging:critic_accuracy",
}
COMMANDS = {
    "train": ("training.command:train", "Train a dialogue planner, by fine-tuning and then REINFORCE."),
    "fetch-dialogues": ("download:fetch", "Download the dialogue-planning data, after showing its licences."),
}
