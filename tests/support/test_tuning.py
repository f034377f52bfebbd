import os
import platform
import subprocess
import sys

import pytest

from sio.support.tuning import limit_spinning

LAYERS = """
import resource
from sio.support.tuning import keep_freed_memory

def layer():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * 2**24 for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
print(layer(), layer())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc")
@pytest.mark.parametrize(("variables", "kept"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "0"}, False)])
def test_freed_activations_are_used_again_unless_the_user_says_otherwise(variables, kept):
    untuned = {
        name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))
    }
    first, second = map(
        int, subprocess.check_output([sys.executable, "-c", LAYERS], env=untuned | variables).split()
    )
    assert (second < first / 10) == kept


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_threads_spin_briefly_unless_the_user_has_chosen(chosen, spins, monkeypatch):
    monkeypatch.setattr(os, "environ", chosen.copy())
    limit_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
