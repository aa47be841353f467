"""The values of `steps.kind` and `steps.status`. They are stored, so they never change."""

STEP = "step"
TOOL = "tool"  # runs again in a replay
ONCE = "once"  # a tool that does not
SANDBOX = "sandbox"
SLEEP = "sleep"  # ended while another branch was waiting too
THREAD = "thread"  # work in `asyncio.to_thread` that did so
TIMEOUT = "timeout"
CALL = "call"  # the task gave up on a call, or took up a reply that it had had no use for
REWIND = "rewind"  # takes earlier rows out of the episode's course; see `replay.rewind_row`
CHECK = "check"  # the episode was replayed when it ended, and that went otherwise

OK, ERROR, CANCELLED = "ok", "error", "cancelled"
