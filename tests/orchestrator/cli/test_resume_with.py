from click.testing import CliRunner

import episweep
from episweep.cli import main
from support.server import Server


def test_resume_runs_a_studys_command_and_then_finishes_the_other_sweeps(lab):
    with Server(credit=2) as server:
        assert lab.run(lab.talk, "model=openai/m", *server.overrides()).pending == 1
        command = ["run", lab.talk, "model=scripted/echo"]
        episweep.Session(*command[1:], resume_with=command, out=lab.out).close()
        server.configure(credit=None)
        assert CliRunner().invoke(main, ["resume", str(lab.out)]).exit_code == 0
    assert lab.sql("SELECT model, scored FROM cells ORDER BY ALL") == [("openai/m", 1), ("scripted/echo", 1)]


def test_a_command_that_was_stored_when_backslashes_were_sent_finds_its_cells_again(lab):
    command = ["run", lab.talk, "model=scripted/echo", r'sampling.stop=["\n\n"]']
    with episweep.Session(*command[1:3], {"sampling.stop": [r"\n\n"]}, resume_with=command, out=lab.out) as session:
        session.sweep()
    assert CliRunner().invoke(main, ["resume", str(lab.out)]).exit_code == 0
    assert lab.one("SELECT count(*) FROM episodes") == 1
