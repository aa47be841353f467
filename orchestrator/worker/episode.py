"""One episode in progress: runs the task, with its steps and tables, and reports how it ended."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple, cast

from episweep.authoring.episode import Case, Episode
from episweep.errors import Unscorable
from episweep.storage import ids
from episweep.storage.records import Asked, Ended
from episweep.storage.step_kinds import STEP
from episweep.worker import differences, failures, generators, self_check, state, values
from episweep.worker.channel import AgentChannel, MuteReply, Request
from episweep.worker.crashes import CrashLog
from episweep.worker.differences import NewCall
from episweep.worker.inbox import Inbox, JournalLink
from episweep.worker.prompts import Prompts
from episweep.worker.protocol import LookUp, Muted, Recorded, Start, StoredCall, Warned
from episweep.worker.replay import Divergence, Replay, rewind_row
from episweep.worker.resources import WorkerResources
from episweep.worker.steps import Steps, in_step
from episweep.worker.threads import Threads
from episweep.worker.timers import Timers
from episweep.worker.waits import EpisodeTasks
from episweep.worker.watchdog import Watchdog

_KILLED = (
    "The process died 3 times while this episode's code was running. Look for os._exit, a crash in a library or a lack "
    "of memory. To play it again, add accept_changes=true, or use engine=ray, where only a worker would die."
)


class WorkerServices(NamedTuple):
    """What a worker lends to each of its episodes. `started` counts the new episodes of each task."""

    resources: WorkerResources
    threads: Threads
    watchdog: Watchdog
    ask: Callable[[Asked, Request], None]
    journal: JournalLink
    end: Callable[[Ended], None]
    started: Counter[Any]
    is_moving: Callable[[], bool]


class RunningEpisode:
    """The host of one `Episode`. It starts to play at once. Once it `is_over`, the task has no more effect."""

    def __init__(self, worker: WorkerServices, start: Start) -> None:
        self.id, self.start, self.is_over = start.episode, start, False
        self.seed = ids.split(start.parent)[1] if start.parent else start.seed
        self.resources, self.ask, self.post = worker.resources, worker.ask, worker.journal.post
        self.loop, self.prompts = asyncio.get_running_loop(), Prompts()
        self.mute: dict[tuple[str, str], list[MuteReply] | None] = {}
        self.temporary: list[str] = []
        self.inbox = Inbox(EpisodeTasks(self.id, CrashLog.mark_of(self.id)), worker.journal)
        self.inbox.tasks.timers = self._own_timers
        self.replay: Replay | None = None
        self._worker, self._has_ended = worker, False
        self._repeats: dict[str, int] = {}
        self._tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._timers: Timers | None = None
        self._explain: Callable[[StoredCall | None], None] | None = None
        self._tasks = [worker.watchdog.follow(self.inbox.tasks, self._run())]
        self.offered = {} if start.parent else {each.key: each for each in start.inherited}
        if (record := _record_of(start)) or start.offline:
            callbacks = self._diverge, self._repeat_step, self._is_lent
            self.replay = Replay(record, self.inbox, start.offline, *callbacks)
            self._tasks.append(asyncio.Task(self.replay.run()))

    async def _run(self) -> None:
        if self._worker.watchdog.crashes.is_killer(self.id):
            self.abort("killed_worker", _KILLED)
            return
        try:
            metrics = values.metrics(await self._play())
            self._check_that_all_spoke()
        except GeneratorExit:
            raise
        except BaseException as error:
            if not self.is_over:
                self._fail(error)
        else:
            if not self.is_over:
                await self._score(Ended(self.id, time.time(), metrics, dict(self._tables)))

    def _play(self) -> Any:
        start = self.start
        cell = self.cell = self.resources.cell(start.cell)
        generators.current.set(generators.Generators(f"{self.seed}/global"))
        state.temporary.set(self.temporary)
        if not self.replay and self._worker.started[cell.task] < self_check.EPISODES:
            self._worker.started[cell.task] += 1
            self.inbox.kept = []
        case = start.case and Case(*start.case)
        # A fork must ask for what its parent did, so its task is not told that it is one.
        id, roles = start.parent or self.id, (cell.stored.forked or cell.stored).roles
        return cell.task.play(cell.params, self._for_task(id, self.seed, case, cell.inputs, roles))

    def _for_task(
        self, id: str, seed: int, case: Case | None, inputs: Mapping[str, Any], roles: Mapping[str, str]
    ) -> Episode:
        return Episode(id, seed, case, inputs, roles, self)

    async def _score(self, ended: Ended) -> None:
        start = self.start
        if self.replay and not start.offline and (unclaimed := self.replay.unclaimed()):
            self._diverge(Divergence(None, unclaimed[0]))
        elif start.expected is not None and (difference := differences.of_metrics(start.expected, ended.metrics)):
            self.abort("diverged", f"{difference} {differences.METRIC_ADVICE}")
        else:
            if self.inbox.kept and self._steps.skips_work and not self._steps.changes_state:
                self._stop()
                self._tasks = [cast("asyncio.Task[None]", asyncio.current_task())]
                await self_check.SelfCheck(self._start_rerun, self.post, self.warn).run(ended)
            self._end(ended)

    def _start_rerun(self, journal: JournalLink, end: Callable[[Ended], None]) -> "RunningEpisode":
        start = Start(self.id, self.start.cell, self.start.seed, self.start.case, self.inbox.kept or [], offline=True)
        start.parent = self.start.parent
        rerun = RunningEpisode(self._worker._replace(journal=journal, end=end), start)
        self._explain = rerun.explain
        return rerun

    def _check_that_all_spoke(self) -> None:
        """A task that never asked whether its replies were cut off has scored an agent that did not get to speak."""
        for (agent, model), replies in self.mute.items():
            if replies and not any(reply.is_understood for reply in replies):
                raise Unscorable(
                    f"Every reply of {model} as '{agent}' was empty and cut off. Raise sampling.max_tokens."
                )

    def _fail(self, error: BaseException) -> None:
        ended = failures.ending(self.id, error, self.resources.hide_keys)
        if ended.cause == "exception" and not self.start.offline:
            self._allow_retry(list(failures.chain(error)))
        self._end(ended)

    def _allow_retry(self, errors: list[BaseException]) -> None:
        """If a step's error or a timeout ended the episode, a resume is to try that again."""
        steps = [key for key, failure in self._steps.failures.items() if any(each is failure for each in errors)]
        is_timeout = any(isinstance(each, TimeoutError | asyncio.CancelledError) for each in errors)
        if steps or (is_timeout and (self.inbox.has_rows or self.replay)):
            self.inbox.note(rewind_row(self.id, since=steps[-1] if steps else ""))

    def _diverge(self, divergence: Divergence) -> None:
        """End the episode, as soon as the recorded request is at hand to show the difference."""
        claim, recorded = divergence
        self._stop()

        def explain(stored: StoredCall | None) -> None:
            messages = claim and list(map(self.prompts.messages.__getitem__, claim.detail[0]))
            text = differences.of_calls(stored, claim and NewCall(claim.name, messages or [], claim.detail[1]))
            self.abort("diverged", f"{text} {differences.CALL_ADVICE}")

        if recorded:
            self._explain = explain
            self.post(LookUp(self.id, recorded.key))
        else:
            explain(None)

    def explain(self, stored: StoredCall | None) -> None:
        """Take the answer to a `LookUp`."""
        if self._explain:
            self._explain(stored)

    def _repeat_step(self, divergence: Divergence) -> None:
        claim, recorded = divergence
        assert claim and recorded and recorded.step
        text = differences.of_arguments(claim.name, recorded.step.arguments, claim.detail.arguments)
        if self.start.offline and not self.start.accepts_changes:
            self.halt_at_step(f"{text} {differences.STEP_ADVICE}")
        else:
            self.warn(f"{text} So it ran again in the replay of episode {self.id}.", f"arguments {claim.name}")

    def halt_at_step(self, error: str) -> None:
        """End a replay at a step that it can neither skip nor run."""
        self.abort("diverged", error)

    def abort(self, cause: str, error: str) -> None:
        """End the episode. Whatever the task does from now on has no effect."""
        self._end(Ended(self.id, time.time(), cause=cause, error=self.resources.hide_keys(error)))

    def _stop(self) -> None:
        self.is_over = self.inbox.is_closed = True
        self.inbox.tasks.timers = None
        if self._timers:
            self._timers.close()
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        self._tasks, self._timers = [], None

    def _end(self, ended: Ended) -> None:
        if not self._has_ended:
            self._has_ended, self._explain = True, None
            if model := next((model for (_, model), replies in self.mute.items() if replies), None):
                self.post(Muted(self.id, model))
            self._worker.end(ended)
            self._stop()
            # The steps point back here, and that circle would keep the whole history until a full collection.
            vars(self).pop("_steps", None)

    def warn(self, text: str, key: str) -> None:
        self.post(Warned(self.resources.hide_keys(text), f"{self.cell.task.name} {key}"))

    def key(self, request: bytes) -> str:
        """Taken before any await, so that identical requests are numbered as the task made them."""
        digest = sha256(request).hexdigest()[:16]
        self._repeats[digest] = count = self._repeats.get(digest, -1) + 1
        return f"{digest}.{count}" if count else digest

    def is_in_step(self) -> bool:
        return in_step.get() is not None

    def is_running(self) -> bool:
        """Whether the code that asks is in one of the episode's own asyncio tasks."""
        return self._worker.watchdog.running is self.inbox.tasks

    def _own_timers(self) -> Timers | None:
        """A step's timers are no part of the record: its outcome is."""
        if in_step.get():
            return None
        self._timers = self._timers or Timers(self.inbox, self.replay)
        return self._timers

    def has_timeout(self) -> bool:
        return bool(self._timers and self._timers.has_timeout)

    def shared_state(self) -> Iterable[Any]:
        """What was there before the episode began, and outlasts it."""
        cell, case = self.cell, self.start.case
        outer = [*state.variables(cell.task.play).values(), *self.task_globals().values()]
        return [cell.params, cell.inputs, case and case[1], *outer, *self._worker.threads.shared_objects()]

    def _is_lent(self, lock: Any, outer: Iterable[Any]) -> bool:
        if lock not in self._locks:
            self._locks[lock] = state.reaches([*self.shared_state(), *outer], lock)
        return self._locks[lock] and self._worker.is_moving()

    def task_globals(self) -> Mapping[str, Any]:
        return state.globals_of(self.cell.task.play)

    @cached_property
    def _locks(self) -> dict[Any, bool]:
        return {}

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self, self._worker.threads)

    def channel(self, agent: str, role: str) -> AgentChannel:
        return AgentChannel(self, agent, role)

    def record(self, table: str, row: dict[str, Any]) -> None:
        if not self.is_over:
            row = values.row(table, row)
            self._tables[table].append(row)
            if step := in_step.get():
                step.changed = f"the table '{table}'"

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kind: str = STEP,
        timeout: float | None = None,
    ) -> Any:
        return await self._steps.step(name, function, args, kind, timeout)

    async def tool(
        self, agent: str, name: str, arguments: str, run: Callable[[], Any], render: Callable[[Any], Any], once: bool
    ) -> Any:
        return await self._steps.tool(agent, name, arguments, run, render, once)

    async def shared(self, key: Hashable, load: Callable[[], Any]) -> Any:
        return await self._steps.shared(key, load)


def _record_of(start: Start) -> list[Recorded]:
    """What an episode has to repeat: its own record, and for a fork what it has yet to copy from its parent."""
    if not (start.parent and start.inherited):
        return start.recorded
    own = {each.key for each in start.recorded}
    return [*start.recorded, *(each for each in start.inherited if each.key not in own)]
