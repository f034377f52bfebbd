"""The choice of dtype, and of precision for matrix multiplications."""

import pytest
import torch

from sio.model import hardware
from sio.model.hardware import reduced_precision_matmul

import tiny


@pytest.mark.parametrize(
    ("name", "features", "gains"),
    [
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], True),
        ("Intel Xeon", ["avx512_bf16"], False),
        ("AMD EPYC", ["avx512_bf16"], True),
        ("AMD EPYC", ["avx2"], False),
    ],
)
def test_a_cpu_gets_bfloat16_only_where_it_is_faster(name, features, gains):
    cpu = {key: value for key, value in torch.cpu.get_capabilities().items() if isinstance(value, str)}
    assert "cpu_name" in cpu
    assert hardware._gains_from_bfloat16(cpu | {"cpu_name": name} | dict.fromkeys(features, True)) is gains


@pytest.mark.parametrize(("dtype", "inside"), [(torch.bfloat16, "tf32"), (torch.float32, None)])
def test_tf32_is_for_adapters_beside_bfloat16_alone(dtype, inside):
    model, products, seen = tiny.model("qwen3", dtype), torch.backends.cuda.matmul, []
    before = products.fp32_precision
    with reduced_precision_matmul(model):
        for module in (model.model.rotary_emb, model.lm_head):
            module.register_forward_pre_hook(lambda *_: seen.append(products.fp32_precision))
        model(torch.tensor([[5, 6]]))
    assert seen == (["ieee", inside] if inside else [before] * 2) and products.fp32_precision == before
