"""Tunes how the process gets its memory, for the large buffers that requests and compaction use for a moment."""

import ctypes
import os
import platform

# The parameters of glibc's `mallopt`, and the largest values to which it would raise them by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = (-1, 64 << 20), (-3, 32 << 20)


def keep_freed_memory() -> None:
    """Let glibc use a freed buffer again. One that went back to the kernel costs a fault for each of its pages."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in _TRIM_THRESHOLD, _MMAP_THRESHOLD:
            ctypes.CDLL(None).mallopt(*parameter)


def share_heap_with_arrow() -> None:
    """Arrow's own allocator holds some 40 MB more at its peak. Call this before Arrow is imported."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
