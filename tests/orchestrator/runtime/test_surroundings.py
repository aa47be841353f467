"""Runs among odd task code, closed streams, few descriptors and damaged files."""

import os
import resource
import shutil
import signal
from contextlib import suppress

import episweep
from episweep.storage.folder import has_writer
from support.lab import until
from support.server import Server


def test_a_step_that_raises_stop_iteration_fails_its_episode(lab):
    own = lab.task("@task\nasync def empty(params, episode):\n    await episode.step('first', next, iter([]))")
    assert lab.run(own, "model=scripted/echo").failed == 1
    assert "StopIteration" in lab.one("SELECT error FROM episodes")


def test_a_forked_process_obeys_sigterm_and_does_not_keep_the_lock(lab):
    own = lab.task("""
        import multiprocessing

        def fork():
            ended, kept = [multiprocessing.get_context("fork").Process(target=time.sleep, args=[60]) for _ in "ab"]
            ended.start(), kept.start()
            time.sleep(0.3)
            ended.terminate()
            ended.join()
            Path("ended").write_text(str(ended.exitcode))
            kept.join()

        @task
        async def forks(params, episode):
            await episode.step("fork", fork)
    """)
    process, ended = lab.start("run", own, "model=scripted/echo", f"out={lab.out}"), lab.folder / "ended"
    try:
        assert until(lambda: ended.exists() and ended.read_text()) != "0"
        process.kill()
        process.wait()
        assert not has_writer(lab.out)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_calls_made_at_once_keep_within_the_descriptor_limit(lab):
    own = lab.task("""
        @task
        async def wide(params, episode):
            await asyncio.gather(*(episode.agent("a").reply("Hi") for _ in range(50)))
    """)
    with Server(latency=0.1) as server:
        settings = [own, "model=openai/m", "seed=range(4)", "api.rpm=600000", f"out={lab.out}", *server.overrides()]
        lab.command("run", *settings, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    assert lab.sql("SELECT status, count(*) FROM calls GROUP BY ALL") == [("ok", 200)]


def test_a_folder_of_many_runs_opens_under_a_low_soft_descriptor_limit(lab):
    lab.run(lab.talk, "model=scripted/echo")
    for copy in range(15):
        shutil.copytree(lab.out, lab.folder / "all" / str(copy))
    limits = 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    query = ["sql", "all", "SELECT count(*) AS n FROM episodes", "--format", "csv"]
    done = lab.command(*query, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    assert done.output().split() == ["n", "15"]


def test_closed_streams_change_no_exit_code(lab):
    def close_both():
        reading, writing = os.pipe()
        os.dup2(writing, 1)
        os.close(reading)
        os.close(2)

    lab.command("run", lab.talk, "model=scripted/echo", f"out={lab.out}", preexec_fn=close_both)
    assert lab.one("SELECT status FROM episodes") == "ok"


def test_a_command_exits_although_a_step_never_ends(lab):
    own = lab.task("""
        @task
        async def stuck(params, episode):
            await asyncio.wait_for(episode.step("tool", time.sleep, 1000), 0.1)
    """)
    assert "1 failed" in lab.command("run", own, "model=scripted/echo", f"out={lab.out}", code=1).output()


def test_one_signal_ends_a_run_whose_task_blocks_the_loop(lab):
    own = lab.task("""
        from episweep.runtime import driver

        @task
        async def blocks(params, episode):
            await episode.agent("a").reply("Hi")
            driver._OVERDUE = 0
            os.kill(os.getpid(), 15)
            time.sleep(1000)
    """)
    assert (
        "episweep resume"
        in lab.command("run", own, "model=scripted/echo", "grace=0", f"out={lab.out}", code=143).errors()
    )
    assert lab.one("SELECT status FROM calls") == "ok"


def test_a_run_stops_spending_when_its_folder_is_moved(lab):
    own = lab.task(f"""
        @task
        async def moves(params, episode):
            await episode.agent("a").reply("Hi")
            if episode.seed == 0:
                await episode.step("move", os.rename, "{lab.out}", "{lab.out}-moved")
    """)
    with Server(latency=0.05) as server:
        summary = lab.run(own, "model=openai/m", "seed=range(30)", "concurrency=1", *server.overrides())
        assert summary.exit_code == 3 and summary.pending and "moved" in summary.stopped
        assert episweep.resume(f"{lab.out}-moved", "concurrency=30").scored == server.ledger()["billed"] == 30
