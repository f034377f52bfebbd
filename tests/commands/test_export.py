import json
import os
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

import sio
from sio.model import saving
from sio.model.merging import all_weights, merged_model
from sio.model.policy import Policy
from sio.model.settings import AdapterConfig
from sio.model.source import ModelSource
from sio.storage.run import Run

import tiny
from conftest import QUICK, log, review_rows, write_rows
from oracle import Oracle

pytestmark = pytest.mark.slow

PROMPT = (0, 9, 33, 8, 21, 7, 40, 41)
RESPONSE = (12, 90, 14)


def logits(model):
    return model(input_ids=torch.tensor([PROMPT + RESPONSE])).logits[0, len(PROMPT) - 1 : -1].double()


def trained_logits(family, run):
    policy = Run(run).source().policy(torch.device("cpu"), torch.float32)
    return Oracle(family, policy, AdapterConfig()).logits("posterior", PROMPT, RESPONSE)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "cohere", "bloom", "llama4", "qwen3_5"])
def test_both_exports_are_the_trained_policy(family, reviews, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    settings = QUICK | {"rollout.iterations": 2, "validation.questions": 2, "optimizer.learning_rate": 0.02}
    settings["adapter.value_head"] = True  # Cohere has none by default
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
    sio.export(run, out=tmp_path, include_prompt=True)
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


@pytest.mark.parametrize("value_head", [True, False])
@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "llama4", "qwen3_next"])
def test_an_engine_is_handed_the_posterior_under_the_names_in_the_base_files(family, value_head, tmp_path):
    file = tiny.save(tmp_path, family) / "model.safetensors"
    # As Gemma 3 was published. Transformers drops the inner name on loading.
    stored = {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in load_file(file).items()}
    save_file(stored, file)
    adapter = tiny.ADAPTER.replace(value_head=value_head)
    policy = Policy(ModelSource(tmp_path).base_model(torch.device("cpu"), torch.float32), adapter)
    tiny.nudge(policy, 0.1, seed=1)
    handed = {name: tensor.clone() for name, tensor in all_weights(policy)}
    assert {name for name in handed if name in stored or not (value_head and "lm_head" in name)} == set(
        stored
    )

    save_file({name: tensor.contiguous() for name, tensor in handed.items()}, tmp_path / "handed")
    config = tiny.CONFIGS[family]()
    if value_head:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    (tmp_path / "handed").replace(file)
    engine = AutoModelForCausalLM.from_pretrained(tmp_path, config=config)
    expected = Oracle(family, policy).logits("posterior", PROMPT, RESPONSE)
    torch.testing.assert_close(logits(engine), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_stops_where_training_did_and_leaves_the_users_files_alone(run, adapter, tmp_path):
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial" / "notes").write_text("mine")
    before = os.umask(0o027)
    try:
        sio.export(run, out=tmp_path, adapter=adapter)
    finally:
        os.umask(before)
    end = tiny.tokenizer().convert_tokens_to_ids("<end>")
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [1, *range(330, 352), end]
    assert [path.name for path in tmp_path.glob(".*/*")] == ["notes"] and len(list(tmp_path.glob(".*"))) == 1
    if os.name == "posix":
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir() if path.is_file()} == {0o640}


def test_a_failed_export_leaves_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "copymode", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(sio.UserError, match="No space left"):
        sio.export(run, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_quantised_base_is_refused_before_any_weight_is_read(run, base, tmp_path):
    quantised = shutil.copytree(base, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (quantised / "config.json").write_text(json.dumps(config))
    with pytest.raises(sio.UserError, match=r"quantised with bitsandbytes.*--adapter.*--base"):
        sio.export(run, out=tmp_path / "out", base=quantised)
    assert not (tmp_path / "out").exists()


def test_a_run_on_a_quantised_base_merges_into_the_unquantised_one(run, base, tmp_path, caplog):
    moved = shutil.copytree(run, tmp_path / "run")
    manifest = json.loads((moved / "run.json").read_text()) | {"quantised": True, "weights": "others"}
    (moved / "run.json").write_text(json.dumps(manifest))
    assert sio.export(moved, out=tmp_path / "out", base=base).gap < 1e-4
    assert "cannot tell" in caplog.text


@pytest.mark.parametrize("value_head", [False, True])
def test_an_export_says_what_serving_it_takes(reviews, value_head, tmp_path):
    base = tiny.save(tmp_path / "base", "gemma2", tiny.CHANNELS)
    settings = QUICK | {"rollout.iterations": 1, "validation.questions": 2, "adapter.value_head": value_head}
    run = sio.train(base, recipe="sio", data=reviews, shots=3, settings=settings, out=tmp_path / "run").folder
    warnings = " ".join(sio.export(run, out=tmp_path / "out").warnings)
    tied = json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"]
    assert ("cannot serve" in warnings) == value_head != tied
    card = (tmp_path / "out" / "README.md").read_text()
    assert ("vllm serve" in card) == ("llama-server" in card) == tied
    assert "trained after '<channel>final<message>'" in warnings


def test_an_update_that_bfloat16_erases_is_reported(base, reviews, tmp_path):
    settings = QUICK | {"optimizer.learning_rate": 1e-6}
    run = sio.train(base, data=reviews, shots=3, settings=settings, out=tmp_path / "run").folder
    assert any(
        "lost to rounding" in w for w in sio.export(run, out=tmp_path / "a", dtype="bfloat16").warnings
    )
    assert not any("lost to rounding" in w for w in sio.export(run, out=tmp_path / "b").warnings)


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    """Every text and name of the user's holds "zq", which no other text does."""
    folder = tmp_path_factory.mktemp("zq")
    base = tiny.save(folder / "zq-base")
    (base / "tokenizer.model").write_bytes(b"pieces")
    for name, key in (("config.json", "vision_tower_path"), ("tokenizer_config.json", "name_or_path")):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {key: str(base)}))
    rows = [
        {"zq_text": f"zq {row['text']}", "zq_team": "zq", "zq_label": f"zq {row['label']}"}
        for row in review_rows(60)
    ]
    task = sio.Task(
        data=write_rows(folder / "zq-rows.jsonl", rows),
        input="zq_text,zq_team",
        target="zq_label",
        system="You are zq.",
        instruction="Sort for zq.",
        shots=2,
    )
    return sio.train(base, task=task, settings=QUICK | {"validation.every": 1}, out=folder / "run").folder


