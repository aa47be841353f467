"""Asks a critic for its independent samples."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from episweep import Episode, Refusal, Reply
from episweep.tasks.dialogue import prompts
from episweep.tasks.dialogue.critic.scoring import State, state_of
from episweep.tasks.dialogue.critic.verdicts import Reading, read_verdict
from episweep.tasks.dialogue.domain import UNREADABLE, Domain, Turn
from episweep.tasks.dialogue.params import CRITIC_TOKENS, CriticParams
from episweep.tasks.replies import cut_off_error, visible_text

_LIMIT = "task.critic_max_tokens"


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
        # Pinned, because `sampling.temperature=0` must not make the samples copies of one.
        pinned = {} if params.critic_temperature is None else {"temperature": params.critic_temperature}
        limit = params.critic_max_tokens or max(CRITIC_TOKENS, params.max_tokens)
        self._agent = episode.agent(name, role=role, defaults={"max_tokens": limit}, pinned=pinned)
        self._episode, self._domain, self._case, self._params = episode, domain, case, params
        self.model = self._agent.model

    async def judge(self, turns: list[Turn]) -> Judgement:
        """If most samples are unreadable, as many are drawn once more."""
        messages = prompts.critic(self._domain, self._case, turns, self._params.show_reference)
        samples: list[Reply | None] = []
        for _ in range(2):
            samples += await asyncio.gather(*(self._sample(messages) for _ in range(self._params.critic_samples)))
            readings = [self._read(sample) for sample in samples]
            state = state_of(readings, self._domain, self._case, self._params.deal_quorum)
            if state.verdict is not None:
                break
        cut_off = sum(sample.truncated for sample in samples if sample)
        if state.verdict is None and cut_off:
            raise cut_off_error(self.model, f"{cut_off} of {len(samples)} verdicts", _LIMIT)
        return Judgement(state, [sample.text if sample else "" for sample in samples], readings)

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

    async def _sample(self, messages: prompts.Messages) -> Reply | None:
        try:
            return await self._agent.complete(messages)
        except Refusal:
            return None

    def _read(self, sample: Reply | None) -> Reading:
        if sample is None:
            return Reading(UNREADABLE)
        text = visible_text(sample, self.model, _LIMIT)
        # What was cut off may have reversed the rest, as in "This word is correct, that one is correct, and".
        return Reading(UNREADABLE) if sample.truncated else read_verdict(text, self._domain)
