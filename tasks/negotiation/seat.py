"""One side's place at the table: what it may see, and how it speaks."""

import inspect
import random
import runpy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from episweep import Agent, ConfigError
from episweep.tasks.negotiation import prompts
from episweep.tasks.negotiation.game import Game
from episweep.tasks.negotiation.params import Protocol
from episweep.tasks.negotiation.personas import Persona
from episweep.tasks.negotiation.scoring import Turn
from episweep.tasks.negotiation.speech import label_pattern, without_label
from episweep.tasks.replies import visible_text, whole_text

Tables = Mapping[str, Mapping[str, float]]


class Seat:
    """Builds every prompt of one side, in play and in the probes alike, and counts the tokens it uses."""

    def __init__(
        self,
        game: Game,
        side: int,
        protocol: Protocol,
        personas: Sequence[Persona],
        max_rounds: int,
        agent: Agent,
        keep_cut_off: bool = False,
    ) -> None:
        self.game, self.side, self.protocol, self.max_rounds, self.agent = game, side, protocol, max_rounds, agent
        self.form = prompts.offer_form(game)
        self.tokens = 0
        self._text_of = visible_text if keep_cut_off else whole_text
        self._context = prompts.system(game, side, protocol, personas)
        self._partner = prompts.public_name(game, 1 - side, personas[1 - side])
        party, name = game.parties[side], personas[side].public["name"]
        public = prompts.public_name(game, side, personas[side])
        self._label = label_pattern(
            ["You", personas[side].private["name"], name, party, public, f"{name} {party}", f"{party} {name}"]
        )

    @property
    def spent(self) -> bool:
        return self.protocol.token_budget is not None and self.tokens >= self.protocol.token_budget

    def unlabelled(self, text: str) -> tuple[str, bool]:
        return without_label(text, self._label)

    def before_turn(self, turns: Sequence[Turn], step: str) -> prompts.Messages:
        """A prompt with what the side knows before it writes its note."""
        windows = self.protocol.note_input_note_history, self.protocol.note_input_msg_history
        return self._prompt(turns, prompts.remembered(turns, self.side, *windows), step)

    async def write_note(self, turns: Sequence[Turn]) -> str:
        step = prompts.note_step(self.form, self.protocol.note_max_len, opens=not turns)
        return await self.ask(self.before_turn(turns, step))

    async def write_message(self, turns: Sequence[Turn], note: str) -> str:
        windows = self.protocol.msg_input_note_history, self.protocol.msg_input_msg_history
        step = prompts.message_step(self.protocol.msg_max_len, opens=not turns)
        return await self.ask(self._prompt(turns, prompts.remembered(turns, self.side, *windows, note), step))

    async def ask(self, messages: prompts.Messages) -> str:
        reply = await self.agent.complete(messages)
        self.tokens += (reply.usage.input_tokens or 0) + (reply.usage.output_tokens or 0)
        return self._text_of(reply, self.agent.model)

    def _prompt(self, turns: Sequence[Turn], history: Sequence[prompts.Entry], step: str) -> prompts.Messages:
        if self.protocol.show_rounds:
            step = prompts.clock(len(turns) // 2 + 1, self.max_rounds) + step
        if self.protocol.format_as_dialogue:
            return prompts.as_dialogue(self._context, history, step)
        return prompts.as_transcript(self._context, history, self._partner, step)


class Said(NamedTuple):
    """A public message, and the offer that was read from it."""

    own: bool
    text: str
    offer: Mapping[str, str]
    says_phrase: bool


@dataclass(frozen=True)
class View:
    """What a user's policy gets for one turn. It holds nothing that the side may not know."""

    party: str
    round: int
    max_rounds: int
    values: Tables
    partner_values: Tables | None
    messages: Sequence[Said]
    rng: random.Random
    ask: Callable[[str], Awaitable[str]]
    write_note: Callable[[], Awaitable[str]]
    write_message: Callable[[str], Awaitable[str]]


Policy = Callable[[View], Awaitable[tuple[str, str]]]


def view_of(seat: Seat, turns: Sequence[Turn], rng: random.Random) -> View:
    def tables(side: int) -> Tables:
        # Copies, since every episode on a worker shares the game.
        return {name: dict(values) for name, values in seat.game.tables[side].items()}

    return View(
        party=seat.game.parties[seat.side],
        round=len(turns) // 2 + 1,
        max_rounds=seat.max_rounds,
        values=tables(seat.side),
        partner_values=tables(1 - seat.side) if seat.protocol.visibility else None,
        messages=[
            Said(turn.side == seat.side, turn.message.text, dict(turn.message.offer.options), turn.says_phrase)
            for turn in turns
        ],
        rng=rng,
        ask=lambda text: seat.ask([{"role": "user", "content": text}]),
        write_note=lambda: seat.write_note(turns),
        write_message=lambda note: seat.write_message(turns, note),
    )


def load_policy(path: Path) -> Policy:
    try:
        found = runpy.run_path(str(path)).get("policy")
    except Exception as error:
        raise ConfigError(f"{path}: the policy cannot be loaded: {type(error).__name__}: {error}") from error
    if not inspect.iscoroutinefunction(found) or len(inspect.signature(found).parameters) != 1:
        raise ConfigError(f"{path}: define `async def policy(view)`, which returns a note and a message.")
    policy: Policy = found
    return policy
