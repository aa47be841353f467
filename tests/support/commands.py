"""Runs a command in this process, which is quicker than `Lab.command`."""

from click.testing import CliRunner

from episweep.cli import main


def command(*words, code=0):
    """Check its exit code, and give all that it printed."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output
