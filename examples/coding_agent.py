"""A coding agent: the model gets a shell and a broken function, and tests that it never sees score the repair.

    episweep run task=examples/coding_agent.py model=openai/gpt-6-luna seed='range(5)' budget.usd=2 out=runs/coding

It needs bubblewrap and the system's Python: apt install bubblewrap python3
"""

import shlex
from contextlib import suppress
from dataclasses import dataclass

from episweep import Case, Episode, TooManyTurns, task

SYSTEM = "You are a careful programmer. Use the shell to read, edit and test. Say so when you are done."
PROBLEMS = {
    "median": {
        "report": "median([1, 2, 3, 4]) gives 3, but should give 2.5.",
        "code": "def median(values):\n    return sorted(values)[len(values) // 2]\n",
        "checks": ["median([4, 1, 3, 2]) == 2.5", "median([5, 1, 3]) == 3", "median([2, 2]) == 2"],
    },
    "chunks": {
        "report": "chunks([1, 2, 3], 2) loses the 3.",
        "code": "def chunks(items, n):\n    return [items[i : i + n] for i in range(0, len(items) - n + 1, n)]\n",
        "checks": ["chunks([1, 2, 3], 2) == [[1, 2], [3]]", "chunks([1], 5) == [[1]]", "chunks([], 2) == []"],
    },
    "is_leap": {
        "report": "is_leap(1900) is True, but 1900 was no leap year.",
        "code": "def is_leap(year):\n    return year % 4 == 0\n",
        "checks": ["not is_leap(2100)", "is_leap(2000)", "is_leap(2024)", "not is_leap(2023)"],
    },
}


@dataclass(frozen=True)
class Params:
    max_turns: int = 15
    command_seconds: float = 10


def cases(params: Params) -> list[Case]:
    return [Case(name, problem) for name, problem in PROBLEMS.items()]


@task(cases=cases)
async def coding_agent(params: Params, episode: Episode) -> dict[str, float]:
    problem = episode.case.data
    async with episode.sandbox(files={"lib.py": problem["code"]}, timeout=params.command_seconds) as box:
        coder = episode.agent("coder", system=SYSTEM, tools=[box.run], max_tool_turns=params.max_turns)
        with suppress(TooManyTurns):  # A model that runs out of turns is scored on what it has written.
            await coder.reply(f"Fix this bug in lib.py: {problem['report']}")

        # The model's code runs in the sandbox here too. An exit code of 0 would not show that the checks ran.
        test = f"from lib import *; print('\\nchecks:', all([{', '.join(problem['checks'])}]))"
        result = await box.run(f"python3 -c {shlex.quote(test)}")
    commands = sum(message["role"] == "tool" for message in coder.history)
    return {"solved": result.stdout.endswith("checks: True\n"), "commands": commands}
