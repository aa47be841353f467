"""Runs a task's commands under bubblewrap, and records what they do to its files.

Between commands a folder is only a mapping in the worker's memory. Each command gets a new sandbox with a copy of it,
and hands back the changes. So a command counts whole or not at all, and nothing is left on the machine's disk.
"""
