"""The three views stay apart, and what should train does."""

from types import SimpleNamespace

import pytest
import torch

from sio import UserError
from sio.model.head import Head
from sio.model.policy import Policy

import tiny

PAIR = ((5, 9, 33, 8, 21, 7, 40), (12, 90, 14))


def logits(policy):
    states, rows = policy.backbone.states([PAIR])
    return policy.head.prior(states[rows]), policy.head.posterior(states[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
def test_the_reference_is_the_base_model_bit_for_bit(family, dtype):
    policy, untouched = tiny.policy(family, dtype=dtype), Policy(tiny.model(family, dtype))
    assert not torch.equal(logits(policy)[0], logits(untouched)[0])
    with policy.reference():
        assert torch.equal(logits(policy)[0], logits(untouched)[0])
    assert all(tensor.requires_grad for tensor in policy.trainable().values())


def test_the_value_head_leaves_the_prior_of_a_tied_model_alone():
    policy = tiny.policy("llama")
    prior, posterior = logits(policy)
    with torch.no_grad():
        policy.head.value.up += 1
    assert torch.equal(logits(policy)[0], prior)
    assert not torch.equal(logits(policy)[1], posterior)


@pytest.mark.parametrize(
    ("family", "norms", "projections"),
    [("llama", 2, 4), ("qwen3", 4, 4), ("gemma3", 6, 4), ("gemma3_multimodal", 6, 4), ("gpt2", 2, 2)],
)
def test_every_norm_and_attention_projection_of_the_language_model_is_adapted(family, norms, projections):
    policy = tiny.policy(family)
    assert (len(policy.offsets), len(policy.loras)) == (2 * norms + 1, 2 * projections)
    assert not any("vision" in name or "mlp" in name for name in policy.trainable())
    in_model = {id(tensor) for tensor in policy.model.parameters() if tensor.requires_grad}
    assert in_model == {id(t) for name, t in policy.trainable().items() if "value_head" not in name}


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_tiny_steps_move_every_trainable_tensor_of_a_bfloat16_model(family):
    policy = Policy(tiny.model(family, torch.bfloat16), tiny.ADAPTER)
    before = {name: tensor.clone() for name, tensor in policy.trainable().items()}
    optimizer = torch.optim.AdamW(policy.trainable().values(), lr=3e-7, weight_decay=0, eps=1e-20)
    for _ in range(3):
        logits(policy)[1].log_softmax(-1)[:, 0].sum().backward()
        optimizer.step()
    assert [name for name, tensor in policy.trainable().items() if torch.equal(tensor, before[name])] == []


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_checkpointing_recomputes_and_dropout_stays_off(family):
    policy = tiny.policy(family)
    policy.backbone.checkpoint_layers()
    first, calls = logits(policy)[1], []
    assert torch.equal(first, logits(policy)[1])
    next(iter(policy.loras.values())).register_forward_hook(lambda *_: calls.append(1))
    first.sum().backward()
    assert calls == [1]


@pytest.mark.parametrize(("family", "projections"), [("qwen3_5", 5), ("qwen3_next", 3)])
def test_linear_attention_is_adapted_and_every_adapter_takes_a_gradient(family, projections, caplog):
    policy = tiny.policy(family)
    assert sum("linear_attn" in name for name in policy.loras) == projections
    logits(policy)[1].log_softmax(-1)[:, 0].sum().backward()
    assert all(tensor.grad.any() for tensor in policy.trainable().values())
    assert "No adapter" not in caplog.text


def test_layers_left_without_an_adapter_are_named(caplog):
    tiny.policy("lfm2")
    assert "1 of the layers, such as model.layers.0" in caplog.text


def test_a_checkpoint_may_leave_linear_attention_unadapted():
    trained, loaded = tiny.policy("qwen3_5"), Policy(tiny.model("qwen3_5"), tiny.ADAPTER)
    tensors = {name: tensor.detach() for name, tensor in trained.trainable().items()}
    for name in [name for name in tensors if "linear_attn" in name and "proj" in name]:
        tensors.pop(name).zero_()
    loaded.load(tensors)
    assert torch.equal(logits(loaded)[1], logits(trained)[1])
    with pytest.raises(UserError, match="does not fit"):
        loaded.load({name: tensor for name, tensor in tensors.items() if "q_proj" not in name})


@pytest.mark.parametrize(("family", "scale", "cap"), [("cohere", 0.3, None), ("gemma2", 1.0, 2.0)])
def test_the_scale_and_cap_are_measured_on_a_device_without_float64(family, scale, cap):
    model = tiny.model(family)
    model.lm_head.register_forward_hook(lambda _, __, output: output.as_subclass(tiny.NoFloat64))
    head = Head(model)
    assert (head.scale, head.cap) == (scale, cap)


def test_quantised_layers_without_a_backward_pass_are_measured_but_never_trained():
    def quantised():
        model = tiny.model("llama")
        model.hf_quantizer = SimpleNamespace(is_trainable=False)
        return model

    assert Policy(quantised()).backbone.shares_prefixes
    with pytest.raises(UserError, match="pass no gradient"):
        Policy(quantised(), tiny.ADAPTER)
