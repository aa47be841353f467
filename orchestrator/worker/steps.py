"""An episode's steps and tools: runs them, records how they ended, and replays that.

A step is skipped in a replay. A tool runs again, so that the state it changes is rebuilt, and is checked.
"""

import asyncio
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, Token
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from episweep.storage.records import Stepped
from episweep.storage.step_kinds import CANCELLED, ERROR, ONCE, SANDBOX, TOOL
from episweep.worker import differences, generators, state, step_errors, values
from episweep.worker.inbox import Inbox
from episweep.worker.protocol import Recorded, Start, StepStarted
from episweep.worker.replay import Claim, Replay
from episweep.worker.resources import WorkerResources
from episweep.worker.threads import Threads

# The row of the step whose code is running.
in_step: ContextVar[Stepped | None] = ContextVar("in_step", default=None)
_MOST_ARGUMENT_CHARACTERS = 2000
_encode = msgspec.json.encode
# A step's argument that is no data, such as a model, counts by its type.
_encode_arguments = msgspec.json.Encoder(enc_hook=lambda value: type(value).__name__, order="deterministic").encode
_needs_the_loop: dict[tuple[CodeType | None, str], bool] = {}


class SteppingEpisode(Protocol):
    """What steps need of their episode."""

    id: str
    seed: int
    is_over: bool
    start: Start
    inbox: Inbox
    replay: Replay | None
    resources: WorkerResources
    temporary: list[str]

    def key(self, request: bytes) -> str: ...
    def has_timeout(self) -> bool: ...
    def shared_state(self) -> Iterable[Any]: ...
    def task_globals(self) -> Mapping[str, Any]: ...
    def post(self, report: StepStarted) -> None: ...
    def warn(self, text: str, key: str) -> None: ...
    def abort(self, cause: str, error: str) -> None: ...
    def halt_at_step(self, error: str) -> None: ...


