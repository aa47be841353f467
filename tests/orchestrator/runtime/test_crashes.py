import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest

import episweep
from episweep.storage import compact, store
from support.lab import until
from support.server import Canned, Server

ENDINGS = "SELECT seed, metrics.last FROM episodes ORDER BY seed"
# Compact all the time, so that kills meet it.
RESTLESS = "import episweep.storage.store as s, episweep.cli as c; s.COMPACT_BYTES = 20_000; c.program()"
# The same in a child process, as on Ray.
APART = "import episweep.storage.store as s; t = s.Store.tend; s.Store.tend = lambda x: (x.compact_apart(), t(x)); "


def sweep(lab, server, seeds=20, *more):
    return [lab.talk, "model=openai/m", f"seed=range({seeds})", f"out={lab.out}", *server.overrides(), *more]


def check_ledger(lab, server, episodes, turns=4):
    """Every episode once, no recorded reply bought twice, and a row for every request that arrived."""
    assert lab.one("SELECT count(*), count(DISTINCT episode_id), count(error) FROM episodes") == (episodes, episodes, 0)
    assert lab.one("SELECT count(*) FROM endings") == episodes
    ok, lost = lab.one("SELECT count(*) FILTER (status = 'ok'), count(*) FILTER (status = 'lost') FROM calls")
    assert ok == episodes * turns <= server.ledger()["billed"] <= ok + lost
    known, bound = lab.one("SELECT sum(cost_usd), sum(coalesce(cost_usd, reserved_usd)) FROM calls")
    assert known - 1e-9 <= server.ledger()["usd"] <= bound + 1e-9
    assert lab.one("SELECT sum(cost_usd), sum(lost_calls) FROM episodes") == (pytest.approx(known), lost)
    return lost


@pytest.mark.parametrize(
    ("kills", "calls", "script"),
    [
        pytest.param(4, 120, RESTLESS, id="few"),
        pytest.param(30, 120, RESTLESS, id="many", marks=pytest.mark.slow),
        pytest.param(6, 1500, APART + RESTLESS, id="child-process", marks=pytest.mark.slow),
    ],
)
def test_kills_at_any_moment_cost_only_the_calls_in_flight(lab, kills, calls, script):
    rng, episodes = random.Random(kills), kills * calls // 4
    with Server(latency=0.005, jitter=0.9, replies="deterministic") as server:
        settings = sweep(lab, server, episodes, "concurrency=10", "sampling.max_tokens=50", "api.rpm=1e6")
        for kill in range(kills):
            command = ["resume", str(lab.out)] if server.ledger()["billed"] else ["run", *settings]
            driver = lab.start(*command, script=script)
            try:
                if kill % 3 == 2:
                    time.sleep(rng.uniform(0, 1.2))
                else:
                    server.wait_for("billed", min(server.ledger()["billed"] + rng.randint(1, calls), 4 * episodes))
            finally:
                driver.kill()
                driver.wait()
        assert lab.resume().exit_code == 0
        assert 0 < check_ledger(lab, server, episodes) <= 10 * kills
        episweep.run(*settings, "concurrency=200", out=lab.folder / "whole")
    assert episweep.connect(lab.folder / "whole").execute(ENDINGS).fetchall() == lab.sql(ENDINGS)


def test_a_slow_compaction_holds_back_new_episodes_so_a_crash_leaves_little_to_compact(lab, monkeypatch):
    backlogs, fold = [], compact.compact

    def slow(folder, *rest):
        time.sleep(0.3)
        backlogs.append(sum(path.stat().st_size for path in folder.glob("journal/*.log")))
        fold(folder, *rest)

    monkeypatch.setattr(store, "COMPACT_BYTES", 20_000)
    monkeypatch.setattr("episweep.runtime.loop._TEND_EVERY", 0.002)
    monkeypatch.setattr(compact, "compact", slow)
    assert lab.run(lab.talk, "model=scripted/echo", "seed=range(200)", "concurrency=2").scored == 200
    assert sum(backlogs) > 200_000 and max(backlogs) < 100_000


