"""Replays recorded episodes through the present code in this process. It makes no call and stores nothing."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from msgspec.structs import replace

from episweep.runtime import inheritance
from episweep.runtime.history import History
from episweep.runtime.loop_thread import LoopThread
from episweep.runtime.prepare import worker_spec
from episweep.runtime.progress import Count
from episweep.storage import ids
from episweep.storage.plan import Cell
from episweep.storage.records import Ended
from episweep.sweep.project import Project
from episweep.worker.dry import DryEpisode
from episweep.worker.episode import WorkerServices
from episweep.worker.protocol import LookUp, Orders, Recorded, Start, StepEnded, StoredCall
from episweep.worker.worker import Worker

_AT_ONCE = 500
# After Ctrl-C, task code may be blocking the loop.
_SECONDS_TO_CLOSE = 1.0


class Replayable(NamedTuple):
    """A recorded episode, with the cell as which to replay it. `run` is None for the project's own."""

    cell: Cell
    episode: str
    run: str | None = None


class Replayed(NamedTuple):
    """What came of one replay. `record` has the recorded rows by number, with their origins."""

    source: Replayable
    record: dict[int, Recorded]
    ended: Ended
    episode: DryEpisode

    @property
    def replies(self) -> list[Recorded]:
        return [row for row in self.record.values() if not row.step]

    @property
    def used(self) -> list[Recorded]:
        """The recorded replies that the present code asked for."""
        return [row for row in self.replies if row.key not in self.episode.unused]


def replay(
    project: Project, history: History, sources: Sequence[Replayable], runs_steps: bool = False
) -> Iterator[list[Replayed]]:
    """Replay the episodes, some hundreds at a time. Unless it `runs_steps`, one stops at a step that has no record."""
    if not sources:
        return
    player, thread = _Player(project, history, runs_steps), LoopThread("replay")
    try:
        thread.run(player.load(list({source.cell.id: source.cell for source in sources}.values())))
        with closing(Count(len(sources), "episodes replayed")) as count, project.code.watching_state(lambda: None):

            def show() -> None:
                if len(sources) > 1:  # For one episode, a bar would only be in a debugger's way.
                    count.show(player.ended)

            for at in range(0, len(sources), _AT_ONCE):
                yield thread.run(player.play(sources[at : at + _AT_ONCE]), show)
                show()
        thread.run(player.close())
    finally:
        thread.close(_SECONDS_TO_CLOSE)


def cost_of(replies: Sequence[Recorded]) -> float | None:
    """What the replies cost when they were bought, if that is known for all."""
    costs = [row.origin.cost_usd if row.origin else None for row in replies]
    return None if None in costs else sum(filter(None, costs), 0.0)


class _Player:
    """Drives one worker in the place of the core."""

    def __init__(self, project: Project, history: History, runs_steps: bool) -> None:
        self.ended = 0
        self._project, self._history, self._runs_steps = project, history, runs_steps
        self._episodes: dict[str, DryEpisode] = {}
        self._replies: dict[str, dict[str, Recorded]] = {}
        self._has_reports = asyncio.Event()

    async def load(self, cells: list[Cell]) -> None:
        worker = self._worker = Worker(self._has_reports.set, lambda _: None, self._host)
        worker.resources.tasks |= self._project.tasks
        worker.resources.load(replace(worker_spec(self._project, cells, {}), sources={}), self._project.blobs.read)
        worker.obey(Orders(cells=cells))

    def _host(self, services: WorkerServices, start: Start) -> DryEpisode:
        episode = self._episodes[start.episode] = DryEpisode(services, start, self._replies.pop(start.episode))
        return episode

    async def play(self, sources: Sequence[Replayable]) -> list[Replayed]:
        by_id = {ids.with_setup(source.episode, source.cell.setup): source for source in sources}
        found = inheritance.read(((source.run, source.episode) for source in sources), self._history)
        records = {id: found[source.run, source.episode] for id, source in by_id.items()}
        waiting, ended = list(reversed(by_id)), dict[str, Ended]()
        while len(ended) < len(by_id):
            # A task that shares state among its episodes may rely on the run's limit.
            room = self._project.operation.concurrency - (len(by_id) - len(waiting) - len(ended))
            due = [waiting.pop() for _ in range(min(room, len(waiting)))]
            self._worker.obey(Orders(starts=[self._start(id, by_id[id].cell, records[id]) for id in due]))
            await self._has_reports.wait()
            self._has_reports.clear()
            reports = self._worker.collect()
            ended |= (latest := {report.episode: report for report in reports if type(report) is Ended})
            self.ended += len(latest)
            releases = [report.serial for report in reports if type(report) is StepEnded]
            stored = self._look_up([report for report in reports if type(report) is LookUp], by_id)
            self._worker.obey(Orders(releases=releases, found=stored))
        return [Replayed(source, records[id], ended[id], self._episodes.pop(id)) for id, source in by_id.items()]

    def _start(self, id: str, cell: Cell, record: Mapping[int, Recorded]) -> Start:
        case, rows = ids.case_of(id), [replace(row, origin=None) for row in record.values()]
        self._replies[id] = {row.key: row for row in record.values() if not row.step}
        start = Start(id, cell.id, ids.split(id)[1], self._project.cases(cell).get(case), rows, offline=True)
        start.parent = ids.parent_of(case, cell.forked.parent_setup)[0] if cell.forked else None
        start.runs_steps = self._runs_steps
        start.accepts_changes = self._runs_steps and self._project.operation.accept_changes
        return start

    def _look_up(self, asked: Sequence[LookUp], by_id: Mapping[str, Replayable]) -> list[tuple[str, StoredCall | None]]:
        sources = {each.episode: by_id[each.episode] for each in asked}
        keys: dict[str | None, dict[str, str]] = defaultdict(dict)
        for each in asked:
            keys[sources[each.episode].run][sources[each.episode].episode] = each.key
        stored = {run: self._history.of_run(run).requests(chosen) for run, chosen in keys.items()}
        return [(id, stored[source.run].get(source.episode)) for id, source in sources.items()]

    async def close(self) -> None:
        await self._worker.close()
