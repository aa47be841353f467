"""What is left to play of some cells. It is counted in spans of seeds, and episodes are made one at a time."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from episweep.runtime.history import History
from episweep.storage import seeds
from episweep.storage.plan import Cell, Plan
from episweep.storage.seeds import Seeds

# An episode's place in a cell: (seed, the case's place in its file, the case's key)
Slot = tuple[int, int, str]
UNFINISHED = ("new", "begun", "raised", "failed")
FAILED = ("final", "raised", "failed")


@dataclass
class CellWork:
    """One cell's part of the work. An episode that two cells share belongs to the first.

    `counts` has its episodes by state, with `new` for the rest. Those in `again` have rows to replay.
    """

    cell: Cell
    counts: Counter[str] = field(default_factory=Counter)
    again: list[tuple[Slot, str]] = field(default_factory=list)
    _new: dict[Seeds, list[tuple[int, str]]] = field(default_factory=lambda: defaultdict(list))

    @property
    def todo(self) -> int:
        return len(self.again) + sum(seeds.count(each) * len(cases) for each, cases in self._new.items())

    def unplayed(self) -> Iterator[tuple[str, Seeds]]:
        """The seeds of each case that are to be played for the first time."""
        return ((case, each) for each, cases in self._new.items() for _, case in cases)

    def recall_too(self, inheriting: Callable[[str], Seeds]) -> None:
        """Count the new episodes with these seeds for their case among those that have rows to read first."""
        new, self._new = self._new, defaultdict(list)
        for each, place, case in ((each, *case) for each, cases in new.items() for case in cases):
            found = seeds.both(each, inheriting(case))
            self.again += [((seed, place, case), "new") for seed in seeds.each(found)]
            self._new[seeds.minus(each, found)].append((place, case))

    def new(self) -> Iterator[Slot]:
        """Seed by seed, so that a run that stops early leaves a balanced sample."""
        return heapq.merge(*(_slots(each, cases) for each, cases in self._new.items()))


def _slots(chosen: Seeds, cases: list[tuple[int, str]]) -> Iterator[Slot]:
    return ((seed, place, case) for seed in seeds.each(chosen) for place, case in cases)


def divide(plan: Plan, cells: Iterable[Cell], history: History, play: Iterable[str]) -> list[CellWork]:
    """`play` names the states whose episodes are to be played."""
    cells, play = list(cells), set(play)
    sharing = Counter(cell.setup for cell in cells)
    claimed: dict[str, Seeds] = {}
    works = []
    for cell in cells:
        works.append(work := CellWork(cell))
        for place, case in enumerate(plan.case_keys(cell) if cell.seeds else cell.picks):
            mine = seeds.union(cell.seeds, cell.picks[case]) if case in cell.picks else cell.seeds
            stem = cell.stem(case)
            if sharing[cell.setup] > 1:
                mine, claimed[stem] = seeds.minus(mine, claimed.get(stem, ())), seeds.union(mine, claimed.get(stem, ()))
            if mine := _sort_out(work, mine, history.states.get(stem, {}), play, (place, case)):
                work.counts["new"] += seeds.count(mine)
                if "new" in play:
                    work._new[mine].append((place, case))
    return works


def _sort_out(work: CellWork, mine: Seeds, states: Mapping[str, Seeds], play: set[str], case: tuple[int, str]) -> Seeds:
    """Count the seeds that have a history, and give the others."""
    for state, known in states.items():
        others = () if known == mine else seeds.minus(mine, known)
        work.counts[state] += seeds.count(found := seeds.minus(mine, others))
        if state in play:
            work.again += [((seed, *case), state) for seed in seeds.each(found)]
        mine = others
    return mine
