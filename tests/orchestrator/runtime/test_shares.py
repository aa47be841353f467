"""Real processes that divide a quota. The division itself is tested in the simulation."""

import os
import signal
import time
import uuid

import msgspec
import pytest

from episweep import ConfigError
from episweep.core.shares import ShareNote
from episweep.runtime.shares import StampedNote
from support.lab import until
from support.server import Server


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("episweep.runtime.shares._ROOT", tmp_path)
    return tmp_path / f"episweep-shares-{os.getuid()}"


def replies_a_second(server, seconds):
    before, began = server.ledger()["billed"], time.monotonic()
    time.sleep(seconds)
    return (server.ledger()["billed"] - before) / (time.monotonic() - began)


@pytest.mark.slow
def test_two_runs_divide_a_quota_and_a_frozen_or_killed_one_gives_up_its_part(lab):
    with Server(rpm=1200, latency=0.1) as server:
        settings = "run", lab.talk, *server.overrides(), "seed=range(5000)", f"api.share=test-{uuid.uuid4().hex}"
        first, second = (lab.start(*settings, f"model={name}", f"out={lab.folder / name}") for name in "ab")
        until(lambda: len({request.name for request in server.requests()}) == 2)
        time.sleep(2)
        assert replies_a_second(server, 5) > 18
        assert 0.4 < sum(request.name == "a" for request in server.requests()[-80:]) / 80 < 0.6
        assert "which 2 runs share" in lab.command("status", lab.folder / "a").output()

        second.send_signal(signal.SIGSTOP)
        time.sleep(4)
        assert replies_a_second(server, 3) > 17
        second.send_signal(signal.SIGCONT)
        until(lambda: [request.name for request in server.requests()[-20:]].count("b") >= 8, 10)

        first.kill()
        time.sleep(4)
        assert replies_a_second(server, 3) > 17
        assert server.ledger()["rate_limited"] < 0.01 * server.ledger()["requests"]
        second.terminate()
        assert second.wait(60) == 143


def test_a_run_ignores_dead_and_damaged_notes_and_removes_its_own(lab, folder):
    folder.mkdir(0o700)
    greedy = ShareNote([1.0] * 5, [1e9] * 5, [1.0] * 5)
    notes = {
        "main@dead": StampedNote(time.monotonic() - 5, greedy),
        "main@before-a-reboot": StampedNote(time.monotonic() + 1e6, greedy),
        "main@short": StampedNote(time.monotonic(), ShareNote([], [], [])),
        "main@old": "cut off",
        "main-2@alive": StampedNote(time.monotonic(), greedy),
    }
    for name, note in notes.items():
        (folder / f"{name}.json").write_bytes(msgspec.json.encode(note))
    os.utime(folder / "main@old.json", (0, 0))
    with Server() as server:
        assert lab.run(lab.talk, "model=m", *server.overrides(), "api.share=main", "api.rpm=60000").scored == 1
    assert {path.stem for path in folder.iterdir()} == notes.keys() - {"main@old"}


def test_a_folder_that_others_can_write_to_is_refused_before_any_call(lab, folder):
    folder.mkdir()
    folder.chmod(0o777)
    with Server() as server, pytest.raises(ConfigError, match=r"only you can write to.*api.share=null"):
        lab.run(lab.talk, "model=m", *server.overrides(), "api.share=main")
    assert server.ledger()["requests"] == 0


def test_models_under_one_name_are_said_to_draw_on_one_quota(lab, folder, capsys):
    with Server() as server:
        assert lab.run(lab.talk, "model=a,b,scripted/echo", *server.overrides(), "api.share=main").scored == 3
    assert "a, b draw on one quota, api.share=main." in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../up", "a*", "''", "x" * 65])
def test_a_name_that_could_not_name_a_file_is_refused(lab, name):
    with pytest.raises(ConfigError, match="share is a name of up to 64"):
        lab.run(lab.talk, "model=scripted/echo", f"api.share={name}")
