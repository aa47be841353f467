"""This module loads a run's tasks, and notices when their code has changed since the run began."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from episweep import catalog
from episweep.authoring.task import Task
from episweep.errors import ConfigError
from episweep.sweep import reach, sources
from episweep.sweep.blobs import Blobs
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

    def add(self, reference: Any, home: Path | None) -> Task[Any]:
        task, source = sources.find(reference, home, self._blobs)
        other = self.sources.get(task.name)
        if other and (other.builtin, other.root, other.file) != (source.builtin, source.root, source.file):
            raise ConfigError(f"Two tasks of this sweep are named '{task.name}'. Rename one, with @task(name=...).")
        self.tasks[task.name], self.sources[task.name] = task, source
        return task

    def load_stored(self, names: Iterable[str]) -> None:
        """Load these tasks of the run from where they were, as they are now."""
        for name in set(names) - self.tasks.keys():
            source = self._stored.sources[name]
            if source.builtin:
                self.tasks[name] = task = catalog.builtin_task(source.builtin)
                self.sources[name] = msgspec.structs.replace(source, version=task.version)
            elif source.root and (path := Path(source.root, source.file or "")).is_file():
                self.add(f"{path}:{source.attribute}", None)
            elif name in sources.given:
                self.add(sources.given[name], None)
            if name not in self.tasks:
                was = f"in {source.root}/{source.file}" if source.root else "defined in a script or notebook"
                raise ConfigError(f"The task '{name}' was {was}, and is not found now. Name it again with task=...")

    def check(self, accept_changes: bool) -> None:
        """Refuse to mix results of edited code with earlier ones, unless the user says so."""
        for name, source in self.sources.items():
            old = self._stored.sources.get(name, source)
            source.state = sorted({*old.state, *source.state, *(_state & source.reach.keys())})
            if accept_changes:
                self._stored.accepted[name] = time.time()
                if old.version == source.version and _edits(old, source):
                    self._stored.edited.setdefault(name, []).append(time.time())
            elif old.version >= source.version and (edited := _edits(old, source)):
                raise ConfigError(
                    f"The task '{name}' was edited since this run began ({', '.join(edited)}). "
                    "If prompts or rules changed, raise its version, as in @task(version=2), or use a new `out`. "
                    "If only scoring did, use `episweep rescore`. To go on regardless, add accept_changes=true."
                )
        self.accept()

    def is_unedited(self, name: str) -> bool:
        """Whether a task's code is known to be the run's own. That of a built-in task changes with releases."""
        source, old = self.sources[name], self._stored.sources.get(name)
        if source.builtin or old is None or bool(old.reach) != bool(source.reach):
            return False
        return not _edits(old, msgspec.structs.replace(source, state=[*old.state, *_state]))

    def accept(self) -> None:
        """Take the tasks' present code as the run's own."""
        for name, source in self.sources.items():
            old = self._stored.sources.get(name, source)
            if _edits(old, source):
                self._stored.code_since[name] = time.time()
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
    changed = {reach.shown(name) for name in reach.differences(old.reach, new.reach) - set(new.state)}
    if _code(old) == _code(new):
        return sorted(changed)
    files = [file or new.name for file, digest in new.code.items() if digest not in old.code.values()]
    return sorted(files) or ["its imports"]


def _code(source: TaskSource) -> tuple[str | None, list[str]]:
    return source.builtin, sorted(source.code.values())
