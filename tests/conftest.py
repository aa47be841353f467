import gc
import os
import shutil
import ssl
from importlib.util import find_spec
from pathlib import Path

import duckdb
import pytest
from hypothesis import settings

from support import databases
from support.lab import Lab
from support.reading import quiz, quiz_and_ledger, study  # noqa: F401
from support.real_model import serve_real_model

# Tests run side by side, and the threads of torch and numpy spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
duckdb.connect = databases.connect
# Only a power cut could tell the difference. A bad descriptor still raises, and commands still wait for the disk.
os.fsync = os.fstat

# Importing LiteLLM and the makers' SDKs takes ten seconds, so the tests that need them share a process.
SDK_TESTS = ("/providers/", "/endpoint/", "/test_server_sdks.py", "/test_fast_server.py", "gateway", "litellm")
# These share the runs of `support.reading`.
READING_TESTS = ("/orchestrator/reports/", "/orchestrator/viewer/")
# How long the core waits is tested in the simulation. A quick test's `lab.run` need not sit through it.
NO_WAITS = {
    "retries._FIRST_BACKOFF": 0.002,
    "quota._FIRST_PAUSE": 0.002,
    "pace._FIRST_RATE": 1000.0,
    "batches._QUIET": 0.03,
    "forbidden._QUIET": 0.05,
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from searching the imported modules over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, tests that share imports or a module's fixtures run in one process."""
    for item in items:
        group = item.nodeid.partition("::")[0]
        if any(part in item.nodeid for part in SDK_TESTS):
            group = "sdks"
        elif any(part in item.nodeid for part in READING_TESTS):
            group = "reading"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and not find_spec("ray"):
        pytest.skip("needs Ray, which has no wheel for Python 3.15 or Intel Macs")
    if item.get_closest_marker("sandbox") and not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap (apt install bubblewrap)")


@pytest.fixture(scope="session")
def cases():
    """The folder of outside data beside the project. Conformance tests skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("no outside data in ../shared/cases")
    return folder


@pytest.fixture
def lab(tmp_path, request, monkeypatch):
    starts_afresh = any(map(request.node.get_closest_marker, ["slow", "ray"]))
    for name, value in () if starts_afresh else NO_WAITS.items():
        monkeypatch.setattr(f"episweep.core.{name}", value)
    with Lab(tmp_path, forks=not starts_afresh) as lab:
        yield lab


@pytest.fixture
def no_certificates(monkeypatch):
    """For tests over plain HTTP. Each of the makers' clients would read all root certificates, some several times."""
    monkeypatch.setattr(ssl, "create_default_context", lambda *_, **__: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """The overrides for a real model, which `transformers serve` runs on loopback."""
    with serve_real_model(tmp_path_factory.mktemp("model") / "server.log") as overrides:
        yield overrides
