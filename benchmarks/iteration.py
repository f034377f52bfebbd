"""One training iteration on one question in two orders: sampling, then two epochs."""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback

from benchmarks.sampling import draw
from benchmarks.sizes import Size, token_ids
from benchmarks.timing import Contenders, Job, flops_a_token
from sio.model.adapters import lora_config
from sio.training.batch import Batch
from sio.training.groups import SampledGroup
from sio.training.terms import Objective

ORDERS, EPOCHS, RATE = 2, 2, 1e-5


def ours(size: Size) -> Job:
    policy, prompts = size.policy(), token_ids(ORDERS, size.prompt_tokens)
    weights = list(policy.trainable().values())
    optimizer = torch.optim.AdamW(weights, RATE)

    def run() -> list[int]:
        responses = [ids for own in draw(policy, prompts, size) for ids in own]
        under = [index // size.responses for index in range(len(responses))]
        group = SampledGroup(prompts, responses, _rewards(responses), under, [1.0] * len(responses))
        batch = Batch(policy, [group], Objective(weights="reward_aligned"), size.memory)
        batch.keep_reference = True
        for _ in range(EPOCHS):
            batch.backward(scale=1)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return list(map(len, responses))

    layers, head = flops_a_token(policy.model)
    reading = ORDERS * size.prompt_tokens * layers
    answering = ORDERS * size.responses * size.response_tokens * (layers + head)
    # Sampling; then, under each order, the reference and each epoch's two passes.
    return Job(run, reading + answering + (1 + 2 * EPOCHS) * (reading + ORDERS * answering))


def grpo_trainer(size: Size) -> Job:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model, lengths = size.load(), list[int]()
    prompts = [" ".join(map(str, ids)) for ids in token_ids(ORDERS, size.prompt_tokens)]

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return _rewards(completion_ids)

    folder = TemporaryDirectory()
    config = GRPOConfig(
        folder.name,
        max_steps=EPOCHS,
        num_iterations=EPOCHS,
        num_generations=size.responses,
        per_device_train_batch_size=size.peer_rows,
        gradient_accumulation_steps=ORDERS * size.responses // size.peer_rows,
        max_completion_length=size.response_tokens,
        generation_kwargs={"min_new_tokens": size.response_tokens},
        importance_sampling_level="sequence",
        loss_type="grpo",
        beta=0.1,
        learning_rate=RATE,
        bf16=size.dtype == torch.bfloat16,
        use_cpu=size.device == "cpu",
        gradient_checkpointing=size.memory.checkpointing,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=_numbers_as_tokens(model.config.vocab_size),
        peft_config=lora_config(model, size.adapter),
    )
    trainer.remove_callback(PrinterCallback)

    def run() -> list[int]:
        with folder:
            trainer.train()
        return lengths

    return Job(run)


def _rewards(responses: list[Any]) -> list[float]:
    return [float(index % 2) for index in range(len(responses))]


def _numbers_as_tokens(vocabulary: int) -> PreTrainedTokenizerFast:
    """TRL takes text. This hands it the very ids that sio gets."""
    core = Tokenizer(models.WordLevel({"</s>": 0} | {str(i): i for i in range(1, vocabulary)}, "</s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def contenders(size: Size) -> Contenders:
    return {"sio": ours, "TRL": grpo_trainer}
