"""What is left to play of some cells. It is counted in spans of seeds, and episodes are made one at a time."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from episweep.engine.history import History
from episweep.storage import seeds
from episweep.storage.plan import Cell, Plan
from episweep.storage.seeds import Seeds

# (seed, the case's place in its file, the case's key)
Turn = tuple[int, int, str]
FAILED = ("final", "raised", "failed")


@dataclass
class Share:
    """One cell's part of the work. An episode that two cells share belongs to the first.

    `counts` has its episodes by state, with `new` for the rest. Those in `again` have rows to replay.
    """

    cell: Cell
    counts: Counter[str] = field(default_factory=Counter)
    again: list[tuple[Turn, str]] = field(default_factory=list)
    _new: dict[Seeds, list[tuple[int, str]]] = field(default_factory=lambda: defaultdict(list))

    @property
    def todo(self) -> int:
        return len(self.again) + sum(seeds.count(each) * len(cases) for each, cases in self._new.items())

    def new(self) -> Iterator[Turn]:
        """Seed by seed, so that a run that stops early leaves a balanced sample."""
        return heapq.merge(*(_turns(each, cases) for each, cases in self._new.items()))


def _turns(chosen: Seeds, cases: list[tuple[int, str]]) -> Iterator[Turn]:
    return ((seed, place, case) for seed in seeds.each(chosen) for place, case in cases)


def divide(plan: Plan, cells: Iterable[Cell], history: History, play: Iterable[str]) -> list[Share]:
    """`play` names the states whose episodes are to be played."""
    cells, play = list(cells), set(play)
    sharing = Counter(cell.setup for cell in cells)
    claimed: dict[str, Seeds] = {}
    shares = []
    for cell in cells:
        shares.append(share := Share(cell))
        for place, case in enumerate(plan.case_keys(cell) if cell.seeds else cell.picks):
            mine = seeds.union(cell.seeds, cell.picks[case]) if case in cell.picks else cell.seeds
            stem = cell.stem(case)
            if sharing[cell.setup] > 1:
                mine, claimed[stem] = seeds.minus(mine, claimed.get(stem, ())), seeds.union(mine, claimed.get(stem, ()))
            if mine := _sort_out(share, mine, history.states.get(stem, {}), play, (place, case)):
                share.counts["new"] += seeds.count(mine)
                if "new" in play:
                    share._new[mine].append((place, case))
    return shares


def _sort_out(share: Share, mine: Seeds, states: Mapping[str, Seeds], play: set[str], case: tuple[int, str]) -> Seeds:
    """Count the seeds that have a history, and give the others."""
    for state, known in states.items():
        others = () if known == mine else seeds.minus(mine, known)
        share.counts[state] += seeds.count(found := seeds.minus(mine, others))
        if state in play:
            share.again += [((seed, *case), state) for seed in seeds.each(found)]
        mine = others
    return mine
