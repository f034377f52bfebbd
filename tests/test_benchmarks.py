"""A race is fair only if both sides do the same work. Nothing is timed here."""

from dataclasses import replace

import pytest

from benchmarks.__main__ import races
from benchmarks.sizes import SIZES, save_random_model


@pytest.fixture(scope="module")
def size(tmp_path_factory):
    return replace(SIZES["tiny"], model=save_random_model(SIZES["tiny"], tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("name", ["iteration", "scoring", "sampling", "objective-16"])
def test_a_peer_gives_what_sio_gives(size, name):
    ours, *others = (contender(size).run() for contender in races(size)[name].values())
    assert len(ours) > 1 and all(ours)
    assert others and all(theirs == pytest.approx(ours, rel=1e-4) for theirs in others)
