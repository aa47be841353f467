"""From settings to cells: what a sweep asks for, and the ids of its episodes."""
