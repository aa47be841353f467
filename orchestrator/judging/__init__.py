"""Asks a model questions about a run's stored transcripts. Each judgment is an episode, played by the usual engine."""
