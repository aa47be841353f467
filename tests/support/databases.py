"""Lends DuckDB instances out again, because a new one takes 30 ms and the tests open thousands.

Each connection still has an empty instance to itself. Commands that run in a process of their own are not affected.
"""

import weakref
from contextlib import suppress

import duckdb

_connect = duckdb.connect
_EMPTY = """
    ATTACH ':memory:' AS spare; USE spare; DETACH memory;
    ATTACH ':memory:' AS memory; USE memory; DETACH spare
"""
_SETTINGS = "SELECT current_setting('parquet_metadata_cache'), current_setting('enable_caching_operators')"
_idle = {}


def _new(config):
    # Snapshots name files by their descriptors, so the next one may use a name for other content.
    # On a few rows, a second thread only costs time.
    return _connect(config=config | {"enable_external_file_cache": False, "threads": 1})


def _is_fresh_again(instance):
    """Empty the instance. One that has cached what it read, or has functions for long prompts, is of no further use."""
    with suppress(duckdb.Error):
        instance.execute(_EMPTY)
        return instance.execute(_SETTINGS).fetchall() == [(False, True)]
    return False


def connect(*arguments, config=None, **keywords):
    """Stands in for `duckdb.connect`."""
    config = config or {}
    if arguments or keywords:
        return _connect(*arguments, config=config, **keywords)
    # Each snapshot has a temporary folder under a random name, and any such name will do.
    idle = _idle.setdefault(frozenset(item for item in config.items() if item[0] != "temp_directory"), [])
    instance = _reused(idle) or _new(config)
    connection = instance.cursor()
    weakref.finalize(connection, idle.append, instance)
    return connection


def _reused(idle):
    with suppress(IndexError):
        while not _is_fresh_again(instance := idle.pop()):
            pass
        return instance
    return None
