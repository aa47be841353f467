"""On a cluster that starts without workers, under Ray's own autoscaler."""

import subprocess

import pytest

from episweep.runtime.ray import pool
from support.cluster import Cluster, needs_namespaces, rerun_isolated
from support.lab import until
from support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.ray, needs_namespaces]


@pytest.mark.parametrize(("version", "workers"), [(1, None), (2, 2)])
def test_workers_are_asked_for_and_awaited_and_a_dead_driver_holds_no_node(lab, request, version, workers):
    if rerun_isolated(request):
        return
    from support.autoscaling import Autoscaling

    nodes = Autoscaling(version)
    with Cluster(lab.folder, autoscaling=nodes) as cluster, Server(cluster.host, latency=0.5) as server:
        sweep = [lab.talk, "model=openai/m", "seed=range(2000)", "concurrency=10", "out=run", *server.overrides()]
        sweep += ["engine=ray", f"engine.address={cluster.address}", f"engine.workers={workers or 'null'}"]
        driver = lab.start("run", *sweep, env=cluster.environment)
        until(lambda: "autoscaler is adding" in driver.errors() or driver.poll() is not None)
        with pytest.raises(subprocess.TimeoutExpired):
            # A cluster that cannot grow would have been refused by then. It is enough to sit through that once.
            driver.wait(pool._FIRST_WAIT + 1 if version == 2 else 0.1)
        assert server.ledger()["requests"] == 0

        nodes.gate.touch()
        server.wait_for("billed", 1, timeout=180)
        until(lambda: lab.one("SELECT count(DISTINCT worker) FROM episodes") >= (workers or 1))
        assert "autoscaler" not in driver.output()

        driver.kill()
        until(lambda: nodes.count("removed") == nodes.count("added"), seconds=180)
