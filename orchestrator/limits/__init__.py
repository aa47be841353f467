"""When a call may go: the quota and the budget. Nothing here reads a clock or waits."""
