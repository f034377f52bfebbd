"""Answers each line of standard input, with transformers. For an adapter, BASE_MODEL may name its base."""

import os
import sys
from typing import Any

import torch
from prompt_format import FOLDER, PROMPTS, TASK, Row, choices, cut_off, filled, rows, show, tools
from transformers import AutoModelForCausalLM, AutoTokenizer

IS_CHAT = "messages" in TASK


def _load_model() -> Any:
    if not (FOLDER / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(FOLDER, dtype="auto")
    from peft import PeftConfig, PeftModel

    hub_id = PeftConfig.from_pretrained(FOLDER).base_model_name_or_path
    base = os.environ.get("BASE_MODEL") or PROMPTS["base_model"] or hub_id
    if not base:
        sys.exit("Set BASE_MODEL to the folder of this adapter's base model.")
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), FOLDER)


tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = _load_model().to("cuda" if torch.cuda.is_available() else "cpu")


def answer(row: Row) -> str:
    prompt = filled(row)
    if IS_CHAT:
        options = {"tools": tools(row), **TASK["chat_template_kwargs"]}
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **options)
    prompt += TASK["after_prompt"]
    labels = choices(row)
    return _choose_label(prompt, labels) if labels else _write_text(prompt)


def _choose_label(prompt: str, labels: list[str]) -> str:
    """Decodes greedily, allowing only the tokens that continue some label."""
    texts = [prompt, *(prompt + label + TASK["end"] for label in labels)]
    prompt_ids, *answered_ids = tokenizer(texts, add_special_tokens=not IS_CHAT)["input_ids"]
    label_ids = [ids[len(prompt_ids) :] for ids in answered_ids]

    def allowed_tokens(_: int, sequence: torch.Tensor) -> list[int]:
        prefix = sequence[len(prompt_ids) :].tolist()
        following = [ids[len(prefix)] for ids in label_ids if ids[: len(prefix)] == prefix and ids != prefix]
        return following or TASK["stop_token_ids"]

    reply = _generate(
        prompt, max_new_tokens=max(map(len, label_ids)), prefix_allowed_tokens_fn=allowed_tokens
    )
    return next(
        label for label, ids in zip(labels, label_ids, strict=True) if reply[: len(ids)] == ids
    ).strip()


def _write_text(prompt: str) -> str:
    options = {} if IS_CHAT else {"stop_strings": TASK["stop"], "tokenizer": tokenizer}
    reply = _generate(prompt, max_new_tokens=TASK["max_new_tokens"], **options)
    text = tokenizer.decode([token for token in reply if token not in TASK["stop_token_ids"]])
    has_ended = reply[-1] in TASK["stop_token_ids"] or (not IS_CHAT and TASK["end"] in text)
    if not has_ended:
        return cut_off()
    return (text if IS_CHAT else text.split(TASK["end"])[0]).strip()


def _generate(prompt: str, **options: Any) -> list[int]:
    inputs = tokenizer(prompt, add_special_tokens=not IS_CHAT, return_tensors="pt").to(model.device)
    (sequence,) = model.generate(
        **inputs, do_sample=False, repetition_penalty=1.0, eos_token_id=TASK["stop_token_ids"], **options
    )
    return sequence[inputs["input_ids"].shape[1] :].tolist()


if __name__ == "__main__":
    for row in rows():
        show(answer(row))
