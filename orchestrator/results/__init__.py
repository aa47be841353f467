"""This package reads a run: its tables, its status and its tasks."""
