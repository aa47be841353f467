"""This module loads a run's tasks, and notices when their code has changed since the run began."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from episweep import catalog
from episweep.authoring.task import Task
from episweep.errors import ConfigError, unknown
from episweep.sweep import edited_code, reach, sources
from episweep.sweep.blobs import Blobs, lay_out
from episweep.sweep.edited_code import EditedCode
from episweep.sweep.sources import TaskSource
from episweep.sweep.stored import StoredSettings

# What tasks have changed by themselves in this process. A cache that is full by now would not show in a further run.
_state: set[str] = set()


class TaskCode:
    """This holds the tasks that a command has loaded, by name, and compares their code with the run's."""

    def __init__(self, stored: StoredSettings, blobs: Blobs) -> None:
        self._stored, self._blobs = stored, blobs
        self.tasks: dict[str, Task[Any]] = {}
        self.sources: dict[str, TaskSource] = {}
        self._copies: list[tempfile.TemporaryDirectory[str]] = []

    def add(self, reference: Any, home: Path | None) -> Task[Any]:
        task, source = sources.find(reference, home, self._blobs)
        other = self.sources.get(task.name)
        if other and (other.builtin, other.root, other.file) != (source.builtin, source.root, source.file):
            raise ConfigError(f"Two tasks of this sweep are named '{task.name}'. Rename one, with @task(name=...).")
        self.tasks[task.name], self.sources[task.name] = task, source
        return task

    def load_stored(self, names: Iterable[str], trusts_copy: bool = False) -> None:
        """Load these tasks of the run from where they were, as they are now; or else from the run's own copy."""
        for name in set(names) - self.tasks.keys():
            source = self._stored.sources[name]
            if source.builtin:
                self.tasks[name] = task = catalog.builtin_task(source.builtin)
                self.sources[name] = msgspec.structs.replace(source, version=task.version)
            elif source.root and trusts_copy:
                self.tasks[name], self.sources[name] = (
                    self._load_copy(source),
                    msgspec.structs.replace(source, reach={}),
                )
            elif source.root and (path := Path(source.root, source.file or "")).is_file():
                self.add(f"{path}:{source.attribute}", None)
            elif name in sources.given:
                self.add(sources.given[name], None)
            if name not in self.tasks:
                was = f"in {source.root}/{source.file}" if source.root else "defined in a script or notebook"
                copy = " To run the copy that the run holds, use: episweep resume RUN --trust-code" * bool(source.root)
                raise ConfigError(
                    f"The task '{name}' was {was}, and is not found now. Name it again with task=...{copy}"
                )

    def _load_copy(self, source: TaskSource) -> Task[Any]:
        # The task may import a module beside it at any time, so the files last as long as this object.
        self._copies.append(place := tempfile.TemporaryDirectory(prefix="episweep-code-"))
        lay_out(Path(place.name), source.code, self._blobs.read)
        return sources.load_file(Path(place.name, source.file or ""), source.attribute)[0]

    def adopt(self, other: "TaskCode") -> None:
        """Take the tasks that another run's command has loaded."""
        self.tasks |= other.tasks
        for name, source in other.sources.items():
            self.sources[name] = msgspec.structs.replace(source)
            for digest in source.code.values():
                self._blobs.add(other._blobs.read(digest))

    def relocate(self, reference: Any, home: Path | None) -> None:
        """Load one of the run's tasks from another place than it was."""
        if (name := self.add(reference, home).name) not in self._stored.sources:
            raise unknown("task in this run:", name, self._stored.sources)

    def edits(self) -> Iterator[tuple[str, list[str], EditedCode]]:
        """Each task whose code differs from the run's in more than comments, with the files that do, and how."""
        for name, source in self.sources.items():
            old = self._stored.sources.get(name, source)
            source.state = sorted({*old.state, *source.state, *(_state & source.reach.keys())})
            if (files := _edits(old, source)) and not self._is_cosmetic(old, source):
                yield name, files, self._edited_code(old, source)

    def _texts(self, source: TaskSource) -> list[bytes] | None:
        try:
            return [self._blobs.read(digest) for digest in source.code.values()]
        except ConfigError:
            return None

    def _is_cosmetic(self, old: TaskSource, new: TaskSource) -> bool:
        if old.builtin or new.builtin or _changes_in_memory(old, new):
            return False
        before, after = self._texts(old), self._texts(new)
        return before is not None and after is not None and edited_code.is_cosmetic(before, after)

    def _edited_code(self, old: TaskSource, new: TaskSource) -> EditedCode:
        """The run has all the earlier code only if that was in files alone, and was of this version."""
        is_whole = old.root and new.root and old.version == new.version and not _changes_in_memory(old, new)
        return EditedCode(self._texts(old) if is_whole else None, self._texts(new) or [])

    def is_unedited(self, name: str) -> bool:
        """Whether a task's code is known to be the run's own. That of a built-in task changes with releases."""
        source, old = self.sources[name], self._stored.sources.get(name)
        if source.builtin or old is None or bool(old.reach) != bool(source.reach):
            return False
        source = msgspec.structs.replace(source, state=[*old.state, *_state])
        return not _edits(old, source) or self._is_cosmetic(old, source)

    def accept(self, is_forced: bool = False) -> None:
        """Take the tasks' present code as the run's own. If that `is_forced`, the recorded episodes may not fit it."""
        edited = {name for name, *_ in self.edits()}
        for name, source in self.sources.items():
            old = self._stored.sources.get(name, source)
            if is_forced:
                self._stored.accepted[name] = time.time()
            if name in edited:
                self._stored.code_since[name] = time.time()
            if name in edited and is_forced and old.version == source.version:
                self._stored.edited.setdefault(name, []).append(time.time())
            # A task that is loaded from its file says nothing about what its script had set in memory.
            is_same = not source.reach and _code(old) == _code(source)
            self._stored.sources[name] = msgspec.structs.replace(source, reach=old.reach) if is_same else source

    def rehash(self) -> None:
        """Hash anew what the tasks that were handed over as functions can reach. Their script may have changed it."""
        for name in [name for name, source in self.sources.items() if source.reach]:
            self.sources[name] = msgspec.structs.replace(self.sources[name], reach=reach.hashes_of(self.tasks[name]))

    @contextmanager
    def watching_state(self, save: Callable[[], object]) -> Iterator[None]:
        """What changes while episodes are played is the task's own state, and no edit. `save` stores a new finding."""
        before = {name: reach.hashes_of(self.tasks[name]) for name, source in self.sources.items() if source.reach}
        try:
            yield
        finally:
            for name, hashes in before.items():
                _state.update(changed := reach.differences(hashes, reach.hashes_of(self.tasks[name])))
                if (source := self._stored.sources.get(name)) and not changed <= set(source.state):
                    source.state = sorted({*source.state, *changed})
                    save()


def _edits(old: TaskSource, new: TaskSource) -> list[str]:
    """The files, or else the functions and variables, that differ."""
    if _code(old) == _code(new):
        return _changes_in_memory(old, new)
    files = [file or new.name for file, digest in new.code.items() if digest not in old.code.values()]
    return sorted(files) or ["its imports"]


def _changes_in_memory(old: TaskSource, new: TaskSource) -> list[str]:
    return sorted({reach.shown(name) for name in reach.differences(old.reach, new.reach) - set(new.state)})


def _code(source: TaskSource) -> tuple[str | None, list[str]]:
    return source.builtin, sorted(source.code.values())
