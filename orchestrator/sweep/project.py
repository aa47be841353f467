"""A run's plan together with what a command adds to it. Nothing here writes to the run."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from episweep import catalog
from episweep.authoring.task import Task
from episweep.errors import ConfigError, unknown
from episweep.storage import seeds
from episweep.storage.plan import SUPERSEDED, Cell, Plan
from episweep.sweep import key_order, reach, sources, typed
from episweep.sweep.blobs import Blobs, fingerprint
from episweep.sweep.cells import Cases, CellMaker, Player
from episweep.sweep.schema import Api, Operation
from episweep.sweep.sources import Source
from episweep.terminal import say
from episweep.warning import Warnings

# What tasks have changed by themselves in this process. A cache that is full by now would not show in a further run.
_state: set[str] = set()


class Kept(Struct):
    """What persists from one command to the next, as `Plan.settings`.

    Each model keeps the `api` group as it stood when the model was last named, so that sweeps of one run can use
    different servers. Replies from before a task's `accepted` time need not be asked for again in a replay.
    """

    operation: dict[str, Any] = {}
    shared_apis: dict[str, dict[str, Any]] = {}
    own_apis: dict[str, dict[str, Any]] = {}
    sources: dict[str, Source] = {}
    accepted: dict[str, float] = {}
    twins: list[str] = []
    resume_with: list[str] | None = None
    directory: str | None = None


class Project:
    """`given` is the command's operational settings; `operation` adds those that persist."""

    def __init__(self, plan: Plan, folder: Path | None, given: Mapping[str, Any]) -> None:
        self.plan = plan
        self.blobs = Blobs(folder)
        self.warnings = Warnings()
        self.kept = msgspec.convert(plan.settings, Kept)
        self.tasks: dict[str, Task[Any]] = {}
        self.sources: dict[str, Source] = {}
        self._cases: dict[str, Cases] = {}
        self._given_api: dict[str, Any] = {}
        self.configure(given)

    def configure(self, given: Mapping[str, Any]) -> None:
        given = dict(given)
        entries = given.pop("models", {})
        self._named = set(entries)
        for name, entry in entries.items():
            own = _checked(Api, entry["api"], f"models.{name}.api")
            self.kept.own_apis[name] = _updated(self.warnings, name, self.kept.own_apis.get(name, {}), own)
        given = _checked(Operation, given, "")
        self._given_api = given.get("api", {})
        earlier = self.kept.operation
        if _moves(earlier.get("api", {}), self._given_api):
            # Another server: a model that is new to the run inherits no key, quota or price from the last one.
            earlier = {key: value for key, value in earlier.items() if key != "api"}
        whole = typed.merged(earlier, given)
        self.operation = typed.build(Operation, whole, "")
        _check_together(self.operation, given)
        self.kept.operation = {key: value for key, value in whole.items() if key not in ("out", "accept_changes")}

    def add_task(self, reference: Any, home: Path | None) -> Task[Any]:
        task, source = sources.find(reference, home, self.blobs)
        other = self.sources.get(task.name)
        if other and (other.builtin, other.root, other.file) != (source.builtin, source.root, source.file):
            raise ConfigError(f"Two tasks of this sweep are named '{task.name}'. Rename one, with @task(name=...).")
        self.tasks[task.name], self.sources[task.name] = task, source
        return task

    def load_stored_tasks(self) -> None:
        """Load the run's tasks from where they were, as they are now."""
        for name in {cell.task for cell in self.plan.cells.values()} - self.tasks.keys():
            source = self.kept.sources[name]
            if source.builtin:
                self.tasks[name] = task = catalog.builtin_task(source.builtin)
                self.sources[name] = msgspec.structs.replace(source, version=task.version)
            elif source.root and (path := Path(source.root, source.file or "")).is_file():
                self.add_task(f"{path}:{source.attribute}", None)
            elif name in sources.given:
                self.add_task(sources.given[name], None)
            if name not in self.tasks:
                was = f"in {source.root}/{source.file}" if source.root else "defined in a script or notebook"
                raise ConfigError(f"The task '{name}' was {was}, and is not found now. Name it again with task=...")

    def check_code(self) -> None:
        """Refuse to mix results of edited code with earlier ones, unless the user says so."""
        for name, source in self.sources.items():
            old = self.kept.sources.get(name, source)
            source.state = sorted({*old.state, *source.state, *(_state & source.reach.keys())})
            if self.operation.accept_changes:
                self.kept.accepted[name] = time.time()
            elif old.version >= source.version and (edited := _edits(old, source)):
                raise ConfigError(
                    f"The task '{name}' was edited since this run began ({', '.join(edited)}). "
                    "If prompts or rules changed, raise its version, as in @task(version=2), or use a new `out`. "
                    "If only scoring did, use `episweep rescore`. To go on regardless, add accept_changes=true."
                )
        self.keep_sources()

    def keep_sources(self) -> None:
        """Take the tasks' present code as the run's own."""
        for name, source in self.sources.items():
            old = self.kept.sources.get(name, source)
            # A task that is loaded from its file says nothing about what its script had set in memory.
            is_same = not source.reach and _code(old) == _code(source)
            self.kept.sources[name] = msgspec.structs.replace(source, reach=old.reach) if is_same else source

    def look_again(self) -> None:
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
                if (source := self.kept.sources.get(name)) and not changed <= set(source.state):
                    source.state = sorted({*source.state, *changed})
                    save()

    def name_twins(self, players: Mapping[str, Player]) -> None:
        """Two entries of `models` that differ only in `api` are two models: one name on two servers, say."""
        alike = defaultdict(list)
        for name in sorted(players, key=lambda name: (name not in self.kept.shared_apis, name)):
            if name not in self.kept.twins:
                alike[fingerprint([players[name].id, players[name].sampling])].append(name)
        self.kept.twins += [name for names in alike.values() for name in names[1:]]
        for name in players.keys() & self.kept.twins:
            players[name].twin = name

    def adopt(self, cells: Iterable[Cell]) -> None:
        """Add cells to the plan, and give their models this command's `api` settings."""
        models: set[str] = set()
        for cell in cells:
            old = self.plan.cells.get(cell.id, cell)
            if old is not cell and (reordered := key_order.warnings(old, cell, is_stored=True)):
                # The cell keeps its order, or its episodes would mix two prompts.
                cell.params, cell.sampling, cell.recipe = old.params, old.sampling, old.recipe
                for warning in reordered:
                    self.warnings.add(warning)
            picks = {case: seeds.union(old.picks.get(case, ()), each) for case, each in cell.picks.items()}
            self.plan.cells[cell.id] = kept = msgspec.structs.replace(cell, picks=old.picks | picks, stopped=None)
            if cell.seeds:
                kept.seeds, kept.spare = seeds.union(old.seeds, old.spare, cell.seeds, cell.spare), ()
            else:
                kept.seeds, kept.spare = old.seeds, old.spare
            models |= cell.sampling.keys()
        for name in sorted(models):
            earlier = self.kept.shared_apis[name] if name in self.kept.shared_apis else self._inherited(name)
            self.kept.shared_apis[name] = _updated(self.warnings, name, earlier, self._given_api)
        self.plan.settings = msgspec.to_builtins(self.kept)

    def _inherited(self, model: str) -> dict[str, Any]:
        """What a model that is new to the run takes from earlier commands. Another's price would defeat the budget."""
        api = {key: value for key, value in self.kept.operation.get("api", {}).items() if key != "price"}
        is_placed = "base_url" in self._given_api or self.kept.own_apis.get(model, {}).get("base_url")
        if api.get("base_url") and not is_placed:
            text = f"goes to this run's server, {api['base_url']}. For its own, add api.base_url=null."
            _warn(self.warnings, model, text)
        return api

    def check_named_models(self, defined: Iterable[str]) -> None:
        """Settings for a misspelt model would leave the real one without its quota or price."""
        for name in self._named - self.kept.shared_apis.keys() - set(defined):
            raise unknown("model in `models`:", name, self.kept.shared_apis)

    def stored_cells(self, but: Container[str] = ()) -> list[Cell]:
        """The run's cells, `but` those with these ids. One made for another version of its task is made anew."""
        maker, current = CellMaker(self.plan, self.blobs, None), []
        renewed: dict[str, int] = {}
        for cell in [cell for cell in self.plan.cells.values() if cell.id not in but]:
            if cell.recipe["version"] != (task := self.tasks[cell.task]).version:
                if cell.stopped == SUPERSEDED:
                    continue
                renewed[cell.task] = task.version
                cell.stopped = SUPERSEDED
                cell = maker.renewed(task, cell, with_new_defaults=bool(self.sources[cell.task].builtin))
            current.append(cell)
        for name, version in renewed.items():
            say(f"Warning: '{name}' is now at version {version}. Episodes of other versions are bought again for it.")
        self.adopt(current)
        return [self.plan.cells[id] for id in dict.fromkeys(cell.id for cell in current)]

    def api(self, model: str) -> Api:
        shared, own = self.kept.shared_apis.get(model, {}), self.kept.own_apis.get(model, {})
        if own.get("base_url") and "base_url" in shared:
            # The shared keys are for the shared server.
            shared = {key: value for key, value in shared.items() if key not in ("key_env", "header_env")}
        return typed.build(Api, typed.merged(shared, own), f"models.{model}.api")

    def cases(self, cell: Cell) -> Cases:
        if (digest := cell.recipe["cases"]) and digest not in self._cases:
            self._cases[digest] = msgspec.json.decode(self.blobs.read(digest), type=Cases)
        return self._cases.get(digest, {})


