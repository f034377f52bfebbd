"""This module tunes the allocator and the threads of a process that runs a model on a CPU.

Both affect the whole process, so the command line calls these functions and the Python interface does not.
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
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
"""The first is for GNU's OpenMP, and counts loops. The second is for LLVM's and Intel's, in milliseconds."""


def limit_spinning() -> None:
    """Makes an idle OpenMP thread spin briefly and then sleep, unless the user has chosen a policy.

    A thread that spins for long holds the core that its partner needs, if the cores are shared. One that
    sleeps at once must be woken for every small operation. This has no effect once torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _BRIEF_SPIN.items():
            os.environ.setdefault(name, value)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, unless the user has tuned the allocator.

    By default it hands a layer's freed activations back to the system, and then faults the same pages in
    again for the next layer.
    """
    library, _ = platform.libc_ver()
    if library == "glibc" and os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
