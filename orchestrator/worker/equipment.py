"""What a worker holds for its episodes: tasks, files, inputs and transports."""

import importlib
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from episweep import catalog
from episweep.authoring.task import Task
from episweep.providers.transports import open_transport
from episweep.providers.wire import Endpoint, Transport
from episweep.storage.plan import Cell
from episweep.sweep import blobs
from episweep.sweep.blobs import Listing
from episweep.sweep.cells import CellSpec, restore, spec_of
from episweep.sweep.sources import TaskSource, load_file
from episweep.worker.protocol import Outfit


@dataclass(frozen=True)
class Kit:
    """One cell, ready to play."""

    cell: Cell
    spec: CellSpec
    task: Task[Any]
    params: Any
    inputs: Mapping[str, Any]


class Equipment:
    """Uses a file where the driver has it if it is the same here, and a copy otherwise."""

    def __init__(self) -> None:
        self.tasks: dict[str, Task[Any]] = {}
        self.transports: dict[str, Transport] = {}
        self.endpoints: dict[str, Endpoint] = {}
        self._sources: dict[str, TaskSource] = {}
        self._places: dict[str, Path] = {}
        self._inputs: dict[str | None, Mapping[str, Any]] = {None: {}}
        self._scratch: Path | None = None

    def lacks(self, outfit: Outfit) -> list[str]:
        """The digests that `equip` will read."""
        trees = [*outfit.files, *((source.root, source.code) for source in outfit.sources.values() if source.root)]
        absent = [listing for root, listing in trees if not self._find(root, listing)]
        inputs = [digest for digest in outfit.inputs if digest not in self._inputs]
        return list({*inputs, *(digest for listing in absent for digest in listing.values())})

    def load(self, outfit: Outfit, read: Callable[[str], bytes]) -> None:
        for root, listing in outfit.files:
            self._place(root, listing, read)
        for digest in set(outfit.inputs) - self._inputs.keys():
            self._inputs[digest] = msgspec.msgpack.decode(read(digest))
        for name, source in outfit.sources.items():
            if self._sources.get(name) != source:
                self.tasks[name], self._sources[name] = self._task(source, outfit, read), source

    async def connect(self, endpoints: Mapping[str, Endpoint]) -> None:
        for key, endpoint in endpoints.items():
            if self.endpoints.get(key) != endpoint:
                if old := self.transports.pop(key, None):
                    await old.close()
                self.transports[key], self.endpoints[key] = await open_transport(endpoint), endpoint

    def _task(self, source: TaskSource, outfit: Outfit, read: Callable[[str], bytes]) -> Task[Any]:
        if source.builtin:
            return catalog.builtin_task(source.builtin)
        if source.root and source.file:
            return load_file(self._place(source.root, source.code, read) / source.file, source.attribute)[0]
        task: Task[Any] = importlib.import_module("ray.cloudpickle").loads(outfit.pickled[source.name])
        return task

    def _find(self, root: str, listing: Listing) -> Path | None:
        place = self._places.get(key := blobs.fingerprint([root, listing]))
        if place is None or place == Path(root):
            self._places.pop(key, None)
            place = self._places.setdefault(key, Path(root)) if blobs.matches(Path(root), listing) else None
        return place

    def _place(self, root: str, listing: Listing, read: Callable[[str], bytes]) -> Path:
        if not (place := self._find(root, listing)):
            self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="episweep-"))
            key = blobs.fingerprint([root, listing])
            place = self._places[key] = self._scratch / key / Path(root).name
            blobs.lay_out(place, listing, read)
        return place

    def kit(self, cell: Cell) -> Kit:
        spec, task = spec_of(cell), self.tasks[cell.task]
        places = {root: self._places[blobs.fingerprint([root, listing])] for root, listing in spec.files.items()}
        return Kit(cell, spec, task, restore(task, cell, places), self._inputs[spec.inputs])

    async def close(self) -> None:
        for transport in self.transports.values():
            await transport.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
