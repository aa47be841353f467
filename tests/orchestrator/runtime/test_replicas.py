"""A user's own servers, through real sockets. The rules themselves are tested in the simulation."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from episweep import ConfigError
from episweep.providers.endpoints import endpoint, is_self_hosted
from support.lab import until
from support.server import Server

SPLIT_AGENTS = """
SELECT count(*) FROM (SELECT 1 FROM calls GROUP BY episode_id, agent HAVING min(base_url) < max(base_url))
"""
# It plays until the test lets it end, so that nothing depends on the machine's speed.
UNTIL_TOLD = """
@dataclass(frozen=True)
class Params:
    pass

@task
async def until_told(params: Params, episode: Episode):
    while not await episode.step("look", Path(__file__).with_name("enough").exists):
        await episode.agent(f"agent{episode.rng.random()}").reply("Hello.")
    return {"done": True}
"""


def both(first, second):
    return "model=m", f"api.base_url=[{first.url},{second.url}]"


@pytest.mark.parametrize("transport", ["native", "litellm"])
def test_agents_stay_on_one_replica_and_each_row_names_the_server_that_billed_it(lab, transport):
    with Server(latency=0.01) as first, Server(latency=0.01) as second:
        assert lab.run(lab.talk, *both(first, second), "seed=range(20)", f"api.transport={transport}").scored == 20
    billed = {server.url: server.ledger()["billed"] for server in (first, second)}
    assert dict(lab.sql("SELECT base_url, count(*) FROM calls GROUP BY ALL")) == billed
    assert min(billed.values()) >= 20 and lab.one(SPLIT_AGENTS) == 0


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])])
def test_a_replica_that_is_shut_down_is_dropped_and_taken_back_after_its_restart(lab, engine):
    settings = lab.task(UNTIL_TOLD), "seed=range(4)", "max_calls=100000", f"engine={engine}", f"out={lab.out}"
    with Server(latency=0.01) as first:
        with Server(latency=0.01) as second:
            process = lab.start("run", *settings, *both(first, second))
            second.wait_for("billed", 5)
        until(lambda: f"The replica {second.url} of m is dropped" in process.errors())
        with Server(port=second.port, latency=0.01) as again:
            again.wait_for("billed", 5)
            (lab.folder / "enough").touch()
            assert process.wait(60) == 0
    assert f"The replica {second.url} of m answers again." in process.errors()
    assert lab.one("SELECT DISTINCT base_url FROM calls WHERE request_key = 'probe'") == second.url
    assert "is dropped" in lab.command("status", lab.out).output()


def test_a_probe_of_a_replica_that_hangs_does_not_hold_up_the_run(lab, monkeypatch):
    monkeypatch.setattr("episweep.core.admission._REPLICA_PROBE_SECONDS", 0.05)
    with Server(latency=0.01) as first, Server(faults=1, fault_kinds=("500",)) as second, ThreadPoolExecutor() as pool:
        run = pool.submit(lab.run, lab.task(UNTIL_TOLD), "seed=range(4)", "max_calls=100000", *both(first, second))
        try:
            until(lambda: any("Say OK" in str(request.body) for request in second.requests()), 30)
            second.configure(faults=0, latency=600)
            second.wait_for("billed", 1)
        finally:
            (lab.folder / "enough").touch()
        assert run.result(30).scored == 4
    assert lab.one("SELECT DISTINCT request_key FROM calls WHERE cause = 'timeout'") == "probe"


def test_replicas_can_be_added_and_removed_without_a_warning_of_another_server(lab, capsys):
    with Server() as first, Server() as second, Server() as third:
        lab.run(lab.talk, "model=m", *first.overrides())
        lab.run(lab.talk, *both(second, first), "seed=range(6)")
        lab.run(lab.talk, "model=m", "seed=range(12)")
        assert "Warning" not in capsys.readouterr().err and second.ledger()["billed"] > 12
        lab.run(lab.talk, "model=m", f"api.base_url=[{third.url}]", "seed=range(13)")
    assert "mix two servers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["api.base_url=[]"], "empty list"),
        (["api.base_url=[http://127.0.0.1:1,http://127.0.0.1:1/v1/]"], "twice"),
        (["api.base_url=[http://127.0.0.1:1,127.0.0.1:2]"], "must look like"),
        (["api.base_url=[http://127.0.0.1:1,http://me:secret@127.0.0.1:2]"], "key_env"),
        (["api.base_url=http://127.0.0.1:1,http://127.0.0.1:2"], r"\[URL,URL\]"),
        (["api.base_url='http://127.0.0.1:1/v1,http://127.0.0.1:2/v1'"], r"\[URL,URL\]"),
        (["api.base_url='http://127.0.0.1:1,http://127.0.0.1:2'"], r"\[URL,URL\]"),
        (["api.base_url=[http://127.0.0.1:1,http://127.0.0.1:2]", "api.batch=true"], "single base_url"),
    ],
)
def test_a_bad_list_of_replicas_is_refused_with_its_remedy(lab, settings, words):
    with pytest.raises(ConfigError, match=words) as raised:
        lab.run(lab.talk, "model=m", *settings)
    assert "secret" not in str(raised.value)


@pytest.mark.slow
def test_a_server_with_one_slot_gets_no_timeout_without_any_setting(lab):
    with Server(slots=1, latency=0.1) as server:
        assert lab.run(
            lab.talk, "model=m", *server.overrides(), "api.timeout=3", "seed=range(50)", "task.turns=2"
        ).scored
    assert lab.sql("SELECT status, count(*) FROM calls GROUP BY ALL") == [("ok", 100)]
    assert 1 < server.ledger()["peak_in_flight"] < 16


@pytest.mark.parametrize(
    ("model", "url", "expected"),
    [
        ("my-model", "http://gpu-7:8000/v1", True),
        ("my-model", "https://10.0.0.7/v1", True),
        ("ollama/qwen3", None, True),
        ("hosted_vllm/m", "https://pod.example/v1", True),
        ("my-model", "https://api.example/v1", False),
        ("openai/gpt-4o", None, False),
        ("openai/gpt-4o", "http://localhost:4000", False),
        ("litellm_proxy/m", "http://localhost:4000", False),
        ("anthropic/m", "http://localhost:4000", False),
    ],
)
def test_only_a_server_that_seems_to_be_the_users_own_is_approached_with_care(model, url, expected):
    assert is_self_hosted(endpoint(model, base_url=url)) is expected
