"""Commands read `.env` from the working folder."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from episweep import ConfigError
from episweep.cli import main
from support.server import Server

KEY = "sk-kept-in-the-dotenv-0123456789"
LINES = f'MY_KEY="{KEY}"\r\n# A comment\r\nexport OTHER=2\r\n'


@pytest.fixture
def run(lab, monkeypatch):
    """Run a sweep that needs the key, and forget the variables afterwards."""
    monkeypatch.chdir(lab.folder)
    for name in ("MY_KEY", "OTHER"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    with Server(key=KEY) as server:
        settings = [lab.talk, "model=openai/m", *server.overrides(), "api.key_env=MY_KEY", f"out={lab.out}"]
        yield lambda: CliRunner().invoke(main, ["run", *settings])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_is_found_however_windows_saved_it_and_is_stored_nowhere(lab, run, encoding):
    (lab.folder / ".env").write_bytes(LINES.encode(encoding))
    done = run()
    stored = b"".join(file.read_bytes() for file in lab.out.rglob("*") if file.is_file())
    assert done.exit_code == 0 and KEY not in done.output and KEY.encode() not in stored


def test_a_variable_that_is_set_wins(lab, run, monkeypatch):
    (lab.folder / ".env").write_text("MY_KEY=stale\nOTHER=2")
    monkeypatch.setenv("MY_KEY", KEY)
    assert run().exit_code == 0 and os.environ["OTHER"] == "2"


@pytest.mark.parametrize("content", [LINES.encode() + b"# caf\xe9", LINES.encode("utf-16-le")])
def test_a_file_that_cannot_be_read_is_never_quoted(lab, run, content):
    (lab.folder / ".env").write_bytes(content)
    done = run()
    assert done.exit_code == 2 and "MY_KEY is not set" in done.output and KEY not in done.output.replace("\0", "")


def test_neither_a_parent_folder_nor_python_reads_it(lab, run, monkeypatch):
    (lab.folder / ".env").write_text(LINES)
    with pytest.raises(ConfigError, match="MY_KEY is not set"):
        lab.run(lab.talk, "model=openai/m", "api.base_url=http://127.0.0.1:1", "api.key_env=MY_KEY")
    (lab.folder / "inner" / ".env").mkdir(parents=True)
    monkeypatch.chdir("inner")
    assert "MY_KEY is not set" in run().output


def test_help_does_not_load_the_library():
    script = "import sys, episweep.cli as c; c.main(['--help'], standalone_mode=False); print('dotenv' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("False\n")
