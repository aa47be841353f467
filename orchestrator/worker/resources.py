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
from episweep.providers.scrubber import REAL_KEY, secrets_of
from episweep.providers.transports import open_transport
from episweep.providers.wire import Endpoint, Transport
from episweep.storage.plan import Cell
from episweep.sweep import blobs
from episweep.sweep.blobs import Listing
from episweep.sweep.cells import CellSpec, restore, spec_of
from episweep.sweep.sources import TaskSource, load_file
from episweep.worker import generators, values
from episweep.worker.protocol import WorkerSpec, replica_key


@dataclass(frozen=True)
class LoadedCell:
    """One cell, ready to play."""

    stored: Cell
    spec: CellSpec
    task: Task[Any]
    params: Any
    inputs: Mapping[str, Any]


class WorkerResources:
    """Uses a file where the driver has it if it is the same here, and a copy otherwise."""

    def __init__(self) -> None:
        self.tasks: dict[str, Task[Any]] = {}
        self.transports: dict[str, Transport] = {}
        self.endpoints: dict[str, Endpoint] = {}
        self._cells: dict[str, Cell | LoadedCell] = {}
        self._sources: dict[str, TaskSource] = {}
        self._places: dict[str, Path] = {}
        self._inputs: dict[str | None, Mapping[str, Any]] = {None: {}}
        self._scratch: Path | None = None

    def lacks(self, spec: WorkerSpec) -> list[str]:
        """The digests that `load` will read."""
        trees = [*spec.files, *((source.root, source.code) for source in spec.sources.values() if source.root)]
        absent = [listing for root, listing in trees if not self._find(root, listing)]
        inputs = [digest for digest in spec.inputs if digest not in self._inputs]
        return list({*inputs, *(digest for listing in absent for digest in listing.values())})

    def load(self, spec: WorkerSpec, read: Callable[[str], bytes]) -> None:
        for root, listing in spec.files:
            self._place(root, listing, read)
        for digest in set(spec.inputs) - self._inputs.keys():
            self._inputs[digest] = msgspec.msgpack.decode(read(digest))
        for name, source in spec.sources.items():
            if self._sources.get(name) != source:
                self.tasks[name], self._sources[name] = self._task(source, spec, read), source
        generators.install()

    async def connect(self, endpoints: Mapping[str, Endpoint]) -> None:
        replicas = {
            replica_key(key, url): msgspec.structs.replace(endpoint, base_url=url, replicas=())
            for key, endpoint in endpoints.items()
            for url in endpoint.replicas
        }
        for key, endpoint in {**endpoints, **replicas}.items():
            if self.endpoints.get(key) != endpoint:
                if old := self.transports.pop(key, None):
                    await old.close()
                self.transports[key], self.endpoints[key] = await open_transport(endpoint), endpoint

    def _task(self, source: TaskSource, spec: WorkerSpec, read: Callable[[str], bytes]) -> Task[Any]:
        if source.builtin:
            return catalog.builtin_task(source.builtin)
        if source.root and source.file:
            return load_file(self._place(source.root, source.code, read) / source.file, source.attribute)[0]
        task: Task[Any] = importlib.import_module("ray.cloudpickle").loads(spec.pickled[source.name])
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

    def add_cell(self, cell: Cell) -> None:
        self._cells[cell.id] = cell

    def cell(self, id: str) -> LoadedCell:
        """A cell is loaded by its first episode, so that an error in its parameters fails that episode."""
        if isinstance(found := self._cells[id], Cell):
            found = self._cells[id] = self._load_cell(found)
        return found

    def _load_cell(self, cell: Cell) -> LoadedCell:
        spec, task = spec_of(cell), self.tasks[cell.task]
        places = {root: self._places[blobs.fingerprint([root, listing])] for root, listing in spec.files.items()}
        return LoadedCell(cell, spec, task, restore(task, cell, places), self._inputs[spec.inputs])

    def hide_keys(self, text: str) -> str:
        for endpoint in self.endpoints.values():
            for secret in secrets_of(endpoint):
                text = text.replace(secret, "[key]") if len(secret) >= 8 else text
        return values.text(text)

    def hide_real_keys(self, text: str) -> str:
        """For text that a task or a model reads. A placeholder such as "anything" is a word there."""
        for endpoint in self.endpoints.values():
            for secret in filter(REAL_KEY.match, secrets_of(endpoint)):
                text = text.replace(secret, "[key]")
        return values.text(text)

    async def close(self) -> None:
        for transport in self.transports.values():
            await transport.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
