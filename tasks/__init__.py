"""The built-in studies, one package each, and `numerals` and `replies`, which they share.

A study's `__init__.py` imports nothing. It names what the study brings, as `module:attribute` inside its package:

    TASKS = {"negotiation": "episode:negotiation"}
    COMMANDS = {"train": ("commands:train", "One line for --help.")}  # click commands; optional
"""
