"""What a user may change while a workload is played: its budget, concurrency, quotas, pause and cells."""

from collections import deque
from collections.abc import Collection, Mapping

from episweep.core import events
from episweep.core.batches import Batches
from episweep.core.calls import Calls
from episweep.core.effects import Context
from episweep.core.episodes import Episodes
from episweep.core.ledger import Ledger
from episweep.core.notices import Notices
from episweep.core.routes import Route
from episweep.core.state import RunState, Workload
from episweep.sweep.schema import Api


class Changes:
    """Applies each change at once. Calls that are at a provider are never touched, since they are paid for."""

    def __init__(
        self,
        context: Context,
        workload: Workload,
        ledger: Ledger,
        episodes: Episodes,
        calls: Calls,
        batches: Batches,
        notices: Notices,
    ) -> None:
        self._context, self._workload, self._ledger, self._episodes = context, workload, ledger, episodes
        self._calls, self._batches, self._notices = calls, batches, notices
        self._paused_at: float | None = None

    def handle(self, event: events.ChangeEvent) -> None:
        match event:
            case events.BudgetSet(usd):
                self._context.effects.refusal = self._set_budget(usd)
            case events.ConcurrencySet(concurrency):
                self._workload.concurrency = concurrency
            case events.PauseSet(is_paused):
                self._set_pause(is_paused)
            case events.QuotasSet(apis):
                self._set_quotas(apis)
            case events.CellsDropped(cells):
                self._drop(cells)

    def _set_budget(self, usd: float | None) -> str | None:
        """Gives why that cannot be the budget, if so."""
        ledger, before = self._ledger, self._ledger.cap_usd
        if usd is not None and not ledger.is_capped and (obstacle := self._calls.obstacle_to_budget()):
            return f"{obstacle} That takes a stop, and a resume with it."
        if refusal := ledger.set_cap(usd):
            return refusal
        self._batches.hold_lanes()
        if self._workload.state is RunState.OUT_OF_BUDGET and ledger.cap_usd > before:
            self._workload.state = RunState.RUNNING
            self._notices.back_in_budget()
        return None

    def _set_pause(self, is_paused: bool) -> None:
        """The time of a pause does not count as time for which a model was down, or refused a call."""
        now, workload = self._context.now, self._workload
        if is_paused and not workload.is_paused:
            self._paused_at = now
        elif workload.is_paused and not is_paused and self._paused_at is not None:
            seconds = now - self._paused_at
            for route in workload.routes:
                if (since := route.health.down_since) is not None:
                    route.health.down_since = min(now, since + seconds)
                for call in self._episodes.calls_to(route):
                    if call.first_sent_at is not None:
                        call.first_sent_at = min(now, call.first_sent_at + seconds)
        workload.is_paused = is_paused

    def _set_quotas(self, apis: Mapping[Route, Api]) -> None:
        changed = {route.pool: None for route, api in apis.items() if route.api != api and not route.is_scripted}
        for route, api in apis.items():
            route.api = api
        for pool in changed:
            pool.restate([route for route in apis if route.pool is pool], self._context.now)
        self._calls.admission.unpark()

    def _drop(self, cells: Collection[str]) -> None:
        workload, episodes = self._workload, self._episodes
        for progress in workload.cells:
            if progress.cell.id in cells and not progress.is_dropped:
                progress.is_stopped = progress.is_dropped = True
                unstarted = progress.todo - progress.started
                progress.lane.total -= unstarted
                workload.planned -= unstarted
        episodes.suspects = deque(pending for pending in episodes.suspects if not pending.progress.is_dropped)
        for episode in [episode for episode in episodes.active.values() if episode.pending.progress.is_dropped]:
            episodes.abort(episode)
