"""Batch sizes fit a GPU's free memory."""

import pytest
from transformers import Qwen3Config

from benchmarks.sizes import QWEN3_4B
from sio.data.task import Task
from sio.model.footprint import Footprint, _without_weights
from sio.model.settings import MemoryConfig
from sio.training.resolve import resolve

GB = 2**30


@pytest.fixture(scope="module")
def qwen():
    return Footprint.of(_without_weights(Qwen3Config(**QWEN3_4B)), 2)


def test_batches_grow_with_free_memory_and_fit_in_it(qwen):
    assert qwen.kv_cache_per_token == 147_456  # 36 layers of 8 heads of 128, keys and values, in 2 bytes
    sizes = [qwen.fit(MemoryConfig(), free * GB, training=True) for free in (24, 80, 140)]
    assert [(size.batch_tokens, size.sampling_rows) for size in sizes] == [
        (512, 16),
        (4096, 128),
        (8192, 256),
    ]
    assert qwen.weights + qwen.update_bytes(False, 4096, 4096) < 80 * GB
    assert qwen.fit(MemoryConfig(checkpointing=True), 80 * GB, training=True).batch_tokens == 16_384
    assert qwen.fit(MemoryConfig(), 1 * GB, training=False).batch_tokens == 512


@pytest.mark.parametrize(("settings", "tokens"), [({}, 4096), ({"memory.batch_tokens": 2048}, 2048)])
def test_a_size_that_was_given_stands(qwen, reviews, settings, tokens):
    recipe, _ = resolve(None, None, Task(data=reviews), {"model": "m", "limit": 8}, settings)
    assert qwen.fit(recipe.memory, 80 * GB, training=True).batch_tokens == tokens
