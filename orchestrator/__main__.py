from episweep.cli import program

program()
