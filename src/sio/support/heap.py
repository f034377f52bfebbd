"""This module tunes glibc's allocator for running a model on a CPU.

By default glibc hands a layer's freed activations back to the system, and then faults the same pages in again
for the next layer.
"""

import ctypes
import os
import platform

# The parameter numbers of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MMAP_THRESHOLD_BYTES = 32 * 2**20  # the most that glibc would raise it to by itself
_TRIM_THRESHOLD_BYTES = 256 * 2**20
_ALLOCATOR_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, unless the user has tuned the allocator.

    This affects the whole process, so the command line calls it and the Python functions do not.
    """
    library, _ = platform.libc_ver()
    if library == "glibc" and os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
