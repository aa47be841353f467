"""What the core and a worker exchange, in batches.

A call is `Asked`, granted, `Done` and released. Only then, with its answer in the journal, does the task see it.
Every `Start` is answered by exactly one `Ended`.
"""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from msgspec import Struct

from episweep.providers.wire import Answer, Endpoint
from episweep.storage.plan import Cell
from episweep.storage.records import Asked, Ended, Stepped
from episweep.storage.step_kinds import CANCELLED
from episweep.sweep.blobs import Listing
from episweep.sweep.sources import TaskSource

T = TypeVar("T")
_NO_ANSWER = Answer()


class WorkerSpec(Struct):
    """What a worker needs before any spending. Endpoints hold keys, so this travels only in calls to the worker."""

    sources: dict[str, TaskSource]
    files: list[tuple[str, Listing]]
    inputs: list[str]
    endpoints: dict[str, Endpoint]
    pickled: dict[str, bytes] = {}
    episode_timeout: float | None = None


class Origin(Struct, array_like=True, gc=False):
    """The episode that bought a reply, and how. A copy of the reply keeps this."""

    episode: str | None = None
    cost_usd: float | None = None
    sampling: str | None = None
    base_url: str | None = None
    latency: float | None = None


class Recorded(Struct, array_like=True, gc=False):
    """An earlier answer to `agent`, or a row of `steps`. A replay need not ask for an `optional` one.

    One with an `origin` is another episode's, and has to be copied when it is used. From then on it `is_reused`.
    """

    key: str
    answer: Answer
    optional: bool = False
    agent: str = ""
    step: Stepped | None = None
    is_reused: bool = False
    origin: Origin | None = None

    @staticmethod
    def of_step(row: Stepped) -> "Recorded":
        return Recorded(row.key, _NO_ANSWER, optional=True, step=row)

    @property
    def is_cancelled(self) -> bool:
        return self.step is not None and self.step.status == CANCELLED


class StoredCall(Struct, array_like=True, gc=False):
    """A recorded request, for a message that compares it with another. `messages` and `sampling` are JSON."""

    number: int
    agent: str
    messages: str
    sampling: str


class Start(Struct, array_like=True, gc=False):
    """`offline` means that only recorded answers may be used. If it has `expected` metrics, it may give no others.

    `unfaithful` says why the task's steps cannot be skipped in a replay, if that has been found.
    `inherited` has a twin's replies, which the episode may take. For a fork, it has what the `parent` was told up to
    the fork, which the episode must repeat.
    """

    episode: str
    cell: str
    seed: int
    case: tuple[str, dict[str, Any]] | None
    recorded: list[Recorded]
    offline: bool
    accepts_changes: bool = False
    unfaithful: str | None = None
    expected: dict[str, Any] | None = None
    inherited: list[Recorded] = []
    parent: str | None = None
    runs_steps: bool = True  # those that have no record


class Done(Struct, array_like=True, gc=False, tag=0):
    serial: int
    answer: Answer
    latency: float


class Cancelled(Struct, array_like=True, gc=False, tag=8):
    """The task no longer waits for this call."""

    serial: int


class StepStarted(Struct, array_like=True, gc=False, tag=9):
    episode: str
    name: str


class Copied(Struct, array_like=True, gc=False, tag=20):
    """The episode has taken an inherited reply as the answer to this request, which is not to be sent."""

    episode: str
    asked: Asked
    reply: Recorded

    def as_own(self) -> Recorded:
        return Recorded(self.reply.key, self.reply.answer, agent=self.reply.agent, is_reused=True)


class Delayed(Struct, array_like=True, gc=False, tag=21):
    """The episode waits this long for an inherited reply. That time is not its own."""

    episode: str
    seconds: float


class StepEnded(Struct, array_like=True, gc=False, tag=12):
    """A row that the task may only see once it is released, in its turn among the replies."""

    episode: str
    serial: int
    row: Stepped | Copied


class Checking(Struct, array_like=True, gc=False, tag=13):
    """The task has returned, and the worker replays it to check it. That time is not the episode's own."""

    episode: str


class LookUp(Struct, array_like=True, gc=False, tag=14):
    """The episode has diverged, and needs the request with this key to say how. `Orders.found` answers."""

    episode: str
    key: str


class Muted(Struct, array_like=True, gc=False, tag=10):
    """Every reply that one of the episode's agents got from this model was empty and cut off. `Ended` follows."""

    episode: str
    model: str


class Warned(Struct, array_like=True, gc=False, tag=11):
    text: str
    key: str | None = None


class Orders(Struct, array_like=True):
    """Calls are named by serial. `answers` are those that the driver obtained without the worker.

    `samplings` has, for a granted call, the sampling to send if that is not what the task asked for.
    A granted call that is also in `probes` sends a probe with that sampling, in place of its own request.
    `replicas` has, for a granted call, the `replica_key` of its server, and the seconds that a probe may take there.
    """

    cells: list[Cell] = []
    starts: list[Start] = []
    grants: list[int] = []
    answers: list[tuple[int, Answer]] = []
    releases: list[int] = []
    drops: list[int] = []
    aborts: list[str] = []
    samplings: list[tuple[int, str]] = []
    probes: list[tuple[int, str]] = []
    found: list[tuple[str, StoredCall | None]] = []
    replicas: list[tuple[int, str, float | None]] = []


_OfEpisode = Asked | StepStarted | Stepped | StepEnded | Copied | Delayed | Checking | LookUp | Muted | Ended
Report = _OfEpisode | Done | Cancelled | Warned


class InOrder(Generic[T]):
    """Puts numbered messages back in order. On Ray, a small call can overtake a large one."""

    def __init__(self) -> None:
        self._next = 0
        self._early: dict[int, T] = {}

    def take(self, number: int, message: T) -> Iterator[T]:
        """The messages that are due, now that this one has come."""
        self._early[number] = message
        while self._next in self._early:
            self._next += 1
            yield self._early.pop(self._next - 1)


def route_key(name: str, id: str) -> str:
    return name if name == id else f"{name} ({id})"


def replica_key(route: str, url: str) -> str:
    return f"{route} at {url}"
