"""What the coordinator and a worker exchange, in batches.

A call is `Asked`, granted, `Done` and released. Only then, with its answer in the journal, does the task see it.
Every `Start` is answered by exactly one `Ended`.
"""

from typing import Any

from msgspec import Struct

from episweep.providers.wire import Answer, Endpoint
from episweep.storage.plan import Cell
from episweep.storage.records import Asked, Ended, Stepped
from episweep.sweep.blobs import Listing
from episweep.sweep.sources import TaskSource


class Outfit(Struct):
    """What a worker needs before any spending. Endpoints hold keys, so this travels only in calls to the worker."""

    sources: dict[str, TaskSource]
    files: list[tuple[str, Listing]]
    inputs: list[str]
    endpoints: dict[str, Endpoint]
    pickled: dict[str, bytes] = {}


class Recorded(Struct, array_like=True, gc=False):
    """An earlier answer, or a step's result as its text. A replay need not ask for an `optional` one."""

    key: str
    answer: Answer
    optional: bool = False


class Start(Struct, array_like=True, gc=False):
    """`offline` means that only recorded answers may be used."""

    episode: str
    cell: str
    seed: int
    case: tuple[str, dict[str, Any]] | None
    recorded: list[Recorded]
    offline: bool


class Done(Struct, array_like=True, gc=False, tag=0):
    serial: int
    answer: Answer
    latency: float


class Orders(Struct, array_like=True):
    """Calls are named by serial. `answers` are those that the coordinator obtained without the worker.

    `samplings` has, for a granted call, the sampling to send if that is not what the task asked for.
    """

    cells: list[Cell] = []
    starts: list[Start] = []
    grants: list[int] = []
    answers: list[tuple[int, Answer]] = []
    releases: list[int] = []
    drops: list[int] = []
    aborts: list[str] = []
    samplings: list[tuple[int, str]] = []


Report = Asked | Done | Stepped | Ended


def route_key(name: str, id: str) -> str:
    return name if name == id else f"{name} ({id})"
