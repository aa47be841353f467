"""A replay skips steps. Where that would leave state stale, no episode is scored on it."""

import pytest

from episweep import session
from episweep.storage import warning_log
from support.lab import TALK
from support.server import Server

CHANGING = """
    import sqlite3, tempfile
    import numpy as np

    class Board:
        __slots__ = ("moves",)
        def move(self):
            self.moves -= 1

    DATABASES = {{}}

    @task
    async def changing(params, episode):
        db, board, grid = [], Board(), np.zeros(3)
        board.moves, DATABASES[episode.id] = -1, []
        sql = sqlite3.connect(":memory:", check_same_thread=False)
        sql.execute("CREATE TABLE t (x)")
        with tempfile.TemporaryDirectory() as folder:
            await episode.step("change", {step})
            for turn in range(2):
                await episode.agent("a").reply(f"Turn {{turn}} of {{episode.seed}}.")
            return {{"changed": {metric}}}
"""


def rescore(lab, **keywords):
    return [ended.error for ended in session.rescore(lab.out, **keywords)[1]]


@pytest.mark.parametrize(
    ("step", "metric", "named"),
    [
        ("lambda: db.append(1)", "len(db)", "`db`"),
        ("db.append, 1", "len(db)", "its list"),
        ("board.move", "board.moves == -2", "its Board"),
        ("np.ndarray.fill, grid, 1", "grid[0]", "its argument 1"),
        ("lambda: sql.execute('INSERT INTO t VALUES (1)') and None", "sql.total_changes", "`sql`"),
        ("lambda: Path(folder, 'f').write_text('x')", "Path(folder, 'f').exists()", "the episode's temporary files"),
        ("lambda: episode.record('notes', x=1)", "1", "the table 'notes'"),
        ("lambda: episode.rng.random()", "episode.rng.random() < 0.8", "`episode`"),
    ],
)
def test_an_episode_that_is_interrupted_after_a_step_changed_its_state_is_not_scored(lab, step, metric, named):
    own = lab.task(CHANGING.format(step=step, metric=metric))
    with Server(credit=1) as server:
        lab.run(own, "model=openai/m", *server.overrides())
        server.configure(credit=None)
        assert lab.resume().failed == 1
        assert lab.one("SELECT error FROM episodes").startswith(f"The step 'change' changed {named}, and a replay")
        assert lab.resume(accept_changes=True).scored == 1
        assert server.ledger()["billed"] == 2
    assert len(rescore(lab)) == 1 and lab.one("SELECT metrics.changed FROM episodes") == 1


def test_the_first_episodes_are_replayed_to_find_what_a_step_changes_out_of_sight(lab):
    own = lab.task(CHANGING.format(step="lambda: DATABASES[episode.id].append(1)", metric="len(DATABASES[episode.id])"))
    with Server(credit=3) as server:
        lab.run(own, "model=openai/m", "seed=range(3)", "concurrency=1", *server.overrides())
        server.configure(credit=None)
        lab.resume()
    assert lab.sql("SELECT cause, metrics.changed FROM episodes ORDER BY seed") == [
        (None, 1),
        ("diverged", None),
        (None, 1),
    ]
    assert "The metric 'changed' was 1.0, and is now 0.0." in lab.command("report", lab.out).output()
    assert len(rescore(lab)) == 2

    lab.task(CHANGING.format(step="lambda: None", metric="1"))
    with Server() as server:
        assert lab.resume(*server.overrides(), accept_changes=True).scored == 3 and rescore(lab) == []


def test_a_step_may_change_what_all_episodes_share(lab):
    own = lab.task("""
        COUNT = []

        @task
        async def sharing(params, episode):
            cache, notes = await episode.shared("cache", dict), ["unchanged"]
            size = await episode.step("look", lambda: COUNT.append(1) or cache.setdefault(episode.seed, len(notes)))
            return {"size": size}
    """)
    assert lab.run(own, "model=scripted/echo", "seed=range(3)").scored == 3
    assert rescore(lab) == [] and warning_log.read(lab.out) == []


def test_rescore_of_unchanged_code_changes_no_metric_unless_that_is_meant(lab):
    own = lab.task("""
        @task
        async def outside(params, episode):
            return {"limit": int(Path(__file__).with_name("limit").read_text()), "Limit": "text", "none": None}
    """)
    (limit := lab.folder / "limit").write_text("1")
    lab.run(own, "model=scripted/echo")
    assert rescore(lab) == []
    limit.write_text("2")
    [error] = rescore(lab)
    assert error.startswith("The metric 'limit' was 1.0, and is now 2.0.")
    assert lab.one("SELECT metrics.limit FROM episodes") == 1
    assert rescore(lab, accept_changes=True) == [] and lab.one("SELECT metrics.limit FROM episodes") == 2


def test_the_report_says_that_a_cell_mixes_an_edit_until_rescore_shows_that_all_agree(lab):
    lab.run(lab.talk, "model=scripted/echo", "seed=range(2)")
    lab.task(TALK.replace("len(text.split())", "len(text)"), "talk.py")
    lab.run(lab.talk, "model=scripted/echo", "seed=range(5)", accept_changes=True)
    said = " ".join(lab.command("report", lab.out).output().split())
    assert (
        "mixes two states of the task 'talk': 2 episodes were scored before an edit was accepted, and 3 after" in said
    )
    assert rescore(lab) == [] and "mixes" not in lab.command("report", lab.out).output()


def test_a_global_object_or_a_librarys_cache_is_no_state_of_the_episode(lab):
    own = lab.task("""
        from collections import Counter
        from ipaddress import ip_network

        LOOKUPS = Counter()

        @task
        async def reading(params, episode):
            network = ip_network("10.0.0.0/8")
            await episode.step("count", LOOKUPS.update, ["word"])
            return {"last": await episode.step("last", lambda: str(network.broadcast_address))}
    """)
    assert lab.run(own, "model=scripted/echo").scored == 1
    assert rescore(lab) == [] and warning_log.read(lab.out) == []


@pytest.mark.parametrize(("step", "scored"), [("None", 2), ("DATABASES[episode.id].append(1)", 1)])
def test_a_metric_that_reads_the_clock_is_not_taken_for_stale_state_and_hides_none(lab, step, scored):
    metrics = "time.perf_counter(), 'size': len(DATABASES[episode.id])"
    own = lab.task(CHANGING.format(step=f"lambda: {step}", metric=metrics))
    with Server(credit=3) as server:
        lab.run(own, "model=openai/m", "seed=range(2)", "concurrency=1", *server.overrides())
        server.configure(credit=None)
        assert lab.resume().scored == scored
    assert "The metric 'changed' differs in every replay" in str(warning_log.read(lab.out))
