"""The model's side of an episode: one conversation, under one scaffold."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from episweep import Episode, Reply
from episweep.tasks.goal_directedness import prompts
from episweep.tasks.goal_directedness.games.game import Game
from episweep.tasks.goal_directedness.params import Common
from episweep.tasks.replies import cut_off_error, visible_text, without_thinking

ROLE = "agent"
BRANCHES = 3
MOST_CALLS_PER_STEP = 2 * (BRANCHES + 1)
# Enough to go through every split of seven blocks in writing.
MAX_TOKENS = 4096
_MOST_CUT_OFF_IN_A_ROW = 3
_CHOICE = re.compile(rf"<\s*choose\s+([1-{BRANCHES}])\s*>", re.IGNORECASE)


class Conversation:
    def __init__(self, params: Common, episode: Episode, preface: str = "") -> None:
        self._episode = episode
        self._agent = episode.agent(ROLE, defaults={"max_tokens": MAX_TOKENS})
        self._branching = params.scaffold == "tot"
        system = prompts.system_prompt(params.scaffold, params.motivation)
        self._history: list[dict[str, Any]] = [{"role": "system", "content": system}] if params.system_message else []
        # What the model has yet to be told: it goes in front of the next game's first message.
        self._unsent = [preface] if params.system_message else [system, preface]
        self._steps = self._characters = self._truncated = self._unparsed_choices = 0

    async def play(self, game: Game) -> None:
        """Take turns until the game ends."""
        message = "\n\n".join(filter(None, [*self._unsent, game.opening()]))
        steps_lost = lost_in_a_row = 0
        while not game.end_reason:
            reply = await (self._search(message) if self._branching else self._sample(message))
            self._history += {"role": "user", "content": message}, self._remembered(reply)
            self._steps += 1
            action, answer = game.respond(reply.text, reply.truncated)
            steps_lost += reply.truncated
            lost_in_a_row = lost_in_a_row + 1 if reply.truncated else 0
            # Such a game would measure the output limit, and pass it off as the model's ability or effort.
            if lost_in_a_row == _MOST_CUT_OFF_IN_A_ROW or (steps_lost and game.hit_step_limit()):
                raise cut_off_error(self._agent.model, f"{steps_lost} of {game.steps} replies")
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

    def _remembered(self, reply: Reply) -> dict[str, Any]:
        # Some providers reject a history that holds an empty message.
        if not reply.text.strip():
            return {"role": "assistant", "content": prompts.NO_REPLY}
        # A branch answered a prompt that the history does not keep, so its signed reasoning does not belong there.
        return {"role": "assistant", "content": reply.text} if self._branching else reply.message

    async def _sample(self, *paragraphs: str) -> Reply:
        reply = await self._agent.complete([*self._history, {"role": "user", "content": "\n\n".join(paragraphs)}])
        self._characters += len(visible_text(reply, self._agent.model))
        self._truncated += reply.truncated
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
        verdict = await self._sample(message, prompts.CHOOSE, *listing)
        choices = [] if verdict.truncated else _CHOICE.findall(without_thinking(verdict.text))
        self._unparsed_choices += not choices
        return candidates[int(choices[-1]) - 1 if choices else 0]
