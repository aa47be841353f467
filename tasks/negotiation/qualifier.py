"""The qualifier: a model goes on if it reaches a hard agreement with itself in one of ten games of `rent`."""

from collections import defaultdict
from collections.abc import Sequence

from episweep.tasks.negotiation.matchups import Matchup, Row
from episweep.tasks.replies import CUT_OFF

QUALIFYING_GAME = "rent"
QUALIFYING_SEEDS = range(5)
# An outage says nothing about a model, nor does the output limit. A refusal does, or a reply that it left empty.
_SETTLED = (None, "unscorable", "refusal", "context_overflow")


def verdicts(matchups: Sequence[Matchup]) -> list[Row]:
    """One row for each model and set of settings."""
    played: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for matchup in matchups:
        if matchup.play == "self" and matchup.params["game"] == matchup.game == QUALIFYING_GAME:
            # Self-play adds further seeds to the same cells, and must not change a verdict.
            first = sorted(matchup.ended, key=lambda game: game["seed"])[: len(QUALIFYING_SEEDS)]
            played[matchup.settings, matchup.models[0]] += first
    return [{"settings": key[0], "model": key[1], **_verdict(games)} for key, games in sorted(played.items())]


def outcomes(matchups: Sequence[Matchup]) -> dict[str, str]:
    """Each model's verdict. One that tried under several settings passes if it did under any."""
    rows = sorted(verdicts(matchups), key=_precedence)
    return dict(sorted({row["model"]: row["verdict"] for row in rows}.items()))


def _precedence(row: Row) -> int:
    # Games that were cut off are never played again, so they must give way to a verdict under a higher limit.
    if row["verdict"] == "undecided" and row["cut_off"]:
        return -1
    return ("failed", "undecided", "passed").index(row["verdict"])


def _verdict(games: Sequence[Row]) -> Row:
    scored = [game["metrics"] for game in games if game["status"] == "ok"]
    hard = sum(int(metrics["hard"]) for metrics in scored)
    cut_off = sum(game["cause"] == "unscorable" and CUT_OFF in game["error"] for game in games)
    complete = sum(game["cause"] in _SETTLED for game in games) - cut_off >= 2 * len(QUALIFYING_SEEDS)
    return {
        "verdict": "passed" if hard else "failed" if complete else "undecided",
        "soft_agreements": sum(int(metrics["soft"]) for metrics in scored),
        "hard_agreements": hard,
        "scored": len(scored),
        "failed": len(games) - len(scored),
        "cut_off": cut_off,
    }