class _Function(NamedTuple):
    """`render` turns what the function returns into what is recorded."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    render: Callable[[Any], Any]
    timeout: float | None = None


class Steps:
    """`failures` has the exceptions that steps and tools have raised, by the key of their row."""

    def __init__(self, episode: SteppingEpisode, threads: Threads) -> None:
        self.failures: dict[str, BaseException] = {}
        self.skips_work = self.changes_state = False
        self._episode, self._threads = episode, threads
        self._tool_turn = asyncio.Lock()
        self._draws: dict[str, int] = {}

    async def step(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kind: str, timeout: float | None
    ) -> Any:
        try:
            arguments = _encode_arguments(args)
        except (TypeError, ValueError, RecursionError):
            arguments = b""
        work = _Function(function, args, lambda value: value, timeout)
        if in_step.get():
            return await self._call(self._episode.id, work)
        key, shown = self._episode.key(_encode(["step", name]) + arguments), self._shown(arguments.decode())
        return await self._once(
            Stepped(self._episode.id, key, values.text(str(name)), None, kind, arguments=shown), work
        )

    async def tool(
        self, agent: str, name: str, arguments: str, run: Callable[[], Any], render: Callable[[Any], Any], once: bool
    ) -> Any:
        kind, name, arguments = ONCE if once else TOOL, values.text(name), values.text(arguments)
        key = self._episode.key(_encode([kind, agent, name, arguments]))
        row = Stepped(self._episode.id, key, name, None, kind, agent=agent, arguments=arguments)
        return await (self._once if once else self._again)(row, _Function(run, (), render))

    async def shared(self, key: Hashable, load: Callable[[], Any]) -> Any:
        with self._working():
            return await self._threads.shared(f"{self._episode.id} shared", key, load)

    def _shown(self, arguments: str) -> str:
        """A step's arguments may hold a key, or be large."""
        return self._episode.resources.hide_keys(arguments)[:_MOST_ARGUMENT_CHARACTERS]

    async def _once(self, row: Stepped, work: _Function) -> Any:
        episode, replay = self._episode, self._episode.replay
        # Every step draws from a generator of its own, since a replay leaves its draws out.
        self._draws[row.name] = number = self._draws.get(row.name, -1) + 1
        own = generators.Generators(f"{episode.seed}/step/{row.name}/{number}")
        self.skips_work |= row.kind != SANDBOX
        if replay and (earlier := replay.find(row.key)) and (reason := self._why_stale(earlier)):
            if episode.start.accepts_changes:
                return await self._again(row, work, own)
            await self._halt(f"{reason} {differences.STATE_ADVICE}")
        if replay and (recorded := await self._claim(replay, row)):
            return self._outcome(recorded, None)
        if not episode.start.runs_steps:
            await self._halt(f"{_title(row)} has no recorded result.")
        error = await self._run(row, work, own)
        await self._commit(row)
        return self._outcome(row, error)

    def _why_stale(self, row: Stepped) -> str | None:
        if row.changed:
            return f"{_title(row)} changed {row.changed}, and a replay skips it, which would leave that stale."
        return self._episode.start.unfaithful if row.kind != SANDBOX else None

    async def _again(self, row: Stepped, work: _Function, own: generators.Generators | None = None) -> Any:
        episode, replay = self._episode, self._episode.replay
        if replay and (earlier := replay.find(row.key)) and earlier.status == CANCELLED:
            return await self._until_cancelled(replay, row, work, own)
        error = await self._run(row, work, own)
        if replay and (earlier := replay.find(row.key)) and _told(earlier) != _told(row):
            difference = f"{_title(row)} gave another result: it {differences.of_texts(_told(earlier), _told(row))}."
            # A fork that went on live here would branch off at another call than it says.
            if episode.start.offline or (episode.start.parent and replay.has_copies_left):
                await self._fail(f"{difference} If it cannot be repeated, wrap it in episweep.once.")
            episode.warn(
                f"Episode {episode.id} did not replay, and went on live. {difference} "
                "If it cannot be repeated, wrap it in episweep.once.",
                f"differs {row.name}",
            )
            replay.rewind()
            await self._commit(row)
        elif not (replay and await self._claim(replay, row)):
            await self._commit(row)
        return self._outcome(row, error)

    async def _until_cancelled(
        self, replay: Replay, row: Stepped, work: _Function, own: generators.Generators | None
    ) -> Any:
        self._episode.warn(
            f"{_title(row)} was cancelled midway in episode {self._episode.id}. "
            "A replay cannot stop it at the same point, so the state that it changes may differ.",
            f"cancelled {row.name}",
        )
        running = asyncio.ensure_future(self._attempt(row, work, is_awaited=False, own=own))
        try:
            await self._claim(replay, row)
            error = await running
        finally:
            running.cancel()
        await self._commit(row)
        return self._outcome(row, error)

    async def _claim(self, replay: Replay, row: Stepped) -> Stepped | None:
        """Wait for the recorded row, or for leave to go on without one."""
        future: asyncio.Future[Stepped | None] = asyncio.get_running_loop().create_future()

        def deliver(recorded: Recorded) -> None:
            future.set_result(recorded.step)

        replay.claim(row.key, Claim(row.kind, row.name, future, deliver, partial(future.set_result, None), row))
        return await future

    async def _run(self, row: Stepped, work: _Function, own: generators.Generators | None) -> Exception | None:
        """Do the work, and fill in its row. Work with generators of its `own` is a step, which calls no model."""
        episode = self._episode
        if episode.is_over:
            await asyncio.Future()
        episode.post(StepStarted(episode.id, row.name))
        look = self._look_at(work) if own and row.kind != SANDBOX else dict
        before = look()
        try:
            error = await self._attempt(row, work, is_awaited=True, own=own)
        except asyncio.CancelledError:
            self._note_change(row, before, look())
            episode.inbox.note(replace(row, status=CANCELLED))
            raise
        self._note_change(row, before, look())
        return error

    async def _attempt(
        self, row: Stepped, work: _Function, is_awaited: bool, own: generators.Generators | None
    ) -> Exception | None:
        episode, is_timed = self._episode, self._episode.has_timeout()
        tokens: list[Token[Any]] = []
        if own:
            tokens += in_step.set(row), generators.current.set(own), state.temporary.set(None)
        is_work = is_awaited and (own is not None or not inspect.iscoroutinefunction(work.function))
        try:
            with self._working() if is_work else nullcontext():
                returned = await self._call(f"{episode.id} {row.key}", work, is_timed, is_tool=row.agent is not None)
            row.result = _encode(values.plain(work.render(returned))).decode()
            if row.agent is not None:  # The model decides what a tool reads, and that may be the environment.
                row.result = episode.resources.hide_real_keys(row.result)
        except Exception as error:
            row.status, row.result = ERROR, step_errors.dump(error, episode.resources.hide_real_keys)
            row.error = episode.resources.hide_keys(step_errors.summary(error))[:_MOST_ARGUMENT_CHARACTERS]
            return error
        finally:
            for token in tokens:
                token.var.reset(token)
        return None

    async def _call(self, place: str, work: _Function, is_timed: bool = False, is_tool: bool = False) -> Any:
        if work.timeout is None:
            return await self._in_place(place, work, is_timed, is_tool)
        try:
            async with asyncio.timeout(work.timeout) as limit:
                return await self._in_place(place, work, True, is_tool)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"The step took longer than {work.timeout:g} s.") from None
            raise

    async def _in_place(self, place: str, work: _Function, is_timed: bool, is_tool: bool) -> Any:
        # Tools share the episode's state, so threads that ran side by side would race, and no replay could follow.
        async with self._tool_turn if is_tool and not in_step.get() else nullcontext():
            if inspect.iscoroutinefunction(work.function) or (is_tool and _holds_sqlite(work.function)):
                result = work.function(*work.args)
            else:
                result = await self._threads.run(place, work.function, work.args, is_timed)
        return await result if inspect.isawaitable(result) else result

    def _working(self) -> AbstractContextManager[None]:
        return self._episode.replay.working() if self._episode.replay else nullcontext()

    def _look_at(self, work: _Function) -> Callable[[], dict[str, int]]:
        episode = self._episode
        shared = [*episode.shared_state(), *state.globals_of(work.function).values()]
        return lambda: state.fingerprints(state.variables(work.function, work.args), shared, episode.temporary)

    def _note_change(self, row: Stepped, before: Mapping[str, int], after: Mapping[str, int]) -> None:
        row.changed = next((name for name in after if before.get(name) != after[name]), row.changed)
        if row.changed:
            self.changes_state = True
            self._episode.warn(
                f"{_title(row)} changes {row.changed}. A replay skips it, so an episode that is interrupted after it "
                f"will fail, and rescore will leave it alone. {differences.STATE_ADVICE}",
                f"changes {row.name}",
            )

    async def _commit(self, row: Stepped) -> None:
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._episode.inbox.put_row(row, lambda: None if future.done() else future.set_result(None))
        try:
            await future
        except asyncio.CancelledError:
            self._episode.inbox.note(replace(row, status=CANCELLED, result=None, error=None))
            raise

    def _outcome(self, row: Stepped, error: Exception | None) -> Any:
        if row.status != ERROR:
            return msgspec.json.decode(row.result or "null")
        error = error or step_errors.rebuild(row.result or "", self._episode.task_globals())
        self.failures[row.key] = error
        raise error

    async def _halt(self, error: str) -> None:
        self._episode.halt_at_step(error)
        await asyncio.Future()

    async def _fail(self, error: str) -> None:
        self._episode.abort("diverged", error)
        await asyncio.Future()


def _title(row: Stepped) -> str:
    return f"The {'step' if row.agent is None else 'tool'} '{row.name}'"


def _told(row: Stepped) -> str:
    """What the task was told."""
    if row.status == ERROR:
        return row.error or ""
    return value if isinstance(value := msgspec.json.decode(row.result or "null"), str) else row.result or ""


def _holds_sqlite(function: Callable[..., Any]) -> bool:
    """The answer is kept, by code and name: tools under one decorator share their code."""
    inner = function.func if isinstance(function, partial) else function
    key = getattr(inner, "__code__", None), getattr(inner, "__qualname__", type(inner).__qualname__)
    if key not in _needs_the_loop:
        _needs_the_loop[key] = state.holds_sqlite(function)
    return _needs_the_loop[key]
