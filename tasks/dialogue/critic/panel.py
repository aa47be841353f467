"""Asks a critic for its independent samples."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from episweep import Episode, Refusal
from episweep.tasks.dialogue import prompts
from episweep.tasks.dialogue.critic.scoring import State, state_of
from episweep.tasks.dialogue.critic.verdicts import Reading, read_verdict
from episweep.tasks.dialogue.domain import UNREADABLE, Domain, Turn
from episweep.tasks.dialogue.params import CriticParams


@dataclass(frozen=True)
class Judgement:
    state: State
    replies: list[str]
    readings: list[Reading]

    @property
    def unreadable(self) -> int:
        return sum(reading.verdict == UNREADABLE for reading in self.readings)


class Panel:
    """One critic, for one case. `name` is what its calls are booked under."""

    def __init__(
        self, episode: Episode, name: str, role: str, domain: Domain, case: Mapping[str, Any], params: CriticParams
    ) -> None:
        # Given as sampling, not as a default: `sampling.temperature=0` must not make the samples copies of one.
        sampling: dict[str, Any] = (
            {} if params.critic_temperature is None else {"temperature": params.critic_temperature}
        )
        self._agent = episode.agent(name, role=role, defaults={"max_tokens": params.max_tokens}, **sampling)
        self._episode, self._domain, self._case, self._params = episode, domain, case, params
        self.model = self._agent.model

    async def judge(self, turns: list[Turn]) -> Judgement:
        """If no sample is readable, all are drawn once more."""
        messages = prompts.critic(self._domain, self._case, turns, self._params.show_reference)
        samples: list[tuple[str, Reading]] = []
        for _ in range(2):
            samples += await asyncio.gather(*(self._sample(messages) for _ in range(self._params.critic_samples)))
            readings = [reading for _, reading in samples]
            state = state_of(readings, self._domain, self._case, self._params.deal_quorum)
            if state.verdict is not None:
                break
        return Judgement(state, [reply for reply, _ in samples], readings)

    def record(self, turn: int, judgement: Judgement) -> None:
        for number, (reply, reading) in enumerate(zip(judgement.replies, judgement.readings, strict=True), 1):
            self._episode.record(
                "dialogue_verdicts",
                turn=turn,
                critic=self._agent.name,
                number=number,
                reply=reply,
                verdict=reading.verdict,
                price=reading.price,
            )

    async def _sample(self, messages: prompts.Messages) -> tuple[str, Reading]:
        try:
            reply = await self._agent.complete(messages)
        except Refusal:
            return "", Reading(UNREADABLE)
        # The output limit may have cut "$1,850" to "$1,8".
        text = re.sub(r"\d[\d,.]{0,20}$", "", reply.text) if reply.truncated else reply.text
        return reply.text, read_verdict(text, self._domain)
