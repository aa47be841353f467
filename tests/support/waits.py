"""Shortens the waits between attempts. The simulation tests how long they are, so no quick test sits through them."""

SHORT_WAITS = {
    "episweep.core.retries._FIRST_BACKOFF": 0.002,
    "episweep.core.retries._LONGEST_BACKOFF": 0.02,
    "episweep.core.quota._FIRST_PAUSE": 0.002,
    "episweep.core.quota._LONGEST_PAUSE": 0.02,
    "episweep.core.pace._FIRST_RATE": 1000.0,
    "episweep.core.batches._QUIET": 0.03,
    "episweep.core.forbidden._QUIET": 0.05,
    "episweep.runtime.control._POLL_EVERY": 0.05,
    "episweep.runtime.provider_batches._SLOWEST_POLL": 0.02,
}
