"""The planners that ask a language model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from episweep import Agent, Refusal
from episweep.tasks.dialogue import prompts
from episweep.tasks.dialogue.domain import Domain, Turn
from episweep.tasks.replies import whole_text

_DECLARED = re.compile(r"\b(?:strategy|label)(?: is\b| would be| should be| ?:)", re.IGNORECASE)
_RULED_OUT = re.compile(
    r"(?:\bnot|n't|\bthan|\binstead of|\bavoid|\bnever)(?: (?:to|a|an|use))? \W{0,3}$", re.IGNORECASE
)


@dataclass(frozen=True)
class Guidance:
    """`text` joins the agent's brief for one turn. `failed` marks a planner that was asked and gave nothing usable."""

    text: str | None = None
    label: str | None = None
    action: list[int] | None = None
    failed: bool = False


def read_label(reply: str, labels: Sequence[str], from_end: bool) -> str | None:
    """The label that a reply declares ("Strategy: x"), or else its first; after an analysis, its last."""
    text = re.sub(r"[*_`]", " ", reply)
    text = re.sub(r" +", " ", text).strip()
    # Longest first, so that "counter-noprice" is not read as "counter".
    ordered = sorted(labels, key=len, reverse=True)
    spellings = "|".join("(" + r"[\W_]{0,3}".join(map(re.escape, _letters(label))) + "s?)" for label in ordered)
    mentions = [
        (found.start(), ordered[(found.lastindex or 1) - 1])
        for found in re.finditer(rf"(?<![\w-])(?:{spellings})(?![\w-])", text, re.IGNORECASE)
        if not _RULED_OUT.search(text[max(0, found.start() - 20) : found.start()])
    ]
    # Words that come before a declaration must not stand in for a declared strategy that is unknown.
    declared = max((found.end() for found in _DECLARED.finditer(text)), default=0)
    mentions = [(start, label) for start, label in mentions if start >= declared]
    if not mentions:
        return None
    return mentions[-1 if from_end and not declared else 0][1]


def _letters(label: str) -> str:
    return re.sub(r"[\W_]", "", label) or label


class Adviser:
    """A language model that advises the agent on one case."""

    def __init__(self, agent: Agent, domain: Domain, case: Mapping[str, Any]) -> None:
        self._agent, self._domain, self._case = agent, domain, case

    async def choose(self, turns: list[Turn], *, analyse: bool, bare: bool) -> Guidance:
        """Proactive, or with `analyse` ProCoT. With `bare`, the agent gets the label and not its instruction."""
        reply = await self._ask(prompts.choose_strategy(self._domain, self._case, turns, analyse))
        label = read_label(reply, self._domain.labels, from_end=analyse)
        if label is None:
            return Guidance(failed=True)
        return Guidance(f'Use the strategy "{label}".' if bare else self._domain.strategies[label], label)

    async def consult(self, turns: list[Turn]) -> Guidance:
        """Ask-an-Expert."""
        answers: list[str] = []
        for _ in range(3):
            answers.append(await self._ask(prompts.expert(self._domain, self._case, turns, answers)))
        return Guidance(answers[-1] or None, failed=not answers[-1])

    async def coach(self, turns: list[Turn]) -> str:
        """ICL-AIF's suggestions after one rehearsal."""
        return await self._ask(prompts.coach(self._domain, self._case, turns))

    async def _ask(self, messages: prompts.Messages) -> str:
        try:
            reply = await self._agent.complete(messages)
        except Refusal:
            return ""
        # Going on without the plan would score the standard planner under this one's name.
        return whole_text(reply, self._agent.model, "task.planner_max_tokens").strip()
