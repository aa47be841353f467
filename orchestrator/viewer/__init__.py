"""This package serves a read-only web view of a run."""
