"""Fused norms and adapters, beside the model's gradient norms and PEFT's gradient adapters."""

import pytest
import torch
import transformers as hf

from sio.losses.precision import relative_error
from sio.model import fusing
from sio.model.adapters import norms

import tiny
from conftest import DEVICES


@pytest.fixture(autouse=True)
def fuse_on_any_device(monkeypatch):
    monkeypatch.setattr(fusing, "DEVICES", ("cpu", "cuda"))


def states_and_gradient(policy):
    states = policy.backbone.states([(tuple(range(5, 40)), (12, 90, 14))])[0].float()
    grad_output = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states)
    weights = [tensor for name, tensor in policy.trainable().items() if "value_head" not in name]
    return states.detach(), torch.cat(
        [gradient.flatten() for gradient in torch.autograd.grad(states, weights, grad_output)]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize(
    ("family", "fused"), [("llama", 5), ("qwen3", 9), ("gemma3", 0), ("cohere", 0), ("gpt2", 0)]
)
def test_states_and_gradients_are_those_of_the_plain_modules(family, fused, dtype, tolerance, device):
    fast, plain = (tiny.policy(family, dtype=dtype, device=device) for _ in range(2))
    for module in (*norms(plain.model).values(), *plain.loras.values()):
        vars(module).pop("forward", None)
    assert sum("forward" in vars(norm) for norm in norms(fast.model).values()) == fused
    for actual, expected in zip(states_and_gradient(fast), states_and_gradient(plain), strict=True):
        assert relative_error(actual, expected) < tolerance


def test_a_gated_norm_and_one_with_a_forward_of_the_callers_are_left_alone():
    gated = hf.models.qwen3_next.modeling_qwen3_next.Qwen3NextRMSNormGated(8)
    patched = hf.models.llama.modeling_llama.LlamaRMSNorm(8)
    patched.forward = torch.neg
    fusing.fuse_norms([gated, patched])
    assert [vars(norm).get("forward") for norm in (gated, patched)] == [None, torch.neg]


def test_a_kernel_with_a_wrong_gradient_is_not_used(monkeypatch):
    def faulty(rows, shape, weight, epsilon):
        return torch.nn.functional.rms_norm(rows, shape, weight.detach() + 0 * weight, epsilon)

    monkeypatch.setattr(fusing, "rms_norm", faulty)
    assert not any("forward" in vars(norm) for norm in norms(tiny.policy("qwen3").model).values())


def test_a_norm_whose_weight_is_a_buffer_is_left_alone():
    norm = hf.models.llama.modeling_llama.LlamaRMSNorm(8)
    del norm.weight
    norm.register_buffer("weight", torch.ones(8))
    fusing.fuse_norms([norm])
    assert "forward" not in vars(norm)
