"""The values of `steps.kind` and `steps.status`. They are stored, so they never change."""

STEP = "step"
TOOL = "tool"  # runs again in a replay
ONCE = "once"  # a tool that does not
SANDBOX = "sandbox"
SLEEP = "sleep"  # ended while another branch was waiting too
TIMEOUT = "timeout"
CALL = "call"  # the task gave up on a call, or took up a reply that it had had no use for
REWIND = "rewind"  # its result lists the keys of earlier rows that the episode's course no longer holds
CHECK = "check"  # the episode was replayed when it ended, and that went otherwise

OK, ERROR, CANCELLED = "ok", "error", "cancelled"
