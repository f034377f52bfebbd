"""The `iteration` benchmark samples responses to one question in two orders, and trains for two epochs."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback

from benchmarks.sampling import sample_responses
from benchmarks.sizes import BenchmarkSize, random_sequences
from benchmarks.timing import Contenders, FlopsPerToken, Workload, flops_per_token
from sio.model.adapters import lora_config
from sio.training.batch import Batch
from sio.training.groups import SampledGroup
from sio.training.terms import Objective

_ORDERS = 2
_EPOCHS = 2
_LEARNING_RATE = 1e-5


def with_sio(size: BenchmarkSize) -> Workload:
    policy = size.load_policy()
    prompts = random_sequences(_ORDERS, size.prompt_tokens)
    weights = list(policy.trainable().values())
    optimizer = torch.optim.AdamW(weights, _LEARNING_RATE)

    def run() -> list[int]:
        responses = sample_responses(policy, prompts, size)
        sampled_under = [index // size.responses for index in range(len(responses))]
        temperatures = [1.0] * len(responses)
        group = SampledGroup(prompts, responses, _alternating_rewards(responses), sampled_under, temperatures)
        batch = Batch(policy, [group], Objective(weights="reward_aligned"), size.memory)
        batch.keep_reference = True
        for _ in range(_EPOCHS):
            batch.backward(scale=1)
            torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
        return [len(response) for response in responses]

    return Workload(run, _iteration_flops(size, flops_per_token(policy.model)))


def _iteration_flops(size: BenchmarkSize, per_token: FlopsPerToken) -> int:
    prompt_flops = _ORDERS * size.prompt_tokens * per_token.layers
    response_flops = _ORDERS * size.responses * size.response_tokens * per_token.total
    sampling = prompt_flops + response_flops
    # Every response is scored under each order: once by the reference, and forward and backward each epoch.
    scoring = prompt_flops + _ORDERS * response_flops
    return sampling + (1 + 2 * _EPOCHS) * scoring


def with_trl(size: BenchmarkSize) -> Workload:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = size.load_model()
    prompts = [" ".join(map(str, prompt)) for prompt in random_sequences(_ORDERS, size.prompt_tokens)]
    response_lengths: list[int] = []

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        response_lengths[:] = [len(completion) for completion in completion_ids]
        return _alternating_rewards(completion_ids)

    folder = TemporaryDirectory()
    config = GRPOConfig(
        folder.name,
        max_steps=_EPOCHS,
        num_iterations=_EPOCHS,
        num_generations=size.responses,
        per_device_train_batch_size=size.peer_rows,
        gradient_accumulation_steps=_ORDERS * size.responses // size.peer_rows,
        max_completion_length=size.response_tokens,
        generation_kwargs={"min_new_tokens": size.response_tokens},
        importance_sampling_level="sequence",
        loss_type="grpo",
        beta=0.1,
        learning_rate=_LEARNING_RATE,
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
        processing_class=_tokenizer_of_ids(model.config.vocab_size),
        peft_config=lora_config(model, size.adapter),
    )
    trainer.remove_callback(PrinterCallback)

    def run() -> list[int]:
        with folder:
            trainer.train()
        return response_lengths

    return Workload(run)


def _alternating_rewards(responses: Sequence[Any]) -> list[float]:
    return [float(index % 2) for index in range(len(responses))]


def _tokenizer_of_ids(vocab_size: int) -> PreTrainedTokenizerFast:
    """TRL takes text. This reads "12 7" as the ids 12 and 7, so that TRL gets the same tokens as sio."""
    vocabulary = {"</s>": 0} | {str(token): token for token in range(1, vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>")


CONTENDERS: Contenders = {"sio": with_sio, "TRL": with_trl}
