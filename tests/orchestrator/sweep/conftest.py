from pathlib import Path

import pytest

from support.sweeps import KINDS


@pytest.fixture
def write(lab, monkeypatch):
    """Work in a folder that holds `kinds.py` and `talk.py`, and write further files into it."""
    monkeypatch.chdir(lab.folder)
    lab.task(KINDS, "kinds.py")

    def write(name, content):
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write
