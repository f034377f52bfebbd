import json
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sio
from sio.folders.run import Run
from sio.model.merging import all_weights
from sio.model.settings import Adapter

import tiny
from conftest import QUICK
from oracle import Oracle

PROMPT, RESPONSE = (0, 9, 33, 8, 21, 7, 40, 41), (12, 90, 14)


def logits(model):
    return model(input_ids=torch.tensor([PROMPT + RESPONSE])).logits[0, len(PROMPT) - 1 : -1].double()


def trained_logits(family, run):
    policy = Run(run).source().policy(torch.device("cpu"), torch.float32)
    return Oracle(family, policy, Adapter()).logits("posterior", PROMPT, RESPONSE)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "cohere", "bloom"])
def test_both_exports_are_the_trained_policy(family, reviews, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    settings = QUICK | {"rollout.iterations": 2, "validation.questions": 2, "optimizer.learning_rate": 0.02}
    run = sio.train(base, data=reviews, shots=3, settings=settings, out=tmp_path / "run").folder
    expected, original = trained_logits(family, run), AutoModelForCausalLM.from_pretrained(base)
    assert (logits(original) - expected).abs().max() > 0.1

    assert sio.export(run, out=tmp_path / "merged").gap < 1e-4
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=0)
    assert torch.equal(merged.get_input_embeddings().weight, original.get_input_embeddings().weight)
    assert merged.config.tie_word_embeddings is False

    assert sio.export(run, out=tmp_path / "adapter", adapter=True).gap < 1e-4
    adapted = PeftModel.from_pretrained(original, tmp_path / "adapter", torch_device="cpu")
    torch.testing.assert_close(logits(adapted), expected, atol=1e-4, rtol=0)
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert all("lora_" in name or tensor.ndim == 1 for name, tensor in saved.items())


def test_an_export_needs_no_sio_and_says_what_it_is(run, tmp_path):
    sio.export(run, out=tmp_path)
    code = (
        "import sys; sys.modules['sio'] = sys.modules['peft'] = None\n"
        "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T\n"
        "assert T.from_pretrained(sys.argv[1]).chat_template\n"
        "assert not any(M.from_pretrained(sys.argv[1], output_loading_info=True)[1].values())"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert "| Flip rate |" in (card := (tmp_path / "README.md").read_text()) and str(run.parent) not in card
    assert (
        json.loads((tmp_path / "prompt_format.json").read_text())["tasks"][0]["messages"][-1]["content"]
        == "{question}"
    )
    with pytest.raises(sio.UserError, match="not empty"):
        sio.export(run, out=tmp_path)


def test_the_attention_only_recipe_exports_nothing_but_attention_lora(base, reviews, tmp_path):
    run = sio.train(
        base, recipe="attention-only", data=reviews, shots=3, settings=QUICK, out=tmp_path / "run"
    )
    sio.export(run.folder, out=tmp_path / "adapter", adapter=True)
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert saved and all("self_attn" in name and "lora_" in name for name in saved)


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
def test_the_weights_that_an_engine_is_handed_are_the_posterior(family):
    policy = tiny.policy(family)
    config = tiny.CONFIGS[family]()
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    engine = AutoModelForCausalLM.from_config(config).eval()
    engine.load_state_dict(dict(all_weights(policy)))
    expected = Oracle(family, policy).logits("posterior", PROMPT, RESPONSE)
    torch.testing.assert_close(logits(engine), expected, atol=1e-4, rtol=0)


def test_an_update_that_bfloat16_erases_is_reported(base, reviews, tmp_path):
    settings = QUICK | {"optimizer.learning_rate": 1e-6}
    run = sio.train(base, data=reviews, shots=3, settings=settings, out=tmp_path / "run").folder
    assert any(
        "lost to rounding" in w for w in sio.export(run, out=tmp_path / "a", dtype="bfloat16").warnings
    )
    assert not any("lost to rounding" in w for w in sio.export(run, out=tmp_path / "b").warnings)
