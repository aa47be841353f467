"""This package makes a run of forks: episodes that repeat a parent up to one of its calls, and then play on."""
