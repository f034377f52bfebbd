"""The check that a device's first use makes, run here on the CPU with kernels that are made wrong."""

import pytest
import torch

from sio.model import policy
from sio.model.packed.attention import TreeAttention
from sio.model.policy import Policy

import tiny
from conftest import DEVICES


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(policy, "TESTED_DEVICES", ())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_multimodal", "gpt2"])
def test_a_sound_device_keeps_the_fast_path_and_the_model_as_it_was(family, dtype, device):
    model = tiny.model(family, dtype).to(device)
    with torch.inference_mode():
        assert Policy(model).backbone.shares_prefixes
    assert all(weight.grad is None for weight in model.parameters())


def alone_in_its_tile(output):
    return (
        output.index_fill(2, torch.tensor([output.shape[2] - 1]), 9) if output.shape[2] % 64 == 1 else output
    )


def no_gradient(output):
    return output.detach() + 0 * output


def missing_kernel(output):
    if output.shape[2] > 64:
        raise RuntimeError("No available kernel.")
    return output


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [alone_in_its_tile, no_gradient, missing_kernel])
def test_a_faulty_kernel_gives_a_warning_and_the_plain_models_figures(fault, dtype, monkeypatch, caplog):
    attend, prompt = TreeAttention.__call__, tuple(range(10, 75))
    monkeypatch.setattr(TreeAttention, "__call__", lambda *arguments: fault(attend(*arguments)))
    backbone = Policy(tiny.model("qwen3", dtype)).backbone
    assert "the fast path" in caplog.text
    states, rows = backbone.states([(prompt, (5,))])
    assert torch.equal(states[rows], tiny.model("qwen3", dtype).model(torch.tensor([prompt]))[0][0, -1:])
