"""Keeps glibc from handing a layer's activations back to the system, only to fault them in for the next."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's numbers for them
_THE_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    """It holds for the whole process, so it is for the command, and not for a library's caller."""
    if platform.libc_ver()[0] == "glibc" and os.environ.keys().isdisjoint(_THE_USERS_OWN):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)  # the most that glibc would raise it to by itself
        mallopt(_TRIM_THRESHOLD, 2**28)
