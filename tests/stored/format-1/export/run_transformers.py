"""Answers each line of standard input, with transformers."""

import torch
from prompt_format import FOLDER, TASK, Row, choices, filled, rows, show, tools
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
if (FOLDER / "adapter_config.json").exists():
    from peft import PeftConfig, PeftModel

    base = PeftConfig.from_pretrained(FOLDER).base_model_name_or_path
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), FOLDER)
else:
    model = AutoModelForCausalLM.from_pretrained(FOLDER)
model.to("cuda" if torch.cuda.is_available() else "cpu")


def answer(row: Row) -> str:
    prompt, labels, chat = filled(row), choices(row), "messages" in TASK
    if chat:
        options = {"tools": tools(row), **TASK["chat_template_kwargs"]}
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **options)
    prompt += TASK["after_prompt"]
    texts = [prompt, *(prompt + label + TASK["end"] for label in labels)]
    ids, *paths = tokenizer(texts, add_special_tokens=not chat)["input_ids"]
    paths = [path[len(ids) :] for path in paths]

    def allowed(_: int, so_far: torch.Tensor) -> list[int]:
        said = so_far[len(ids) :].tolist()
        following = [path[len(said)] for path in paths if path[: len(said)] == said and path != said]
        return following or TASK["stop_token_ids"]

    said = model.generate(
        **tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt").to(model.device),
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=max(map(len, paths), default=TASK["max_new_tokens"]),
        eos_token_id=TASK["stop_token_ids"],
        prefix_allowed_tokens_fn=allowed if labels else None,
        **({} if chat or labels else {"stop_strings": TASK["stop"], "tokenizer": tokenizer}),
    )[0, len(ids) :].tolist()
    if labels:
        return next(own for own, path in zip(labels, paths, strict=True) if said[: len(path)] == path).strip()
    text = tokenizer.decode([token for token in said if token not in TASK["stop_token_ids"]])
    return (text if chat else text.split(TASK["end"])[0]).strip()


if __name__ == "__main__":
    for row in rows():
        show(answer(row))
