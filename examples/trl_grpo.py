"""Trains for order invariance inside a TRL pipeline.

Run it with `python examples/trl_grpo.py [MODEL]`.
The lines marked `sio` are all that differs from a GRPOTrainer script.
"""

import sys
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from sio.trl import SIOTrainer  # sio: in place of GRPOTrainer


def exchange(number):
    """Returns a question about the number and its right answer, as two chat turns."""
    return [
        {"role": "user", "content": f"Is {number} odd or even?"},
        {"role": "assistant", "content": ["even", "odd"][number % 2]},
    ]


def correct(completions, answer, **columns):
    """Rewards each completion with 1 if it equals the dataset's `answer` column, and with 0 if not."""
    return [float(turns[0]["content"] == target) for turns, target in zip(completions, answer, strict=True)]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    demonstrations = [turn for number in (101, 102, 104, 107) for turn in exchange(number)]
    rows = []
    for number in range(50):
        question, answer = exchange(number)
        rows.append({"prompt": [*demonstrations, question], "answer": answer["content"]})
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=4,
            logging_steps=1,
            learning_rate=1e-3,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=4,
            bf16=torch.cuda.is_available(),
            gradient_checkpointing=False,
            importance_sampling_level="sequence",  # sio: GSPO, as in the paper
            loss_type="grpo",  # sio: with each completion counting once
        )
        trainer = SIOTrainer(  # sio
            model,
            reward_funcs=correct,
            args=config,
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
            si=3.0,  # sio
            di=0.1,  # sio
        )
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
