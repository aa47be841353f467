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
from episweep.errors import ConfigError, Stopped
from episweep.runtime.loop import Coordinator
from episweep.runtime.ray import capacity
from episweep.runtime.ray.connection import Connection, private_workers
from episweep.runtime.ray.remote import RemoteWorker
from episweep.sweep.project import Project
from episweep.sweep.schema import Engine
from episweep.worker.actor import Actor, build
from episweep.worker.protocol import WorkerSpec
from episweep.worker.worker import tune_process

_LOOK_EVERY = 1.0
# Seconds for a node that fits to join, or for an autoscaler to ask for one. An autoscaler looks every 5 s.
_FIRST_WAIT = 20.0
# Seconds for which the first worker waits for others that are on their way, so that it does not take every episode.
_WAIT_FOR_OTHERS = 30.0
# Seconds to wait for any worker at all.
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
        self._failed_starts: Counter[str | None] = Counter()
        self._unfit: dict[str | None, ConfigError] = {}
        self._nodes: dict[str, Any] = {}
        self._is_growing = False
        self._first_worker_at: float | None = None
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
        await self._wait_for_workers()

    async def _wait_for_workers(self) -> None:
        """Every node is heard before any spending, unless one keeps the others waiting."""
        began = time.monotonic()
        while True:
            await self._balance()
            now = time.monotonic()
            if self._unfit:
                raise next(iter(self._unfit.values()))
            if self._ready():
                self._first_worker_at = self._first_worker_at or now
                is_loading = any(remote.node and remote.state not in self._ready() for remote in self._remotes)
                expects_more = is_loading or self._expects_nodes(now - began)
                if not expects_more or now - self._first_worker_at > _WAIT_FOR_OTHERS:
                    return
            elif not self._total_room() and not self._expects_nodes(now - began):
                raise self._refusal()
            elif not self._check_patience(now - began):
                return
            await asyncio.sleep(0.1)

    def _expects_nodes(self, waited: float) -> bool:
        if job := self._connection.job:
            return job.has_nodes_running and len(self._nodes) <= job.size  # The head is one of Ray's nodes.
        is_asking = any(not remote.node for remote in self._remotes)
        return is_asking and (self._is_growing or waited < _FIRST_WAIT)

    def _refusal(self) -> Exception:
        if self._connection.job and not self._connection.job.has_nodes_running:
            return Stopped("Ray started on no node of the Slurm job. The lines above say why. Mend that, and resume.")
        return ConfigError(f"{self._lack()} Lower engine.cpus, engine.gpus or engine.resources, or add nodes.")

    async def tend(self) -> None:
        had_workers_at = time.monotonic()
        while True:
            await self._balance()
            for error in self._unfit.values():
                self._coordinator.warnings.add(f"A node is left out. {error}")
            if (wanted := self._engine.workers or 0) > (room := self._total_room()) > 0 and not self._is_growing:
                self._tell(f"The cluster has room for {room} of {wanted} workers.", "room")
            if (job := self._connection.job) and not job.has_nodes_running and not self._remotes:
                self._stop("Ray has ended on every node of the Slurm job. The lines above say why.")
            had_workers_at = time.monotonic() if self._ready() else had_workers_at
            self._check_patience(time.monotonic() - had_workers_at)
            await asyncio.sleep(_LOOK_EVERY if self._ready() else 0.1)

    def _check_patience(self, waited: float) -> bool:
        if waited > _FIRST_WAIT and not self._is_growing:
            self._tell(f"Waiting for a worker. {self._why_no_worker()}")
        if waited > _PATIENCE:
            self._stop(f"The cluster gave no worker for {_PATIENCE:.0f} s. Check `ray status`.")
        return waited <= _PATIENCE

    def _why_no_worker(self) -> str:
        if self._connection.job:
            return "Ray or the task is still loading on the job's nodes."
        busy = f"One is still loading, or other jobs hold the {self._needs} that it needs."
        return busy if self._total_room() else self._lack()

    def _lack(self) -> str:
        return f"Each worker needs {self._needs}, and no node of the cluster has that."

    async def _balance(self) -> None:
        if self._failure:
            raise self._failure
        try:
            self._nodes = {node["NodeID"]: node for node in await self._blocking(self._ray.nodes) if node["Alive"]}
            free = await self._blocking(capacity.free_resources)
            if not all(remote.node for remote in self._remotes):
                self._is_growing = self._is_growing or await self._blocking(capacity.is_adding_nodes)
        except (self._ray.exceptions.RayError, ConnectionError) as error:
            self._stop(f"The Ray cluster does not answer: {error}")
            return
        for remote, task in list(self._remotes.items()):
            is_drained = remote.state and remote.state.is_draining and not remote.state.episodes
            if is_drained or (remote.node and remote.node not in self._nodes):
                task.cancel()
        wanted = self._engine.workers or (private_workers() if self._connection.is_private else None)
        # A worker that Ray has yet to place would take the same room.
        if all(remote.node for remote in self._remotes):
            self._is_growing = False
            self._fill_nodes(wanted, free)
        if not (self._connection.is_private or self._connection.job or self._unfit):
            self._ask_for(wanted or 1)
        if self._is_growing:
            self._tell("Waiting for the nodes that Ray's autoscaler is adding.")

    def _staying(self) -> list[RemoteWorker]:
        return [remote for remote in self._remotes if not (remote.state and remote.state.is_draining)]

    def _fill_nodes(self, wanted: int | None, free: Mapping[str, Mapping[str, float]]) -> None:
        """Fill the emptiest nodes first. Without a number, each node gets one worker.

        It gets as many as it has room for if workers need GPUs, or if a Slurm job has reserved it for this run.
        """
        staying = self._staying()
        used = Counter(remote.node for remote in staying)
        fills = wanted or self._engine.gpus or (self._connection.job and self._needs)
        # What is free lags behind the workers that were just started, and the node's total does not.
        room = {
            id: min(self._room(node["Resources"]), used[id] + self._room(free.get(id, {})))
            for id, node in self._nodes.items()
            if id not in self._unfit
        }
        while roomy := [id for id in room if used[id] < (room[id] if fills else min(room[id], 1))]:
            node = min(roomy, key=used.__getitem__)
            if wanted and used.total() >= wanted:
                crowded = [remote for remote in staying if remote.state and used[remote.node] > used[node] + 1]
                if not crowded or not crowded[0].state:
                    break
                self._coordinator.post(events.WorkerDraining(crowded[0].state))
                used[crowded[0].node] -= 1
                staying.remove(crowded[0])
            used[node] += 1
            self._spawn(node)

    def _ask_for(self, wanted: int) -> None:
        """Start the workers that have no room yet, and leave it to Ray to place them. An autoscaler sees them wait.

        Ray's `request_resources` would replace the requests of other jobs, and hold the nodes after a driver's death.
        """
        for _ in range(wanted - len(self._staying())):
            self._spawn(None)

    def _total_room(self) -> int:
        return sum(self._room(node["Resources"]) for id, node in self._nodes.items() if id not in self._unfit)

    def _room(self, resources: Mapping[str, float]) -> int:
        return min((int(resources.get(name, 0) / need + 1e-9) for name, need in self._needs.items()), default=64)

    def _spawn(self, node: str | None) -> None:
        engine, strategies = self._engine, importlib.import_module("ray.util.scheduling_strategies")
        options = {"num_cpus": engine.cpus, "num_gpus": engine.gpus, "resources": engine.resources}
        options["runtime_env"] = {"env_vars": {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0"}}
        place = strategies.NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD"
        actor = self._ray.remote(Actor).options(scheduling_strategy=place, **options).remote(self._connection.home)
        remote = RemoteWorker(actor, node, self._nodes[node]["NodeManagerAddress"] if node else None)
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
                where = f"the node {remote.host}" if remote.host else "a node that Ray chose"
                self._unfit[remote.node] = ConfigError(
                    f"No worker starts on {where}. Install Episweep {self._build} there. Ray says: {why}"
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
