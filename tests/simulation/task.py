"""The task that every simulated episode plays. Each prompt depends on all replies before it, and so does the score."""

from typing import NamedTuple
from zlib import crc32

from simulation.provider import right_reply

# The cause for which an episode with each quirk must fail. The provider acts on the first four, by their prompts.
QUIRKS = {
    "poison": "temporary",
    "forbidden": "forbidden",
    "rejected": "bad_request",
    "refused": "refusal",
    "raises": "exception",
    "hangs": "episode_timeout",
    "kills": "killed_worker",
}


class Ask(NamedTuple):
    """Make these calls at once. Wait for the first `needed` of them, and then cancel the others."""

    model: str
    keys: list
    needed: int


class Step(NamedTuple):
    key: str
    seconds: float


def play(scenario, model, seed):
    """Yields an `Ask`, a `Step` or the name of a quirk, is sent the resulting texts, and returns the score."""
    state, quirk = seed, scenario.quirks.get(seed)
    last_call = max(at for at, turn in enumerate(scenario.turns) if turn != "step")
    for at, turn in enumerate(scenario.turns):
        key = f"{at}-{state}"
        if quirk and at == last_call:
            texts = yield quirk if quirk in ("raises", "hangs", "kills") else Ask(model, [f"{quirk}:{key}"], 1)
        elif turn == "step":
            texts = yield Step(key, 0.1 * (1 + seed % 5))
        elif turn in ("gather", "cancel"):
            texts = yield Ask(model, [f"{key}.{branch}" for branch in range(3)], 3 if turn == "gather" else 1)
        elif turn == "cancel 39":
            texts = yield Ask(model, [f"{key}.{branch}" for branch in range(40)], 1)
        else:
            texts = yield Ask(scenario.models[0].name if turn == "judge" else model, [key], 1)
        state = crc32(" ".join(texts).encode(), state)
    return state


def undisturbed_score(scenario, model, seed):
    playing, texts = play(scenario, model, seed), None
    try:
        while True:
            action = playing.send(texts)
            texts = [action.key] if type(action) is Step else [*map(right_reply, action.keys[: action.needed])]
    except StopIteration as end:
        return end.value