def _warn(warnings: Warnings, model: str, text: str) -> None:
    if not model.startswith("scripted/"):
        warnings.add(f"{model} {text}")


def _moves(api: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return "base_url" in given and given["base_url"] != api.get("base_url")


def _updated(warnings: Warnings, model: str, api: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's `api` settings. Another address may be the same server restarted; the provider's own is not."""
    if _moves(api, given) and not given["base_url"]:
        api = {}
    elif _moves(api, given) and api.get("price") and "price" not in given:
        text = f"keeps its stated price at {given['base_url']}. If that differs there, set api.price."
        _warn(warnings, model, text)
    return typed.merged(api, given)


def _check_together(operation: Operation, given: Mapping[str, Any]) -> None:
    """Refuse a setting that would do nothing without another, which an earlier command may have given."""
    if given.get("engine", {}).get("address") and operation.engine.name != "ray":
        raise ConfigError("engine.address names a Ray cluster. Add engine=ray to use it.")
    precision, named = operation.precision, given.get("precision", {})
    if any(named.values()) and not (precision.metric and precision.half_width):
        raise ConfigError("To stop at a precision, give both keys: precision.metric=won precision.half_width=0.05")


def _edits(old: Source, new: Source) -> list[str]:
    """The files, or else the functions and variables, that differ."""
    changed = {reach.shown(name) for name in reach.differences(old.reach, new.reach) - set(new.state)}
    if _code(old) == _code(new):
        return sorted(changed)
    files = [file or new.name for file, digest in new.code.items() if digest not in old.code.values()]
    return sorted(files) or ["its imports"]


def _code(source: Source) -> tuple[str | None, list[str]]:
    return source.builtin, sorted(source.code.values())


def _checked(kind: type[Any], given: Any, key: str) -> dict[str, Any]:
    """Only the given settings, each as its type reads it."""

    def only(values: Mapping[str, Any], shape: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: only(values[name], inner) if isinstance(inner, Mapping) else values[name]
            for name, inner in shape.items()
        }

    return only(typed.dump(typed.convert(given, kind, key), key), given)
