"""Which games to play: who meets whom, in which seats, and who speaks first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from zlib import crc32

import episweep
from episweep import ConfigError, Results, Setup
from episweep.tasks.negotiation.matchups import load
from episweep.tasks.negotiation.params import Params, Protocol
from episweep.tasks.negotiation.qualifier import QUALIFYING_GAME, outcomes


def design(params: Params, models: Sequence[str]) -> Iterator[Setup[Params]]:
    """Every pairing in both seatings and with both starters, unless `task.starter` names one."""
    if params.play == "qualifier":
        params = replace(params, game=QUALIFYING_GAME, issues=(), issue_weights=())
    params = replace(params, game=_name_or_path(params.game))
    first, second = (replace(seat, persona=_name_or_path(seat.persona)) for seat in map(params.protocol, (0, 1)))
    if params.pairs == "unequal" and first == second:
        return
    seatings = [params.seated(first, second)]
    if params.swap_seats and first != second:
        seatings.append(params.seated(second, first))
    for a, b in _pairings(params, list(dict.fromkeys(models))):
        # Sorted, so that a set-up and its mirror image in another cell of the sweep share a group.
        settings = repr((sorted(map(repr, (first, second))), params.seated(Protocol(), Protocol())))
        group = f"{' v '.join(sorted((a, b)))}, {params.game}, {crc32(settings.encode()):08x}"
        for model, other in dict.fromkeys([(a, b), (b, a)]):
            roles = {"side0": model, "side1": other} if a != b else {}
            for seating in seatings:
                for starter in (0, 1) if params.starter is None else (params.starter,):
                    yield Setup(replace(seating, starter=starter), model, roles, group)


def _name_or_path(given: str | Path) -> str | Path:
    """As a Path, a file is also looked for beside the sweep file, and is known by its content."""
    return Path(given).expanduser() if Path(given).suffix else given


def _pairings(params: Params, models: list[str]) -> list[tuple[str, str]]:
    if params.qualified and params.play != "qualifier":
        models = _passers(params.qualified, models)
    if params.play != "cross":
        if params.anchors:
            raise ConfigError("task.anchors names opponents, so it needs task.play=cross.")
        return [(model, model) for model in models]
    if params.anchors:
        pairs = [(model, anchor) for model in models if model not in params.anchors for anchor in params.anchors]
        if not pairs:
            raise ConfigError("Every swept model is among task.anchors. Name the model to place as model=NAME.")
        return pairs
    if len(models) < 2 and not params.qualified:
        raise ConfigError("task.play=cross needs two or more models. Give model=FIRST,SECOND, or task.anchors.")
    return list(combinations(models, 2))


def _passers(run: str, models: list[str]) -> list[str]:
    with episweep.connect(run) as db:
        found = outcomes(load(Results(db)))
    if undecided := [model for model in models if found.get(model, "undecided") == "undecided"]:
        raise ConfigError(
            f"task.qualified: {run} has no finished qualifier for {', '.join(undecided)}. "
            "Run experiment=negotiation_qualifier into that folder, resume it, or leave the model out. "
            "If its replies were cut off, run the qualifier with a higher sampling.max_tokens."
        )
    if passers := [model for model in models if found[model] == "passed"]:
        return passers
    raise ConfigError(f"task.qualified: none of {', '.join(models)} passed the qualifier in {run}.")