def files_holding(text, folder):
    return {file.name for file in folder.iterdir() if text.encode() in file.read_bytes()}


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_holds_no_text_and_no_path_unless_asked(private_run, tmp_path, adapter):
    exported = sio.export(private_run, out=tmp_path / "model", adapter=adapter)
    for private in (
        "zq good",
        "zq bad",
        "it is",
        "zq_text",
        "zq_label",
        "zq-rows",
        "zq-base",
        "are zq",
        "for zq",
        str(tmp_path.parent),
    ):
        assert not files_holding(private, exported.folder)
    assert exported.prompt_file == tmp_path / "model.prompt_format.json"
    assert "Sort for zq." in exported.prompt_file.read_text()
    assert (exported.folder / "tokenizer.model").read_bytes() == b"pieces"

    whole = sio.export(private_run, out=tmp_path / "whole", adapter=adapter, include_prompt=True).folder
    assert files_holding("Sort for zq.", whole) == {"prompt_format.json", "sio.json"}
    assert not files_holding(str(tmp_path.parent), whole) and not files_holding("zq-base", whole)
    assert not (tmp_path / "whole.prompt_format.json").exists()


def test_an_export_never_takes_or_replaces_the_prompt_of_another(run, private_run, reviews, tmp_path):
    moved = sio.export(run, out=tmp_path / "model").folder.rename(tmp_path / "moved")
    with pytest.raises(sio.UserError, match=r"holds no prompt.*moved\.prompt_format\.json"):
        sio.predict(moved, data=reviews)
    with pytest.raises(sio.UserError, match="prompt of another export"):
        sio.export(private_run, out=tmp_path / "model")
    assert not (tmp_path / "model").exists()
    sio.export(private_run, out=tmp_path / "other").prompt_file.rename(tmp_path / "moved.prompt_format.json")
    with pytest.raises(sio.UserError, match="prompt of another export"):
        sio.predict(moved, data=reviews)
    assert sio.export(run, out=tmp_path / "model").gap < 1e-4


def test_a_checkpoint_is_exported_with_its_figures(private_run, tmp_path):
    validations = {line["iteration"]: line for line in log(private_run, "validation")}
    not_kept = 1 if Run(private_run).summary().best != 1 else 2
    for iteration in (0, not_kept):
        exported = sio.export(private_run, out=tmp_path / str(iteration), checkpoint=iteration)
        card = (exported.folder / "README.md").read_text()
        before, after = (validations[n]["self_inconsistency"] for n in (0, iteration))
        assert f"| Self-Inconsistency (nats) | {before:.3g} | {after:.3g} |" in card
        assert ("This is the base model" in card) == (exported.update < 1e-6) == (iteration == 0)
    policy = Run(private_run).source(checkpoint=not_kept).policy(torch.device("cpu"), torch.float32)
    policy.backbone.disable_tree_attention()
    expected = merged_model(policy)
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained(exported.folder)), logits(expected)
    )


@pytest.mark.parametrize(("dtype", "gguf_type"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_the_cards_commands_keep_the_dtype_that_was_checked(run, tmp_path, dtype, gguf_type):
    card = (sio.export(run, out=tmp_path / "model", dtype=dtype).folder / "README.md").read_text()
    assert f"vllm serve . --dtype {dtype} " in card and f"--outtype {gguf_type}\n" in card


@pytest.mark.skipif(os.name != "posix", reason="it limits the size of files")
def test_weights_that_do_not_fit_give_a_message_and_leave_nothing(run, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(sio.UserError, match=r"Cannot write .*File too large"):
            sio.export(run, out=tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_stopped_export_leaves_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_save_tokenizer", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        sio.export(run, out=tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_what_a_killed_export_left_is_removed(run, tmp_path):
    abandoned = tmp_path / "model" / ".partial-k3_x9abc"
    abandoned.mkdir(parents=True)
    (abandoned / "model.safetensors").write_bytes(b"half")
    assert not list(sio.export(run, out=tmp_path / "model").folder.glob(".*"))


def test_the_help_imports_no_torch():
    code = (
        "import sys; from sio.cli import app; app(['export', '--help'], standalone_mode=False); "
        "sys.exit('torch' in sys.modules)"
    )
    assert "--include-prompt" in subprocess.check_output([sys.executable, "-c", code], text=True)
