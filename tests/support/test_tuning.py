import os

import pytest

from sio.support.tuning import limit_spinning


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_threads_spin_briefly_unless_the_user_has_chosen(chosen, spins, monkeypatch):
    monkeypatch.setattr(os, "environ", chosen.copy())
    limit_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
