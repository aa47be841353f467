"""What the runtime tells the core."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from episweep.core.routes import QuotaPool, Route
from episweep.core.shares import ShareNote
from episweep.core.state import Call, Lane, PendingEpisode, ProviderBatch, WorkerState
from episweep.providers.wire import BatchResults
from episweep.storage.batch_receipts import BatchEntry, BatchReceipt
from episweep.storage.records import Tally
from episweep.sweep.schema import Api
from episweep.worker.protocol import Recorded, Report, StoredCall


class Reported(NamedTuple):
    """A worker's reports, in the order in which it made them."""

    worker: WorkerState
    reports: Sequence[Report]


class WorkerReady(NamedTuple):
    """A worker holds all that this workload's episodes need."""

    worker: WorkerState


class WorkerDraining(NamedTuple):
    """A worker is to get no further episodes."""

    worker: WorkerState


class WorkerLost(NamedTuple):
    worker: WorkerState
    why: str


class Started(NamedTuple):
    """The first workers are ready. `open_batches` are those that earlier commands left at their providers."""

    open_batches: Sequence[tuple[BatchReceipt, list[BatchEntry]]] = ()


class StopRequested(NamedTuple):
    """Admit nothing new, and wait for the calls in flight for at most `grace` seconds."""

    reason: str
    exit_code: int
    grace: float


class JournalBroken(NamedTuple):
    """The last step's records could not be written, and no later ones will be."""

    reason: str


class StorageBehind(NamedTuple):
    """While compaction lags behind the journal, no episode starts."""

    is_behind: bool


class Recalled(NamedTuple):
    """The totals and recorded answers of episodes that have begun before, by id."""

    lane: Lane
    episodes: Sequence[PendingEpisode]
    found: Mapping[str, tuple[Tally, list[Recorded]]]
    metrics: Mapping[str, dict[str, Any]] = {}  # of those that must score as they did
    inherited: Mapping[str, list[Recorded]] = {}  # from their twins or parents


class LookedUp(NamedTuple):
    """The recorded requests that diverged episodes have asked for, each with the episode's id."""

    found: Sequence[tuple[str, StoredCall | None]]


class ModelStopped(NamedTuple):
    route: Route
    reason: str


class ShareRead(NamedTuple):
    """The notes of the other live runs that share this quota."""

    pool: QuotaPool
    others: Sequence[ShareNote]


class BudgetSet(NamedTuple):
    """The user names another budget, or none. The step's effects have a `refusal` if that cannot be."""

    usd: float | None


class ConcurrencySet(NamedTuple):
    concurrency: int


class PauseSet(NamedTuple):
    """While it is paused, no episode starts, and nothing is sent."""

    is_paused: bool


class QuotasSet(NamedTuple):
    """The settings of every route of the session. Only their quotas may differ from those that the routes have."""

    apis: Mapping[Route, Api]


class CellsDropped(NamedTuple):
    """The cells with these ids take no more episodes, and their active ones are left pending."""

    cells: Collection[str]


class BatchWritten(NamedTuple):
    """The calls that fit into the batch, and why some others can never be sent. The rest wait for another."""

    batch: ProviderBatch
    entries: Mapping[Call, BatchEntry]
    rejected: Mapping[Call, str | None]


class BatchSubmitted(NamedTuple):
    """The submission is over, whatever came of it."""

    batch: ProviderBatch


class BatchUnsent(NamedTuple):
    """The batch does not exist at the provider, so its calls wait again."""

    batch: ProviderBatch
    may_be_too_large: bool = False


class BatchEnded(NamedTuple):
    """`tallies` has the totals of its episodes that are not in play. `was_cancelled` means by this command."""

    batch: ProviderBatch
    results: BatchResults
    tallies: Mapping[str, Tally]
    was_cancelled: bool = False


class BatchClosed(NamedTuple):
    """The runtime is done with the batch. If it has not ended, it stays open for a later command."""

    batch: ProviderBatch


BatchEvent = BatchWritten | BatchSubmitted | BatchUnsent | BatchEnded | BatchClosed
ChangeEvent = BudgetSet | ConcurrencySet | PauseSet | QuotasSet | CellsDropped
WorkerEvent = Reported | WorkerReady | WorkerDraining | WorkerLost
Event = (
    WorkerEvent
    | BatchEvent
    | ChangeEvent
    | Started
    | StopRequested
    | JournalBroken
    | StorageBehind
    | Recalled
    | LookedUp
    | ModelStopped
    | ShareRead
)
