"""Decides what a run does next. It reads no clock and touches no file or socket, so a simulation can drive it."""
