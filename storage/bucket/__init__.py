"""Runs in an object store.

A command works in a local mirror of the run. The truth is a log of numbered objects in the bucket, each of which can
be created only once. That orders all changes, and keeps out a second writer.
"""
