import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from support.lab import Lab
from support.real_model import serve_real_model

# Tests run side by side, and the threads of torch and numpy spin while they wait for a core.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and not find_spec("ray"):
        pytest.skip("needs Ray, which has no wheel for Python 3.15 or Intel Macs")


@pytest.fixture(scope="session")
def cases():
    """The folder of outside data beside the project. Conformance tests skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("no outside data in ../shared/cases")
    return folder


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """The overrides for a real model, which `transformers serve` runs on loopback."""
    with serve_real_model(tmp_path_factory.mktemp("model") / "server.log") as overrides:
        yield overrides
