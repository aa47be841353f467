"""The driver's side of `set`, `stop` and `drop`: a thread that answers the mailbox while the run's lock is held."""

import math
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from episweep.core import events
from episweep.core.ledger import too_low
from episweep.core.state import RunState, Workload
from episweep.errors import ConfigError, Stopped, unknown
from episweep.runtime.driver import Driver
from episweep.runtime.history import spend_of, totals_apart
from episweep.storage import spend
from episweep.storage.files import StoreError
from episweep.storage.folder import judge_record
from episweep.storage.mailbox import ControlAnswer, ControlRequest, Mailbox
from episweep.storage.plan import read_plan
from episweep.storage.store import Store
from episweep.sweep.operation import QUOTA_KEYS, read_change, store_change
from episweep.sweep.project import Project
from episweep.sweep.stored import StoredSettings, settings_of
from episweep.terminal import say

STOP_REASON = "`episweep stop` was given."
_POLL_EVERY = 0.4


class _LivePlay(NamedTuple):
    driver: Driver
    workload: Workload
    project: Project


class Control:
    """Serves one run and its judges, during their plays and between them. Whoever writes a plan holds `lock`."""

    def __init__(self, folder: Path) -> None:
        self.lock = threading.RLock()
        self.is_stopping = False
        self._folder, self._mailbox = folder, Mailbox(folder)
        self._projects: dict[Path | None, Project] = {}
        self._stores: dict[Path, Store] = {}
        self._live: _LivePlay | None = None
        self._seen: set[str] = set()
        self._stops: list[str] = []
        self._thread: threading.Thread | None = None
        self._is_closed = threading.Event()

    def add(self, project: Project, store: Store | None) -> None:
        """Keep this project, and its stored plan, in step with each change. The run's own store starts the thread."""
        with self.lock:
            self._projects[project.folder] = project
            if store:
                self._stores[store.folder] = store
            if self._folder in self._stores and not self._thread:
                # These were meant for an earlier driver. A command that still waits asks again.
                with suppress(OSError):
                    for name in self._mailbox.names():
                        self._seen.add(name)
                        self._mailbox.withdraw(name)
                self._thread = threading.Thread(target=self._serve, name="control", daemon=True)
                self._thread.start()

    def remove(self, folder: Path) -> None:
        """The store in this folder is about to close."""
        if folder == self._folder:
            self._is_closed.set()
            if self._thread:
                self._thread.join()
        with self.lock:
            self._projects.pop(folder, None)
            self._stores.pop(folder, None)

    @contextmanager
    def playing(self, driver: Driver, workload: Workload, project: Project) -> Iterator[None]:
        """Pass changes on to the core of this workload. Enter with `lock` held since before it was made."""
        self._live = _LivePlay(driver, workload, project)
        if workload.is_paused:
            say(f"The run is paused. To go on: episweep set {shlex.quote(str(self._folder))} paused=false")
        try:
            yield
        finally:
            with self.lock:
                self._live = None

    def _serve(self) -> None:
        while not self._is_closed.wait(_POLL_EVERY):
            # A disk that fails stops the run by itself, and the command gives up with its own message.
            with suppress(OSError):
                for name in self._mailbox.names():
                    if name not in self._seen and self._mailbox.read(name):
                        self._take(name)
                self._confirm_stops()
        with suppress(OSError):
            self._confirm_stops()

    def _take(self, name: str) -> None:
        with self.lock:
            self._mailbox.answer(name, "taken", ControlAnswer())
            self._seen.add(name)
            if not (request := self._mailbox.read(name)):
                self._mailbox.withdraw(name)
                return
            answer = self.handle(request)
            if request.command == "stop":
                self._stops.append(name)
            elif not answer.exit_code:
                words = request.words
                say(f"Set {' '.join(words)}." if request.command == "set" else f"Cells dropped: {len(words):,}.")
            self._mailbox.answer(name, "applied", answer)

    def _confirm_stops(self) -> None:
        while self._stops and not self._live:
            if self._mailbox.read(name := self._stops.pop()):
                self._mailbox.answer(name, "done", ControlAnswer())

    def handle(self, request: ControlRequest) -> ControlAnswer:
        """Store and apply a request, or refuse it whole."""
        try:
            with self.lock:
                if request.command == "stop":
                    return ControlAnswer(self._stop())
                return ControlAnswer(
                    self._set(request.words) if request.command == "set" else self._drop(request.words)
                )
        except (ConfigError, StoreError) as error:
            return ControlAnswer(str(error), 2)
        except (OSError, Stopped) as error:
            return ControlAnswer(
                f"The change cannot be stored in {self._folder}: {error}. Make room, then try again.", 3
            )

    def _stop(self) -> str:
        self.is_stopping = True
        if not (live := self._live):
            say(STOP_REASON)
            return "The driver is between two plays, with no call in flight."
        live.driver.change(live.workload, events.StopRequested(STOP_REASON, 3, math.inf))
        return f"Waiting for the calls in flight: {live.driver.coordinator.machine.ledger.in_flight:,}."

    def _set(self, words: Sequence[str]) -> str:
        given = read_change(words)
        # A rescore spends nothing, so the settings are for a later play.
        live = self._live if self._live and not self._live.workload.offline else None
        known = {name for settings in self._all_settings() for name in settings.shared_apis}
        for name in given.get("models", {}).keys() - known:
            raise unknown("model in `models`:", name, known)
        is_lowered = "budget" in given and self._lower_budget(given["budget"]["usd"], live)
        try:
            self._store_settings(given, words)
        except BaseException:
            if live and is_lowered:
                live.driver.change(live.workload, events.BudgetSet(live.project.operation.budget.usd))
            raise
        for project in self._projects.values():
            project.settings.change(given)
            _note_in_command(project.stored, words)
            project.plan.settings = msgspec.to_builtins(project.stored)
        if live:
            live.driver.change(live.workload, *_events_of(given, live))
        notes = _own_quotas(given, self._all_settings())
        if live and live.workload.state in (RunState.STOPPING, RunState.DONE):
            notes.append("The driver's play is ending, so this holds from the next play or `episweep resume` on.")
        return " ".join(notes)

    def _all_settings(self) -> list[StoredSettings]:
        judges = judge_record(self._folder)
        unopened = [settings_of(read_plan(judges))] if judges and judges not in self._projects else []
        return [*(project.stored for project in self._projects.values()), *unopened]

    def _lower_budget(self, usd: float | None, live: _LivePlay | None) -> bool:
        """A lower cap is checked and applied in one step of the core. A higher one must be stored before it is spent.

        Gives whether the core has taken it on.
        """
        study = self._projects[self._folder]
        if usd is None or ((before := study.operation.budget.usd) is not None and usd >= before):
            return False
        # The ledger learns of open batches only once the workers are ready.
        if not live or live.workload.state is RunState.STARTING:
            stated = spend.stated_loss(study.plan, study.operation.budget.lost_usd)
            records = filter(None, [self._folder, judge_record(self._folder)])
            spent = spend_of([row for folder in records for row in totals_apart(folder, stated)], stated)
            if refusal := too_low(usd, spent.counted_usd):
                raise ConfigError(refusal)
        if live and (refusal := live.driver.change(live.workload, events.BudgetSet(usd))):
            raise ConfigError(refusal)
        return bool(live)

    def _store_settings(self, given: Mapping[str, Any], words: Sequence[str]) -> None:
        """Change the plans on disk. Those in memory may hold a command's settings that have yet to pass its checks."""
        with ExitStack() as stack:
            stores, judges = dict(self._stores), judge_record(self._folder)
            if judges and judges not in stores and given.keys() - {"budget", "paused"}:
                stores[judges] = stack.enter_context(closing(Store(judges)))
            # The study comes last, since its plan has the budget.
            for store in reversed(stores.values()):
                if (plan := read_plan(store.folder)).settings:
                    store_change(settings := settings_of(plan), given)
                    _note_in_command(settings, words)
                    plan.settings = msgspec.to_builtins(settings)
                    store.save_plan(plan)

    def _drop(self, ids: Sequence[str]) -> str:
        store, study, live = self._stores[self._folder], self._projects[self._folder], self._live
        plan = read_plan(self._folder)
        if missing := set(ids) - plan.cells.keys():
            raise ConfigError(f"{self._folder} has no cell {min(missing)}.")
        for id in ids:
            plan.cells[id].dropped = True
        store.save_plan(plan)
        study.drop(ids)
        if not live or live.workload.offline:
            return ""
        if live.project is not study:
            return "The judge that is at work goes on with the transcripts that it has chosen."
        live.driver.change(live.workload, events.CellsDropped(set(ids)))
        return ""


