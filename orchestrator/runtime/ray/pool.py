"""Keeps workers on the nodes of a Ray cluster, as nodes and workers come and go."""

import asyncio
import importlib
import os
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec

from episweep.core import events
from episweep.core.effects import Notice
from episweep.core.state import WorkerState
from episweep.errors import ConfigError
from episweep.runtime.loop import Coordinator
from episweep.runtime.ray.connection import Connection, private_workers
from episweep.runtime.ray.remote import RemoteWorker
from episweep.sweep.project import Project
from episweep.sweep.schema import Engine
from episweep.worker.actor import Actor, build
from episweep.worker.protocol import WorkerSpec
from episweep.worker.worker import tune_process

_LOOK_EVERY = 1.0
# Seconds for which to wait for nodes that fit, at the start; and for any worker at all, later.
_FIRST_WAIT = 10.0
_PATIENCE = 600.0
_MOST_FAILED_STARTS = 3


class RayPool:
    """The pool of `engine=ray`. A worker gets episodes only once it holds what the present workload needs."""

    def __init__(self, coordinator: Coordinator, engine: Engine) -> None:
        self._coordinator, self._engine = coordinator, engine
        self._needs = {name: n for name, n in {"CPU": engine.cpus, "GPU": engine.gpus, **engine.resources}.items() if n}
        self._connection, self._thread = Connection(engine), ThreadPoolExecutor(1, "ray")
        self._ray: Any = None
        self._build = build()
        self._remotes: dict[RemoteWorker, asyncio.Task[None]] = {}
        self._failed_starts: Counter[str] = Counter()
        self._unfit: dict[str, ConfigError] = {}
        self._failure: BaseException | None = None
        tune_process()
        coordinator.store.compact_apart()

    def _ready(self) -> list[WorkerState]:
        return self._coordinator.machine.episodes.workers

    def _tell(self, text: str, key: str | None = None) -> None:
        self._coordinator.tell(Notice(text, key or text))

    def _stop(self, reason: str) -> None:
        self._coordinator.post(events.StopRequested(reason, 3, grace=0))

    async def _blocking(self, work: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def load(self, spec: WorkerSpec, project: Project) -> None:
        if not self._ray:
            self._ray = await self._blocking(self._connection.open)
        for name, source in spec.sources.items():
            if not source.builtin and not source.root:
                spec.pickled[name] = importlib.import_module("ray.cloudpickle").dumps(project.tasks[name])
        self._spec, self._blobs = msgspec.msgpack.encode(spec), project.blobs
        for remote in [remote for remote in self._remotes if remote.state]:
            with suppress(self._ray.exceptions.RayError):
                await remote.load(self._spec, self._blobs)
                if remote.state and remote in self._remotes:
                    self._coordinator.post(events.WorkerReady(remote.state))
        began = time.monotonic()
        # Every node is heard before any spending, unless one keeps the others waiting.
        while True:
            await self._balance()
            waited, joined = time.monotonic() - began, len(self._ready())
            if self._unfit:
                raise next(iter(self._unfit.values()))
            if joined and (joined == len(self._remotes) or waited > 3 * _FIRST_WAIT):
                return
            if not self._remotes and (waited > _FIRST_WAIT or self._connection.is_private):
                raise ConfigError(f"{self._lack()} Lower engine.cpus, engine.gpus or engine.resources, or add nodes.")
            if not joined and not self._check_patience(waited):
                return
            await asyncio.sleep(0.1)

    async def tend(self) -> None:
        had_workers_at = time.monotonic()
        while True:
            await self._balance()
            for error in self._unfit.values():
                self._coordinator.warnings.add(f"A node is left out. {error}")
            had_workers_at = time.monotonic() if self._ready() else had_workers_at
            self._check_patience(time.monotonic() - had_workers_at)
            await asyncio.sleep(_LOOK_EVERY if self._ready() else 0.1)

    def _check_patience(self, waited: float) -> bool:
        if waited > _FIRST_WAIT or (waited > 1 and not self._remotes):
            busy = f"One is still loading, or other jobs hold the {self._needs} that it needs."
            self._tell(f"Waiting for a worker. {busy if self._remotes else self._lack()}")
        if waited > _PATIENCE:
            self._stop(f"The cluster gave no worker for {_PATIENCE:.0f} s. Check `ray status`.")
        return waited <= _PATIENCE

    def _lack(self) -> str:
        return f"Each worker needs {self._needs}, and no node of the cluster has that."

    async def _balance(self) -> None:
        """Fill the emptiest nodes first. By default each node gets one worker, or one for each share of its GPUs."""
        if self._failure:
            raise self._failure
        try:
            nodes = {node["NodeID"]: node for node in await self._blocking(self._ray.nodes) if node["Alive"]}
        except (self._ray.exceptions.RayError, ConnectionError) as error:
            self._stop(f"The Ray cluster does not answer: {error}")
            return
        for remote, task in list(self._remotes.items()):
            if remote.node not in nodes or (remote.state and remote.state.is_draining and not remote.state.episodes):
                task.cancel()
        room = {id: self._room(node["Resources"]) for id, node in nodes.items() if id not in self._unfit}
        staying = [remote for remote in self._remotes if not (remote.state and remote.state.is_draining)]
        used = Counter(remote.node for remote in staying)
        wanted = self._engine.workers or (private_workers() if self._connection.is_private else None)
        if wanted and wanted > sum(room.values()) > 0 and not self._connection.is_private:
            self._tell(f"The cluster has room for {sum(room.values())} of {wanted} workers.", "room")
        while free := [id for id in room if used[id] < (room[id] if wanted or self._engine.gpus else min(room[id], 1))]:
            node = min(free, key=used.__getitem__)
            if wanted and used.total() >= wanted:
                crowded = [remote for remote in staying if remote.state and used[remote.node] > used[node] + 1]
                if not crowded or not crowded[0].state:
                    break
                self._coordinator.post(events.WorkerDraining(crowded[0].state))
                used[crowded[0].node] -= 1
                staying.remove(crowded[0])
            used[node] += 1
            self._spawn(node, nodes[node]["NodeManagerAddress"])

    def _room(self, resources: Mapping[str, float]) -> int:
        return min((int(resources.get(name, 0) / need + 1e-9) for name, need in self._needs.items()), default=64)

    def _spawn(self, node: str, host: str) -> None:
        engine, strategies = self._engine, importlib.import_module("ray.util.scheduling_strategies")
        options = {"num_cpus": engine.cpus, "num_gpus": engine.gpus, "resources": engine.resources}
        options["runtime_env"] = {"env_vars": {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0"}}
        place = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        actor = self._ray.remote(Actor).options(scheduling_strategy=place, **options).remote(self._connection.home)
        remote = RemoteWorker(actor, node, host)
        self._remotes[remote] = asyncio.create_task(self._serve(remote))

    async def _serve(self, remote: RemoteWorker) -> None:
        why = "its node left the cluster"
        try:
            state = await remote.greet(None if self._connection.is_private else self._build)
            while remote.spec is not self._spec:
                await remote.load(self._spec, self._blobs)
            remote.state, self._failed_starts[remote.node] = state, 0
            self._coordinator.workers[state] = remote.deliver
            self._coordinator.post(events.WorkerReady(state))
            await remote.serve(state, self._coordinator.post)
        except ConfigError as error:
            self._unfit[remote.node] = error
        except self._ray.exceptions.RayError as error:
            why = " ".join(str(error).split())[-300:]
            self._failed_starts[remote.node] += not remote.state
            if self._failed_starts[remote.node] >= _MOST_FAILED_STARTS:
                self._unfit[remote.node] = ConfigError(
                    f"No worker starts on the node {remote.host}. Install Episweep {self._build} there. Ray says: {why}"
                )
            why = "its process or node died"
        except Exception as error:
            self._failure = error
        finally:
            del self._remotes[remote]
            with suppress(self._ray.exceptions.RayError, ConnectionError):
                self._ray.kill(remote.actor)
            if remote.state:
                del self._coordinator.workers[remote.state]
                self._coordinator.post(events.WorkerLost(remote.state, why))

    async def close(self) -> None:
        if closing := [asyncio.ensure_future(remote.actor.close.remote()) for remote in self._remotes if remote.state]:
            await asyncio.wait(closing, timeout=2)
        for task in (tasks := list(self._remotes.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._blocking(self._connection.close)
        self._thread.shutdown()

    def kill(self) -> None:
        self._connection.close(at_once=True)
