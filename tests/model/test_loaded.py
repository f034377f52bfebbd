"""A loaded model measures as its saved copy does, and goes back to its owner as it came."""

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model

import sio
from sio import UserError
from sio.backends.local import LocalBackend

import tiny


def identities(module):
    """Which objects a module's attributes are, and which objects its dicts hold."""
    return {
        name: list(map(id, value.values())) if isinstance(value, dict) else id(value)
        for name, value in vars(module).items()
    }


def state(model, tokenizer):
    modules = [(type(module), identities(module)) for module in model.modules()]
    tensors = [
        (tensor.requires_grad, tensor.dtype, tensor.grad, tensor.tolist()) for tensor in model.parameters()
    ]
    settings = model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()
    return modules, tensors, settings, tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side


def in_use(family="llama", **adapter):
    """In the middle of someone's training script."""
    model, tokenizer = tiny.model(family, tie_word_embeddings=False), tiny.tokenizer()
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=3)
    if adapter:
        model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, lora_dropout=0.5, **adapter))
    else:
        model.get_input_embeddings().requires_grad_(False)
    model.train()
    next(module for module in model.modules() if isinstance(module, torch.nn.Linear)).eval()
    return model, tokenizer


def shares(evaluation):
    return [p for record in evaluation.records for v in record.variants for p in v.probabilities.values()]


@pytest.fixture
def job(reviews):
    return {"data": reviews, "shots": 3, "limit": 2, "variants": 2, "controls": False}


@pytest.mark.parametrize(
    "adapter", [{}, {"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}]
)
@pytest.mark.slow
def test_it_measures_as_its_saved_copy_and_is_left_as_it_was(job, tmp_path, with_onednn, adapter):
    model, tokenizer = in_use(**adapter)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "modules_to_save" in name:
                tensor *= 2
    before = state(model, tokenizer)
    writing = job | {"kind": "generation", "samples": 1, "max_new_tokens": 4}
    scored, written = (sio.evaluate(model, tokenizer=tokenizer, **options) for options in (job, writing))
    assert state(model, tokenizer) == before
    (model.merge_and_unload() if adapter else model).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert shares(scored) == pytest.approx(shares(sio.evaluate(tmp_path, **job)), abs=1e-4)
    saved = sio.evaluate(tmp_path, **writing)
    assert [record.response_ids for record in written.records] == [
        record.response_ids for record in saved.records
    ]


def test_a_patched_forward_is_used_and_kept(job, with_onednn):
    (model, tokenizer), (same, _) = in_use(), in_use()
    layer = model.model.layers[0].mlp.up_proj
    forward = layer.forward
    layer.forward = lambda inputs: 3 * forward(inputs)
    same.model.layers[0].mlp.up_proj.weight.data *= 3
    before = state(model, tokenizer)
    actual = shares(sio.evaluate(model, tokenizer=tokenizer, **job))
    expected = shares(sio.evaluate(same, tokenizer=tokenizer, **job))
    assert actual == pytest.approx(expected, abs=1e-4) and state(model, tokenizer) == before


@pytest.mark.parametrize("family", ["llama", "gemma3_multimodal"])
def test_it_is_left_as_it_was_after_an_interrupt(job, monkeypatch, with_onednn, family):
    def interrupted(self, groups):
        assert self.model.policy.backbone.shares_prefixes
        raise KeyboardInterrupt

    model, tokenizer = in_use(family)
    before = state(model, tokenizer)
    monkeypatch.setattr(LocalBackend, "log_probs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sio.evaluate(model, tokenizer=tokenizer, **job)
    assert state(model, tokenizer) == before
    model(input_ids=torch.tensor([[5, 6]]), labels=torch.tensor([[5, 6]])).loss.backward()


def test_a_folder_resumes_only_for_the_same_weights_and_adapters(job, tmp_path):
    model, tokenizer = in_use(target_modules=["q_proj"])
    job |= {"tokenizer": tokenizer, "out": tmp_path}
    assert sio.evaluate(model, **job).records == sio.evaluate(model, **job).records
    with model.disable_adapter(), pytest.raises(UserError, match="model_fingerprint was"):
        sio.evaluate(model, **job)
    next(tensor for tensor in model.parameters() if tensor.requires_grad).data[0, 0] += 1e-3
    with pytest.raises(UserError, match="model_fingerprint was"):
        sio.evaluate(model, **job)


def test_what_cannot_go_with_one_is_refused(job, base):
    model, tokenizer = in_use()
    prefixed = get_peft_model(tiny.model("llama"), PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=4))
    for given, options, message in [
        (model, {"tokenizer": None}, "needs its tokenizer"),
        (model, {"dtype": "bfloat16"}, "used as it is"),
        (model, {"revision": "main"}, "`revision` goes with a model's name"),
        (model.model, {}, "not a LlamaModel"),
        (prefixed, {}, "adds to the prompt"),
        (base, {}, "brings its own"),
    ]:
        with pytest.raises(UserError, match=message):
            sio.evaluate(given, **job | {"tokenizer": tokenizer} | options)
    with pytest.raises(UserError, match="Save the model"):
        sio.train(model, dry_run=True)
