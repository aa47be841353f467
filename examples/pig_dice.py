"""Two models play TextArena's Pig Dice. It needs `pip install textarena`.

episweep run task=examples/pig_dice.py model=scripted/gambler seed='range(20)'

The game rolls with the global `random`, which follows each episode's seed.
"""

from dataclasses import dataclass

import textarena

from episweep import Episode, task


@dataclass(frozen=True)
class Params:
    winning_score: int = 50


def gambler(messages, sampling, rng) -> str:
    """A scripted player that rolls three times in four."""
    return "[roll]" if rng.random() < 0.75 else "[hold]"


@task(roles=["first", "second"], baselines={"gambler": gambler})
async def pig_dice(params: Params, episode: Episode) -> dict[str, float | str]:
    game = textarena.make("PigDice-v0-raw", winning_score=params.winning_score)
    game.reset(num_players=2)
    players = [episode.agent(role, defaults={"max_tokens": 500}) for role in ("first", "second")]
    dice, is_over = "", False
    while not is_over:
        seat, news = game.get_observation()
        move = await players[seat].reply("\n".join(text for sender, text, _ in news if sender != seat))
        game.roll_value = None
        is_over, _ = game.step(move)
        dice += str(game.roll_value or "")
    rewards, seats = game.close()
    return {
        "first_won": rewards[0] > 0,
        "forfeited": any(each["invalid_move"] for each in seats.values()),
        "dice": dice,
    }
