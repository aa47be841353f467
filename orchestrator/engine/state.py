"""What the coordinator knows of each worker, cell, episode and call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from episweep.authoring.task import Task
from episweep.engine.routes import Route
from episweep.limits.quota import Charge
from episweep.storage.plan import Cell
from episweep.storage.records import Asked, Ended, Tally, Text
from episweep.sweep.cells import Cases
from episweep.worker.protocol import Orders, Recorded

if TYPE_CHECKING:
    from episweep.engine.batch_trip import Trip
    from episweep.engine.lanes import Lane


@dataclass(eq=False)
class Link:
    """One worker. `deliver` hands it orders. A `mortal` one can die without the driver."""

    name: str
    deliver: Callable[[Orders], Any]
    capacity: int
    mortal: bool = False
    draining: bool = False
    crowd: int | None = None
    orders: Orders = field(default_factory=Orders)
    cells: set[str] = field(default_factory=set)
    plays: dict[str, "Play"] = field(default_factory=dict)
    calls: dict[int, "Call"] = field(default_factory=dict)


@dataclass(eq=False)
class Track:
    """One cell during one batch. `first` has how its first episodes ended, until one of them is scored."""

    cell: Cell
    task: Task[Any]
    routes: Mapping[str, Route]
    cases: Cases
    max_calls: int
    accepted: float
    todo: int
    first: list[str] | None
    lane: "Lane" = field(init=False)
    started: int = 0
    ended: int = 0
    spent: float = 0.0
    stopped: bool = False
    mute: int = 0  # how many of its first episodes got nothing from a model but empty, cut-off replies
    roles: set[str] = field(default_factory=set)
    served: dict[str, set[str]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Job:
    """An episode to play. `was` is its state in the run's history. The last three follow its workers' deaths."""

    track: Track
    case: str
    seed: int
    was: str = "new"
    earlier: Tally = field(default_factory=Tally)
    recorded: list[Recorded] = field(default_factory=list)
    place: int | None = None
    deaths: int = 0
    lone_deaths: int = 0
    crowd: int | None = None

    @property
    def id(self) -> str:
        return self.track.cell.episode_id(self.case, self.seed)


@dataclass(eq=False, slots=True)
class Play:
    """An episode on a worker. It is closed once the worker has ended it and none of its calls is in flight.

    A `verdict` is the coordinator's, and beats whatever the worker reports.
    """

    id: str
    job: Job
    link: Link
    order: int
    spent: float
    asks: int
    calls: dict[int, "Call"] = field(default_factory=dict)
    verdict: Ended | None = None
    ended: Ended | None = None
    silent: bool = True
    spoke: dict[str, bool] = field(default_factory=dict)  # for each model that replied, whether it said anything
    texts: list[Text] | None = None  # its messages, kept only if a call may go into a batch


@dataclass(eq=False, slots=True)
class Call:
    """`sent_at` is set while it is in flight. Once it is no longer in `play.calls`, queues skip it."""

    asked: Asked
    play: Play
    route: Route
    wanted: str  # the sampling as the task asked for it, before it was fitted to the model
    bound: float | None = None
    charge: Charge = (1, 0, 0, 0)
    sent_at: float | None = None
    first_at: float | None = None
    failures: int = 0
    silences: int = 0
    ceiling: int | None = None  # what its prompt leaves of the context window for a default output limit
    is_unsigned: bool = False  # the provider refused its signed reasoning
    failed_at: float | None = None  # its first failure
    trip: "Trip | None" = None  # the provider's batch that it is in
