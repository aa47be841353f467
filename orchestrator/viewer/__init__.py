"""The read-only web view of a run."""