@pytest.mark.slow
def test_a_run_whose_journal_is_cut_anywhere_resumes(lab):
    with Server(latency=0.01, replies="deterministic") as server:
        driver = lab.start("run", *sweep(lab, server, 12, "concurrency=3"))
        server.wait_for("billed", 25)
        driver.kill()
        driver.wait()
        crashed, results = shutil.move(lab.out, lab.folder / "crashed"), []
        [journal] = crashed.glob("journal/*.log")
        for length in [0, *random.Random(0).sample(range(journal.stat().st_size), 5)]:
            shutil.rmtree(lab.out, ignore_errors=True)
            shutil.copytree(crashed, lab.out)
            os.truncate(lab.out / "journal" / journal.name, length)
            recorded, before = lab.one("SELECT count(*) FROM calls WHERE status = 'ok'"), server.ledger()["billed"]
            assert lab.resume("api.rpm=1e6").scored == 12
            assert server.ledger()["billed"] - before == 48 - recorded
            results.append(lab.sql(ENDINGS))
    assert all(result == results[0] for result in results)


def test_other_processes_can_read_a_live_run_and_a_crashed_one_but_not_drive_it(lab):
    with Server() as server:
        server.queue(None, None, Canned(hang=True))
        driver = lab.start("run", *sweep(lab, server, 1))
        server.wait_for("requests", 3)
        assert "Another Episweep process" in lab.command("resume", lab.out, code=2).errors()
        live = json.loads(lab.command("status", lab.out, "--json").output())
        assert (live["live"], live["pending"], live["lost_calls"]) == (True, 1, 0)
        driver.kill()
        driver.wait()
    assert lab.sql("SELECT status, len(messages) FROM calls ORDER BY number") == [("ok", 2), ("ok", 2), ("lost", 4)]
    assert "episweep resume" in lab.command("status", lab.out).output()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_first_signal_records_the_calls_in_flight(lab, number, code):
    with Server(latency=1) as server:
        driver = lab.start("run", *sweep(lab, server, 20, "concurrency=5", "api.rpm=1e6", "sampling.max_tokens=50"))
        server.wait_for("billed", 5)
        driver.send_signal(number)
        assert driver.wait(60) == code
        assert f"episweep resume {lab.out}" in driver.errors()
        assert not list(lab.out.glob("journal/*"))
        server.configure(latency=0)
        assert lab.resume().exit_code == 0
        assert check_ledger(lab, server, 20) == 0


def test_the_second_signal_exits_at_once(lab):
    with Server(latency=300) as server:
        driver = lab.start("run", *sweep(lab, server, 3, "sampling.max_tokens=50"))
        server.wait_for("billed", 3)
        driver.send_signal(signal.SIGINT)
        until(lambda: "Stopping" in driver.errors())
        driver.send_signal(signal.SIGINT)
        assert driver.wait(15) == 130 and "episweep resume" in driver.errors()
        server.configure(latency=0)
        lab.resume()
        assert check_ledger(lab, server, 3) == 3


@pytest.mark.slow
def test_a_file_that_cannot_grow_stops_the_run_with_exit_3(lab):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    with Server() as server:
        settings = sweep(lab, server, 100, "concurrency=5", "sampling.max_tokens=50")
        assert "Make room" in lab.command("run", *settings, code=3, preexec_fn=limit).errors()
        assert lab.resume().exit_code == 0
        assert check_ledger(lab, server, 100) <= 5


def test_a_full_disk_stops_the_run_and_loses_no_call(lab):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    (small := lab.folder / "small").mkdir()
    script = f'mount -t tmpfs -o size=2m none {small} && "$@"; code=$?; cp -r {small}/run {lab.out}; exit $code'
    with Server(words=600) as server:
        settings = sweep(lab, server, 100, "concurrency=5", "sampling.max_tokens=50", f"out={small}/run")
        done = lab.command("run", *settings, code=3, prefix=["unshare", "--mount", "sh", "-c", script, "sh"])
        assert "No space left" in done.errors() and "Traceback" not in done.errors()
        assert lab.resume().exit_code == 0
        assert check_ledger(lab, server, 100) == 0
