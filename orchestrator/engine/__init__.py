"""The coordinator, which alone decides what is sent and writes it down, and the two ways to host workers."""
