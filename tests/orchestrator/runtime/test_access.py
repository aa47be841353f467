"""Keys, gateways, certificates and packages, as organisations really have them."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from episweep import ConfigError
from episweep.providers.endpoints import endpoint
from support.server import Canned, Server
from support.server_client import ask

FORBIDDEN = Canned.error(403, "permission_error", "Blocked.")
ONE = """
    @task
    async def one(params, episode):
        await episode.agent("a").reply(f"Seed {episode.seed}.")
"""


@pytest.mark.parametrize("settings", [[], ["api.batch=true"]])
def test_a_prompt_that_is_always_forbidden_fails_its_episode_alone_on_every_resume(lab, settings):
    with Server(replies=lambda body: FORBIDDEN if "Seed 0." in str(body) else None) as server:
        first = lab.run(lab.task(ONE), "model=m", "seed=range(4)", *settings, *server.overrides())
        for summary in (first, lab.resume()):
            assert (summary.scored, summary.failed, summary.exit_code) == (3, 1, 1)
    assert lab.one("SELECT cause, error FROM episodes WHERE seed = 0") == ("forbidden", "HTTP 403: Blocked.")


def test_a_key_that_is_always_forbidden_stops_the_model(lab):
    with Server(replies=lambda _: FORBIDDEN) as server:
        summary = lab.run(lab.task(ONE), "model=m", "seed=range(3)", *server.overrides())
    assert (summary.pending, summary.exit_code) == (3, 3)
    assert "does not accept the key" in summary.stopped


@pytest.mark.parametrize("route", [["model=m"], ["model=anthropic/m"], ["model=m", "api.transport=litellm"]])
def test_a_gateway_gets_its_own_key_header_and_its_query(lab, monkeypatch, route):
    monkeypatch.setenv("GATEWAY_KEY", secret := "gw-0123456789")
    with Server(key=secret, replies=lambda _: f"You sent {secret}.") as server:
        gateway = f"api.base_url='{server.url}?api-version=2026-01-01'", "api.header_env.api-key=GATEWAY_KEY"
        assert lab.run(lab.talk, *route, *gateway).scored == 1
    assert {request.path.partition("?")[2] for request in server.requests()} == {"api-version=2026-01-01"}
    assert lab.one("SELECT DISTINCT reply FROM calls") == "You sent [key]."
    assert not [path for path in lab.out.rglob("*.json") if secret in path.read_text()]


def test_a_header_whose_variable_is_unset_or_a_key_in_its_place_is_refused(lab):
    address = "model=m", "api.base_url=http://127.0.0.1:1/v1"
    with pytest.raises(ConfigError, match="UNSET_KEY is not set"):
        lab.run(lab.talk, *address, "api.header_env.api-key=UNSET_KEY")
    with pytest.raises(ConfigError, match="header_env") as raised:
        lab.run(lab.talk, *address, "api.header_env.api-key=sk-hunter2")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("model", ["openai/m", "openai/responses/m"])
def test_openais_organisation_and_project_are_sent(monkeypatch, model):
    with Server() as server:
        for name, value in {"BASE_URL": server.url, "API_KEY": "k", "ORG_ID": "org-1", "PROJECT_ID": "p-1"}.items():
            monkeypatch.setenv(f"OPENAI_{name}", value)
        ask(None, model)
    assert {"openai-organization": "org-1", "openai-project": "p-1"}.items() <= server.requests()[0].headers.items()


def test_a_certificate_is_trusted_only_through_requests_ca_bundle(tmp_path, monkeypatch):
    certificate, key = tmp_path / "own.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Teapot(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(418)

    with HTTPServer(("127.0.0.1", 0), Teapot) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}/v1"
        assert ask(url).cause == "unreachable"
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert ask(url).http_status == 418
        server.shutdown()


def test_vertex_names_its_package_and_hands_its_credentials_to_workers(lab, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "account.json")
    assert endpoint("vertex_ai/gemini-3.8-flash").environment["GOOGLE_APPLICATION_CREDENTIALS"] == "account.json"
    monkeypatch.setattr("episweep.providers.endpoints.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match="pip install google-auth"):
        lab.run(lab.talk, "model=vertex_ai/gemini-3.8-flash", "api.base_url=http://127.0.0.1:1/v1")


def test_one_forbidden_prompt_under_a_tight_budget_fails_its_episode_and_the_run_ends(lab):
    own = lab.task("""
        @task
        async def two(params, episode):
            await episode.agent("a").reply("Hello")
            await episode.agent("a").reply(f"Seed {episode.seed}")
    """)
    forbidden = Canned(403, "Blocked")
    with Server(prices="table", replies=lambda body: forbidden if "Seed 0" in str(body) else None) as server:
        model = ["model=anthropic/claude-sonnet-5-5", "sampling.max_tokens=16000"]
        summary = lab.run(own, *model, "seed=range(10)", "budget.usd=0.5", *server.overrides())
    assert (summary.scored, summary.failed) == (9, 1)
