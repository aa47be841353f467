"""Plays episodes, in the driver or as a Ray actor. A worker writes nothing, and sends only what it is told to."""
