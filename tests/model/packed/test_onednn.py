"""Linear layers that run through oneDNN, against ordinary ones."""

import copy
from unittest.mock import Mock

import pytest
import torch

from sio.model.packed import onednn

import tiny

PROMPT = (5, 9, 33, 8, 21, 7, 40)


@pytest.mark.parametrize("bias", [False, True])
def test_onednn_products_give_the_outputs_and_gradients_of_plain_ones(bias, with_onednn):
    plain = tiny.model("llama", mlp_bias=bias).requires_grad_(False)
    for name, tensor in plain.named_parameters():
        if name.endswith("bias"):
            tensor.normal_()
    fast = copy.deepcopy(plain)
    onednn.speed_up_linear_layers(fast)
    for model in (plain, fast):  # as an export does, when it unties the head
        model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight, requires_grad=False)
    assert sum("forward" in vars(module) for module in fast.modules()) == 15  # seven a layer, and the head

    def results(model):
        embedded = model.model.embed_tokens(torch.tensor([PROMPT, PROMPT[::-1]])).requires_grad_()
        output = model(inputs_embeds=embedded).logits
        output.log_softmax(-1)[..., 3].sum().backward()
        return output, embedded.grad

    torch.testing.assert_close(results(fast), results(plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("shape", "through_onednn"), [((6,), True), ((2, 3), True), ((2, 4), False)])
def test_where_mkl_is_fast_it_keeps_the_products_of_many_rows(
    shape, through_onednn, with_onednn, monkeypatch
):
    monkeypatch.setattr(onednn, "_MAX_ROWS", 6)
    weight, inputs = torch.randn(5, 16), torch.randn(*shape, 16, requires_grad=True)
    spy = Mock(wraps=onednn.onednn_linear)
    monkeypatch.setattr(onednn, "onednn_linear", spy)
    output = onednn.frozen_linear(weight, None, inputs)
    assert spy.called is through_onednn
    torch.testing.assert_close(output, inputs @ weight.T)
