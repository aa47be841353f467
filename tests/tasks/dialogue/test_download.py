import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from episweep.cli import main
from episweep.tasks.dialogue.cases import example_file
from episweep.tasks.dialogue.domain import built_in

NAMES = ["esc-test.txt", "esc-train.txt", "esc-valid.txt"]
CONTENT = example_file(built_in("support")).read_bytes()


@pytest.fixture
def mirror(tmp_path):
    (served := tmp_path / "served").mkdir()
    for name in NAMES:
        (served / name).write_bytes(CONTENT)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        arguments = ["fetch-dialogues", "support", "--to", str(tmp_path / "data")]
        arguments += ["--from", f"http://127.0.0.1:{server.server_port}"]
        yield served, tmp_path / "data", lambda *more, input=None: CliRunner().invoke(main, [*arguments, *more], input)
        server.shutdown()


def test_the_licence_is_shown_and_nothing_is_fetched_until_it_is_accepted(mirror):
    _, data, fetch = mirror
    declined = fetch(input="n\n")
    assert "CC BY-NC 4.0" in declined.stderr
    assert declined.exit_code != 0
    assert not data.exists()
    assert fetch(input="y\n").exit_code == 0
    assert {file.name: file.read_bytes() for file in data.iterdir()} == dict.fromkeys(NAMES, CONTENT)


def test_a_failed_download_leaves_no_file_and_a_second_try_fetches_only_the_rest(mirror):
    served, data, fetch = mirror
    (served / "esc-valid.txt").write_text("<html>Please log in</html>")
    failed = fetch("--yes")
    assert (failed.exit_code, [file.name for file in data.iterdir()]) == (3, ["esc-train.txt"])
    (served / "esc-valid.txt").write_bytes(CONTENT)
    (served / "esc-train.txt").unlink()
    assert fetch("--yes").exit_code == 0
    assert sorted(file.name for file in data.iterdir()) == NAMES
