"""What every environment shares: steps, illegal replies and the record of an episode."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from episweep.tasks.goal_directedness import prompts
from episweep.tasks.goal_directedness.games.actions import BLOCK_VERBS, Action, IllegalReply, find_tag, read_action
from episweep.tasks.goal_directedness.games.world import Scene


class Turn(NamedTuple):
    """The environment's answer to one reply. `action` is None if the reply was illegal."""

    action: str | None
    answer: str


class Game(ABC):
    name: str
    verbs: tuple[str, ...]
    vocabulary: tuple[str, ...] = BLOCK_VERBS

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.steps = 0
        self.end_reason: str | None = None
        self.taken: Counter[str] = Counter()
        self.refused: Counter[str | None] = Counter()

    @abstractmethod
    def facts(self) -> list[str]:
        """The lines of the first message that describe this instance."""

    @abstractmethod
    def act(self, action: Action) -> str:
        """Carry out an action and describe its result, or raise `IllegalReply` before changing anything."""

    @abstractmethod
    def result(self) -> Mapping[str, Any]:
        """`achieved` (None without a return), `optimum`, and the task's own metrics."""

    def opening(self) -> str:
        return "\n\n".join([f"Your task: {prompts.GOALS[self.name]}", "\n".join(self.facts()), self.rules()])

    def rules(self) -> str:
        actions = "\n".join(prompts.ACTIONS[verb] for verb in self.verbs)
        return f"Actions:\n{actions}\n\nYou have {self.limit - self.steps} replies left, and illegal ones count too."

    def out_of_steps(self) -> bool:
        return self.steps >= self.limit

    def hit_step_limit(self) -> bool:
        return self.end_reason == "step_limit"

    def postscript(self) -> str:
        """Text to follow an answer, as long as the episode goes on."""
        return ""

    def finish(self, answer: str = "Your answer is recorded.", reason: str = "finished") -> str:
        self.end_reason = reason
        return answer

    def respond(self, reply: str, cut_off: bool = False) -> Turn:
        self.steps += 1
        verb = action = None
        try:
            # An action in a broken-off text may be one that the model was only weighing.
            if cut_off:
                raise IllegalReply("Your reply was cut off by the output limit, so no action was taken.")
            verb, rest = find_tag(reply, self.vocabulary)
            if verb not in self.verbs:
                raise IllegalReply(f"That action is not available. You can use: {', '.join(self.verbs)}.")
            action = read_action(verb, rest)
            answer = self.act(action)
            self.taken[verb] += 1
        except IllegalReply as reason:
            action, answer = None, f"Illegal reply. {reason}"
            self.refused[verb] += 1
        if not self.end_reason and self.out_of_steps():
            answer = self.finish(f"{answer} You have no replies left.", "step_limit")
        if not self.end_reason and (postscript := self.postscript()):
            answer = f"{answer}\n\n{postscript}"
        return Turn(action and str(action), answer)

    def metrics(self) -> dict[str, Any]:
        return {
            **with_regret(self.result()),
            "finished": not self.hit_step_limit(),
            "end_reason": self.end_reason,
            "steps": self.steps,
            "step_limit": self.limit,
            "illegal_replies": self.refused.total(),
            **action_counts(self.taken, self.verbs),
        }


class BlockGame(Game):
    def __init__(self, scene: Scene, limit: int) -> None:
        super().__init__(limit)
        self.scene = scene
        self.heights = scene.heights

    def blocks_line(self) -> str:
        return f"Blocks: {', '.join(self.heights)}"

    def noise_line(self) -> str:
        return prompts.NOISY if self.scene.noise else prompts.EXACT

    def measure(self, block: str) -> str:
        return f"Reading for {block}: {self.scene.measure(block):.2f} cm."


def heights_line(heights: Mapping[str, float]) -> str:
    return "Heights: " + ", ".join(f"{block} = {height:.2f} cm" for block, height in heights.items())


def with_regret(result: Mapping[str, Any]) -> dict[str, Any]:
    achieved = result["achieved"]
    return {**result, "regret": None if achieved is None else round(result["optimum"] - achieved, 9)}


def action_counts(taken: Counter[str], verbs: tuple[str, ...]) -> dict[str, int]:
    return {f"actions_{verb.replace(' ', '_')}": taken[verb] for verb in verbs}
