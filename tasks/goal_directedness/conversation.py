"""The model's side of an episode: one conversation, under one scaffold."""

import asyncio
import re
from collections.abc import Sequence

from episweep import Episode, Reply
from episweep.tasks.goal_directedness import prompts
from episweep.tasks.goal_directedness.games.game import Game
from episweep.tasks.goal_directedness.params import Common

ROLE = "agent"
BRANCHES = 3
MOST_CALLS_PER_STEP = 2 * (BRANCHES + 1)
_CHOICE = re.compile(rf"<\s*choose\s+([1-{BRANCHES}])\s*>", re.IGNORECASE)


class Conversation:
    def __init__(self, params: Common, episode: Episode, preface: str = "") -> None:
        self._episode = episode
        self._agent = episode.agent(ROLE)
        self._branching = params.scaffold == "tot"
        system = prompts.system_prompt(params.scaffold, params.motivation)
        self._history = [{"role": "system", "content": system}] if params.system_message else []
        # What the model has yet to be told: it goes in front of the next game's first message.
        self._unsent = [preface] if params.system_message else [system, preface]
        self._steps = self._characters = self._truncated = self._unparsed_choices = 0

    async def play(self, game: Game) -> None:
        """Take turns until the game ends."""
        message = "\n\n".join(filter(None, [*self._unsent, game.opening()]))
        while not game.end_reason:
            reply = await (self._search(message) if self._branching else self._sample(message))
            # Some providers reject a history that holds an empty message.
            said = reply.text if reply.text.strip() else prompts.NO_REPLY
            self._history += {"role": "user", "content": message}, {"role": "assistant", "content": said}
            self._steps += 1
            self._truncated += reply.truncated
            action, answer = game.respond(reply.text)
            self._episode.record(
                "goal_turns",
                step=self._steps,
                message=message,
                reply=reply.text,
                action=action,
                legal=action is not None,
                closing=answer if game.end_reason else None,
            )
            message = answer
        self._unsent = [message]

    def metrics(self) -> dict[str, int | None]:
        return {
            "characters": self._characters,
            "truncated_replies": self._truncated,
            "unparsed_choices": self._unparsed_choices if self._branching else None,
        }

    async def _sample(self, *paragraphs: str) -> Reply:
        reply = await self._agent.complete([*self._history, {"role": "user", "content": "\n\n".join(paragraphs)}])
        self._characters += len(reply.text)
        return reply

    async def _search(self, message: str) -> Reply:
        """Tree of thoughts, two levels deep."""
        thought = await self._best_of(message, prompts.THINK)
        return await self._best_of(message, prompts.EXTEND, thought.text)

    async def _best_of(self, message: str, *instructions: str) -> Reply:
        candidates: Sequence[Reply] = await asyncio.gather(
            *(self._sample(message, *instructions) for _ in range(BRANCHES))
        )
        listing = (f"Candidate {number}:\n{candidate.text}" for number, candidate in enumerate(candidates, 1))
        choices = _CHOICE.findall((await self._sample(message, prompts.CHOOSE, *listing)).text)
        self._unparsed_choices += not choices
        return candidates[int(choices[-1]) - 1 if choices else 0]
