"""This module counts the calls and dollars that `reuse` will save, by replaying the twins' records."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from episweep.core.state import Twin
from episweep.runtime import dry, twins
from episweep.runtime.dry import Replayable
from episweep.runtime.history import History
from episweep.runtime.remaining import CellWork
from episweep.storage import ids, seeds
from episweep.sweep.project import Project

# Of more episodes than this, an even sample is replayed.
_MOST_REPLAYED = 2000


@dataclass
class Saving:
    """This holds what one cell takes from its twins. `usd` leaves out the `unpriced` calls."""

    episodes: int = 0
    calls: float = 0.0
    usd: float = 0.0
    unpriced: bool = False


def savings(
    project: Project, works: Sequence[CellWork], found: Mapping[str, Sequence[Twin]], history: History
) -> dict[str, Saving]:
    """By cell. A replay ends at its first new request, so a later one that still fits is not counted."""
    sources: dict[str, list[Replayable]] = defaultdict(list)
    for work in works:
        for case, left in work.unplayed() if work.cell.id in found else ():
            for twin in found[work.cell.id]:
                played = seeds.both(left, twins.played_seeds([twin], case, history))
                stem, left = ids.stem(twin.setup, case), seeds.minus(left, played)
                sources[work.cell.id] += [
                    Replayable(work.cell, ids.episode_id(stem, n), twin.run) for n in seeds.each(played)
                ]
    stride = sum(map(len, sources.values())) // _MOST_REPLAYED + 1
    samples = {id: own[::stride] for id, own in sources.items() if own}
    saved = {id: Saving(len(sources[id])) for id in samples}
    for chunk in dry.replay(project, history, [source for own in samples.values() for source in own]):
        for replayed in chunk:
            id, costs = replayed.source.cell.id, [row.origin and row.origin.cost_usd for row in replayed.used]
            weight = len(sources[id]) / len(samples[id])
            saved[id].calls += weight * len(costs)
            saved[id].usd += weight * sum(cost for cost in costs if isinstance(cost, float))
            saved[id].unpriced |= None in costs
    return saved