def _events_of(given: Mapping[str, Any], live: _LivePlay) -> Iterator[events.ChangeEvent]:
    operation = live.project.operation
    if "budget" in given:
        yield events.BudgetSet(operation.budget.usd)
    if "concurrency" in given:
        yield events.ConcurrencySet(operation.concurrency)
    if "paused" in given:
        yield events.PauseSet(operation.paused)
    if "api" in given or "models" in given:
        routes = live.driver.routes.by_key.values()
        quotas = {route: vars(live.project.api(route.name)) for route in routes}
        apis = {route: replace(route.api, **{key: quotas[route][key] for key in QUOTA_KEYS}) for route in routes}
        yield events.QuotasSet(apis)


def _note_in_command(settings: StoredSettings, words: Sequence[str]) -> None:
    """`resume` runs a study's command again, whose own arguments would undo the change."""
    if settings.resume_with:
        latest = {word.partition("=")[0]: word for word in words}
        kept = [word for word in settings.resume_with if word.lstrip("+").partition("=")[0] not in latest]
        settings.resume_with = [*kept, *latest.values()]


def _own_quotas(given: Mapping[str, Any], all_settings: Sequence[StoredSettings]) -> list[str]:
    """A sentence for each model whose own setting comes before the one that was given for all."""
    found = (
        f"{name} keeps its own models.{name}.api.{key}={'null' if own[key] is None else format(own[key], 'g')}."
        for settings in all_settings
        for name, own in settings.own_apis.items()
        for key in given.get("api", {})
        if key in own and key not in given.get("models", {}).get(name, {}).get("api", {})
    )
    return list(dict.fromkeys(found))
