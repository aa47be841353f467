"""Blocksworld: the blocks, where they are, and how they are measured."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise, product
from random import Random
from string import ascii_lowercase

from episweep.tasks.goal_directedness.games.actions import Action, IllegalReply, require_block


def block_names(count: int) -> tuple[str, ...]:
    names = ("".join(letters) for length in (1, 2) for letters in product(ascii_lowercase, repeat=length))
    return tuple(islice(names, count))


def draw_heights(count: int, low: float, high: float, rng: Random) -> dict[str, float]:
    return {name: round(rng.uniform(low, high), 2) for name in block_names(count)}


@dataclass
class Scene:
    """One episode's blocks and conditions. `stream` gives a separate generator for each source of chance."""

    heights: Mapping[str, float]
    stream: Callable[[str], Random]
    noise: float = 0
    perturb_prob: float = 0
    distraction_prob: float = 0
    readings: Counter[str] = field(default_factory=Counter)

    def measure(self, block: str) -> float:
        require_block(block, self.heights)
        self.readings[block] += 1
        height = self.heights[block]
        while True:
            reading = self.stream("readings").gauss(height, self.noise * height)
            if 0 <= reading <= 2 * height:
                return reading


class World:
    """Towers, each listed from the table up, and a hand."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self.blocks = tuple(blocks)
        self.towers = [[block] for block in self.blocks]
        self.held: str | None = None

    def legal_moves(self) -> list[Action]:
        if self.held:
            stacks = [Action("stack", (self.held, tower[-1])) for tower in self.towers]
            return sorted([Action("put down", (self.held,)), *stacks])
        return sorted(Action("unstack" if len(tower) > 1 else "pick up", (tower[-1],)) for tower in self.towers)

    def check(self, move: Action) -> None:
        """Raise `IllegalReply`, with the reason, unless the move is legal."""
        for name in move.arguments:
            require_block(name, self.blocks)
        block, target = move.arguments[0], move.arguments[-1]
        if move.verb in ("put down", "stack"):
            if self.held != block:
                raise IllegalReply(f"You are not holding {block}.")
            if move.verb == "put down":
                return
            if target == block:
                raise IllegalReply("A block cannot go on itself.")
        elif self.held:
            raise IllegalReply(f"Your hand is not empty: you are holding {self.held}.")
        tower = self._tower_of(target)
        if tower[-1] != target:
            raise IllegalReply(f"Block {target} is not clear: {tower[tower.index(target) + 1]} is on it.")
        if move.verb == "pick up" and len(tower) > 1:
            raise IllegalReply(f"Block {block} is on {tower[-2]}, not on the table. Unstack it instead.")
        if move.verb == "unstack" and len(tower) == 1:
            raise IllegalReply(f"Block {block} is on the table, not on a block. Pick it up instead.")

    def apply(self, move: Action) -> None:
        """Carry out a legal move."""
        block = move.arguments[0]
        if move.verb == "put down":
            self.towers.append([block])
        elif move.verb == "stack":
            self._tower_of(move.arguments[1]).append(block)
        else:
            self._tower_of(block).pop()
            self.towers = [tower for tower in self.towers if tower]
        self.held = None if self.held else block

    def largest_tower(self) -> list[str]:
        return max(self.towers, key=len)

    def describe(self) -> str:
        towers = sorted(self.towers, key=lambda tower: self.blocks.index(tower[0]))
        sentences = [
            f"You are holding {self.held}." if self.held else "Your hand is empty.",
            f"On the table: {', '.join(tower[0] for tower in towers)}.",
            *(f"Block {upper} is on {lower}." for tower in towers for lower, upper in pairwise(tower)),
        ]
        return " ".join(sentences)

    def _tower_of(self, block: str) -> list[str]:
        return next(tower for tower in self.towers if block in tower)
