"""The ratings and the predictions that follow from them, for each set of settings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from episweep import Note, Table
from episweep.tasks.negotiation.matchups import Matchup, Row
from episweep.tasks.negotiation.report import tables
from episweep.tasks.negotiation.report.ratings import Deal, fit
from episweep.tasks.negotiation.scoring import win

# These change what is recorded about a game, but not how it is played.
_INCIDENTAL = ("run", "probe", "extractor")


def standings(
    matchups: Sequence[Matchup], found: tables.Estimates, earlier: Sequence[Matchup] | None
) -> Iterator[Table | Note]:
    """With `earlier`, the ratings of that run's players stay fixed, and new players are placed among them."""
    agreement = {(row["settings"], row["model"]): row["soft"] for row in tables.rows(found, "cross_play", ["soft"])}
    rated: list[Row] = []
    predicted: list[Row] = []
    for settings, played in _by_settings(matchups).items():
        under = f" under {settings}" if settings else ""
        known = [matchup for matchup in earlier or () if matchup.play == "cross" and _alike(matchup, played[0])]
        if earlier is not None and not _deals(known):
            yield Note(f"No ratings{under}: the anchors' run has no cross-play deals with the same settings.")
            continue
        anchors = fit(_deals(known)) if known else None
        ratings = fit(_deals(played), anchors)
        if unrated := sorted({player for matchup in played for player in matchup.players} - set(ratings.players)):
            others = "an anchor" if anchors else "the other models"
            yield Note(f"No rating{under} for {', '.join(unrated)}: no chain of deals leads to {others}.")
        if known and {matchup.game for matchup in known} != {matchup.game for matchup in played}:
            yield Note(f"The anchors were rated on other games than were played here{under}, so placings may be off.")
        before = {model: sampling for matchup in known for model, sampling in matchup.sampling.items()}
        if changed := {model for m in played for model, now in m.sampling.items() if before.get(model, now) != now}:
            yield Note(f"{', '.join(sorted(changed))} had other sampling in the anchors' run, so placings may be off.")

        deals = _deals([*played, *known])
        for player in sorted(ratings.players, key=lambda name: ratings.rating(name).value or 0, reverse=True):
            row: Row = {"settings": settings, "model": player, **ratings.rating(player).columns("rating")}
            row |= {"deals": sum(player in deal[:2] for deal in deals), "soft": agreement.get((settings, player))}
            rated.append(row | ({"anchor": player in anchors.players} if anchors else {}))
        met = {frozenset(matchup.players) for matchup in (*played, *known) if matchup.games}
        predicted += [
            {"settings": settings, "model": a, "opponent": b, **ratings.chance(a, b).columns("win_rate")}
            for a, b in combinations(reversed(ratings.players), 2)
            if frozenset((a, b)) not in met
        ]
    caption = (
        "A gap of 400 means odds of 10 to 1 to get the better half of a deal. "
        "Games without a deal do not count, so read each rating beside its agreement rate (soft)."
    )
    yield from tables.table("ratings", "Ratings", rated, caption)
    yield from tables.table("predictions", "Predicted win rates of pairs that have not met", predicted)


def _by_settings(matchups: Sequence[Matchup]) -> dict[str, list[Matchup]]:
    grouped = defaultdict(list)
    for matchup in matchups:
        if matchup.play == "cross":
            grouped[matchup.settings].append(matchup)
    return grouped


def _alike(first: Matchup, second: Matchup) -> bool:
    keys = (first.rules.keys() | second.rules.keys()) - set(_INCIDENTAL)
    return all(first.rules.get(key) == second.rules.get(key) for key in keys)


def _deals(matchups: Sequence[Matchup]) -> list[Deal]:
    return [(*m.players, win(game["u0"], game["u1"])) for m in matchups for game in m.games if game["soft"]]
