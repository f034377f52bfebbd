"""TRL's `GRPOTrainer`, with the Self-Inconsistency (SI) and Distributional Inconsistency (DI) losses added.

TRL samples, rewards and steps as it always does. Each completion is then teacher-forced under other orders of
its prompt's demonstrations. There is no value head, so the paper's prior and posterior are the same policy.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from trl import GRPOTrainer
from trl.trainer.utils import disable_dropout_in_model, use_adapter

from sio.losses import distributional_inconsistency, generalized_jsd
from sio.model.head import Head
from sio.model.packed.backbone import decoder_of
from sio.support.errors import UserError
from sio.support.seeds import rng_of

__all__ = ["SIOTrainer"]

# `vary` may repeat itself, so it is called up to this many times to find a prompt's variants.
_BASE_ATTEMPTS = 100
_ATTEMPTS_PER_VARIANT = 20


def shuffle_demonstrations(prompt: Any, rng: random.Random) -> Any:
    """Reorders the exchanges that come before a chat prompt's last turn. This is the default `vary`.

    Args:
        prompt: Chat messages: any system messages, two or more exchanges of a user's and an assistant's
            turn, and then the user's question.
        rng: The source of the new order.

    Returns:
        A new list of the same messages, with the system messages first and the question last.

    Example:
        >>> roles = ["user", "assistant", "user", "assistant", "user"]
        >>> prompt = [{"role": role, "content": text} for role, text in zip(roles, "AaBbQ")]
        >>> [turn["content"] for turn in shuffle_demonstrations(prompt, random.Random(1))]
        ['B', 'b', 'A', 'a', 'Q']
    """
    turns = [] if isinstance(prompt, str) else [turn for turn in prompt if turn["role"] != "system"]
    exchange_count = len(turns) // 2
    expected_roles = [*(["user", "assistant"] * exchange_count), "user"]
    if exchange_count < 2 or [turn["role"] for turn in turns] != expected_roles:
        raise UserError(
            "To be reordered, a prompt must be chat turns: two or more user and assistant exchanges, then "
            "the question. For any other shape, pass vary=, a function from (prompt, rng) to a prompt."
        )
    exchanges = [turns[start : start + 2] for start in range(0, len(turns) - 1, 2)]
    rng.shuffle(exchanges)
    shuffled = [turn for turn in prompt if turn["role"] == "system"]
    for exchange in exchanges:
        shuffled += exchange
    return [*shuffled, turns[-1]]


class SIOTrainer(GRPOTrainer):
    """A `GRPOTrainer` that also trains the model to answer alike however its prompt is ordered.

    The loss is TRL's, plus `si` times the SI loss and `di` times the DI loss. The two are logged as `sio/si`
    and `sio/di`. With both weights at zero, this is exactly `GRPOTrainer`. Otherwise dropout is turned off,
    and the model must not be sharded with FSDP or DeepSpeed.

    Args:
        *args: The positional arguments of `GRPOTrainer`.
        si: The weight of the SI loss, which pulls the variants' next-token distributions together.
        di: The weight of the DI loss, which keeps them near the reference model's mixture. Without PEFT, or
            a reference model of TRL's, this keeps a frozen copy of the model.
        variants: How many orders each completion is scored under, counting the prompt as it was given.
        vary: A function from a prompt and a `random.Random` to a reordered prompt.
        **kwargs: The keyword arguments of `GRPOTrainer`.

    Example:
        trainer = SIOTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            reward_funcs=correct,
            args=GRPOConfig("out", importance_sampling_level="sequence", loss_type="grpo"),
            train_dataset=dataset,
            si=3.0,
            di=0.1,
        )
        trainer.train()
    """

    def __init__(
        self,
        *args: Any,
        si: float = 3.0,
        di: float = 0.1,
        variants: int = 2,
        vary: Callable[[Any, random.Random], Any] = shuffle_demonstrations,
        **kwargs: Any,
    ) -> None:
        if variants < 2 or min(si, di) < 0:
            raise UserError("SIOTrainer needs two or more variants, and weights that are not negative.")
        super().__init__(*args, **kwargs)
        self.si = si
        self.di = di
        self.variants = variants
        self.vary = vary
        if not (si or di):
            return
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise UserError(
                "SIOTrainer reads the model's head directly, so it cannot be sharded. Use DDP, or for a "
                "model that is too large for that, `sio train --shard`."
            )
        disable_dropout_in_model(self.model)  # or a prompt would disagree with itself
        self._decoder = decoder_of(self.model)
        self._head = Head(self.model)
        self._reference_decoder, self._reference_head = self._make_reference()

    def _make_reference(self) -> tuple[Any, Head]:
        if self.di and self.ref_model is not None:
            return decoder_of(self.ref_model), Head(self.ref_model)
        if self.di and not is_peft_model(self.model):
            return deepcopy((self._decoder, self._head))  # in one call, so that tied weights stay tied
        return self._decoder, self._head  # `_as_reference` switches their adapter off

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        if self.si or self.di:
            batch["variant_ids"] = [self._tokenize_variants(row["prompt"]) for row in inputs]
        return batch

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        loss: Tensor = super().compute_loss(model, inputs, *args, **kwargs)
        if not (self.si or self.di):
            return loss
        si, di = self._consistency_losses(inputs)
        mode = "train" if self.model.training else "eval"
        for name, term in {"sio/si": si, "sio/di": di}.items():
            self._metrics[mode][name].append(self.accelerator.gather(term.detach()).mean().item())
        accumulation_steps = self.current_gradient_accumulation_steps if mode == "train" else 1
        return loss + (self.si * si + self.di * di) / accumulation_steps

    def _tokenize_variants(self, prompt: Any) -> list[list[int]]:
        """Returns the prompt as it came, then other orders. All completions of a question get the same."""
        rng = rng_of("trl", self.args.seed, self.state.global_step, str(prompt))
        prompts = [prompt]
        for _ in range(_BASE_ATTEMPTS + _ATTEMPTS_PER_VARIANT * self.variants):
            variant = self.vary(prompt, rng)
            if variant not in prompts:
                prompts.append(variant)
            if len(prompts) == self.variants:
                return list(self._tokenize_prompts(prompts)[0])
        raise UserError(f"A prompt has only {len(prompts)} distinct variants, not {self.variants}.")

    def _consistency_losses(self, inputs: dict[str, Any]) -> Tensor:
        """Returns SI and DI, each a mean over a completion's tokens and then over the completions.

        Tokens that a tool wrote are left out.
        """
        variant_ids = inputs["variant_ids"]
        completions = inputs["completion_ids"]
        mask = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        lengths = mask.sum(1, keepdim=True).clamp_min(1)
        token_weights = (mask / lengths / len(completions))[mask]

        hidden = self._hidden_states(self._decoder, variant_ids, completions)[:, mask]
        reference = None
        if self.di:
            with torch.no_grad(), self._as_reference():
                reference = self._hidden_states(self._reference_decoder, variant_ids, completions)[:, mask]

        losses = token_weights.new_zeros(2)
        for chunk in self._head.chunks(len(token_weights), self.variants):
            chunk_reference = None if reference is None else reference[:, chunk]
            # Checkpointing means that no [T, V] tensor is kept for the backward pass.
            by_token = checkpoint(self._token_losses, hidden[:, chunk], chunk_reference, use_reentrant=False)
            losses = losses + by_token @ token_weights[chunk]
        return losses

    def _token_losses(self, hidden: Tensor, reference: Tensor | None) -> Tensor:
        """Maps the policy's and the reference's hidden states, [N, T, H], to SI and DI, [2, T]."""
        reference_log_probs = None
        with self.accelerator.autocast():
            log_probs = self._head.prior(hidden).log_softmax(-1)
            if reference is not None:
                with torch.no_grad(), self._as_reference():
                    reference_log_probs = self._reference_head.prior(reference).log_softmax(-1)
        si = generalized_jsd(log_probs)
        if reference_log_probs is None:
            return torch.stack([si, torch.zeros_like(si)])
        return torch.stack([si, distributional_inconsistency(log_probs, reference_log_probs)])

    def _hidden_states(
        self, decoder: Any, variant_ids: Sequence[Sequence[list[int]]], completions: Tensor
    ) -> Tensor:
        """Returns the state that predicts each completion token under each variant, [N, completions, T, H].

        Rows are padded on the right, where no real token attends, so they need no attention mask.
        """
        completion_length = completions.shape[1]
        by_variant = []
        for prompts in zip(*variant_ids, strict=True):
            rows = [
                torch.cat([completion.new_tensor(prompt), completion[:-1]])
                for prompt, completion in zip(prompts, completions, strict=True)
            ]
            with self.accelerator.autocast():
                hidden = decoder(input_ids=pad_sequence(rows, batch_first=True), use_cache=False)[0]
            predicting = [
                states[len(prompt) - 1 :][:completion_length]
                for states, prompt in zip(hidden, prompts, strict=True)
            ]
            by_variant.append(torch.stack(predicting))
        return torch.stack(by_variant)

    def _as_reference(self) -> AbstractContextManager[None]:
        """Switches a PEFT model to TRL's reference adapter, or to none if TRL made none."""
        if not is_peft_model(self.model):
            return nullcontext()
        return use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
