"""This module lets `python -m episweep` run the command."""

from episweep.cli import program

program()
