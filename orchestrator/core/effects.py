"""What the core asks the runtime to do."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from episweep.core.shares import ShareNote
from episweep.core.state import Lane, PendingEpisode, ProviderBatch, WorkerState
from episweep.storage.records import Record
from episweep.worker.protocol import LookUp, Orders


class Notice(NamedTuple):
    """Something to tell the user, once for each `key`. A warning is also kept with the run."""

    text: str
    key: Hashable
    is_warning: bool = False


@dataclass(slots=True)
class Effects:
    """The outcome of one step. The `records` must be in the journal before any of the `orders` reaches a worker.

    `recalls` asks for the recorded replies of episodes, `lookups` for single recorded requests, and `batches` for
    provider batches to be seen through. The next step is due at `wake_at`, also without any event.
    """

    records: list[Record] = field(default_factory=list)
    orders: defaultdict[WorkerState, Orders] = field(default_factory=lambda: defaultdict(Orders))
    notices: list[Notice] = field(default_factory=list)
    recalls: list[tuple[Lane, list[PendingEpisode]]] = field(default_factory=list)
    lookups: list[LookUp] = field(default_factory=list)
    batches: list[ProviderBatch] = field(default_factory=list)
    share_note: tuple[str, ShareNote] | None = None  # for the other runs of the share with this name
    refusal: str | None = None  # why a change that the user asked for is not made
    abandons_batches: bool = False
    wake_at: float = math.inf


@dataclass(slots=True)
class Context:
    """The time, the chance and the effects of the step under way, which all parts of the core share.

    `now` is on a steady clock, for waiting. `wall` is the same moment on the calendar, for records.
    """

    rng: Random
    now: float = 0.0
    wall: float = 0.0
    effects: Effects = field(default_factory=Effects)
