"""What a later command takes from the `api` settings of earlier ones."""

import pytest

from episweep.results.status import status
from support.server import Server
from support.sweeps import Sweep

CHEAP = ("api.price.input=0.001", "api.price.output=0.001")
RATE = "SELECT rates->>'$.standard[0].input' FROM prices WHERE model = '{}' ORDER BY since DESC LIMIT 1"


@pytest.fixture
def hosted(monkeypatch):
    """Stands in for the provider's own address."""
    with Server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-test")
        yield server


def test_a_new_model_never_takes_the_price_of_another(lab, hosted):
    lab.run(lab.talk, "model=openai/gpt-4o-mini", *CHEAP)
    lab.run(lab.talk, "model=openai/gpt-4o-mini,openai/gpt-4o", "seed=1")
    assert [float(lab.one(RATE.format(f"openai/{name}"))) for name in ("gpt-4o-mini", "gpt-4o")] == [0.001, 2.5]


def test_a_model_that_returns_to_its_provider_leaves_the_servers_price_behind(lab, hosted):
    with Server() as local:
        lab.run(lab.talk, "model=openai/gpt-4o", f"api.base_url={local.url}", *CHEAP)
    lab.run(lab.talk, "model=openai/gpt-4o", "seed=1", "api.base_url=null")
    assert float(lab.one(RATE.format("openai/gpt-4o"))) == 2.5 and hosted.ledger()["billed"] == 4


def test_a_server_that_moves_keeps_its_price_and_says_so(lab, capsys):
    with Server() as first, Server() as second:
        lab.run(lab.talk, "model=openai/m", f"api.base_url={first.url}", *CHEAP)
        lab.run(lab.talk, "model=openai/m", f"api.base_url={second.url}", "seed=1")
    assert float(lab.one(RATE.format("openai/m"))) == 0.001 and "keeps its stated price" in capsys.readouterr().err


def test_a_new_model_on_the_stored_server_keeps_the_quota_and_is_warned_unless_the_server_is_named(lab, capsys):
    with Server() as server:
        lab.run(lab.talk, "model=openai/a", address := f"api.base_url={server.url}", "api.rpm=9000")
        lab.run(lab.talk, "model=openai/b", address)
        assert "this run's server" not in capsys.readouterr().err
        lab.run(lab.talk, "model=openai/c")
    assert "openai/c goes to this run's server" in capsys.readouterr().err
    assert lab.sql("SELECT DISTINCT rpm FROM prices") == [(9000,)]


def test_a_finished_sweep_says_that_nothing_was_played_at_another_server(lab, capsys):
    with Server() as first, Server() as second:
        for server, is_said in [(first, False), (second, True), (second, True), (first, False)]:
            lab.run(lab.talk, "model=openai/m", f"api.base_url={server.url}")
            assert (f"Nothing was played at {second.url}" in capsys.readouterr().err) == is_said
    assert f"finished at {first.url}" in str(status(lab.out)["warnings"])


def test_cells_that_go_on_at_another_server_are_warned_of_and_new_cells_are_not(lab):
    with Server(credit=6) as first, Server() as second:
        lab.run(lab.talk, "model=openai/m", f"api.base_url={first.url}", "seed=range(3)")
        lab.run(lab.talk, "model=openai/m", f"api.base_url={second.url}", "task.turns=2")
        assert "server" not in str(status(lab.out)["warnings"])
        lab.resume()
    assert "mix two servers" in str(status(lab.out)["warnings"])


def test_an_address_from_the_environment_counts_too(lab, hosted, monkeypatch, capsys):
    lab.run(lab.talk, "model=openai/m")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert lab.resume().scored == 1 and "Nothing was played at" in capsys.readouterr().err


def test_a_model_with_its_own_server_gets_no_key_of_the_shared_one(lab):
    shared = ["api.base_url=http://127.0.0.1:1", "api.key_env=A_KEY", "api.header_env.api-key=B_KEY"]
    api = Sweep(lab.talk, "model=openai/m", *shared, "models.openai/m.api.base_url=http://127.0.0.1:2").project.api
    assert (api("openai/m").key_env, api("openai/m").header_env) == (None, {})
