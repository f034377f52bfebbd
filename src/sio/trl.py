"""TRL's `GRPOTrainer`, with the SI and DI losses added to its own.

TRL samples, rewards and steps as it always does. Each completion is then teacher-forced under other orders of
its prompt's demonstrations. There is no value head, so the prior and the posterior are the one policy.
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


def shuffle_demonstrations(prompt: Any, rng: random.Random) -> Any:
    """Reorders the user and assistant exchanges that come before the last turn."""
    turns = [] if isinstance(prompt, str) else [turn for turn in prompt if turn["role"] != "system"]
    if len(turns) < 5 or [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2) + [
        "user"
    ]:
        raise UserError(
            "To be reordered, a prompt must be chat turns: two or more user and assistant exchanges, then "
            "the question. For any other shape, pass vary=, a function from (prompt, rng) to a prompt."
        )
    exchanges = [turns[start : start + 2] for start in range(0, len(turns) - 1, 2)]
    rng.shuffle(exchanges)
    system = [turn for turn in prompt if turn["role"] == "system"]
    return [*system, *(turn for exchange in exchanges for turn in exchange), turns[-1]]


class SIOTrainer(GRPOTrainer):
    """Takes `GRPOTrainer`'s arguments, and the weights `si` and `di`. With both zero, it is `GRPOTrainer`."""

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
        self.si, self.di, self.variants, self.vary = si, di, variants, vary
        if not (si or di):
            return
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise UserError("SIOTrainer reads the model's head directly, so it cannot be sharded. Use DDP.")
        disable_dropout_in_model(self.model)  # or a prompt would disagree with itself
        self._decoder, self._head = decoder_of(self.model), Head(self.model)
        reference = self._decoder, self._head
        if di and self.ref_model is not None:
            reference = decoder_of(self.ref_model), Head(self.ref_model)
        elif di and not is_peft_model(self.model):
            reference = deepcopy(reference)
        self._reference_decoder, self._reference_head = reference

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        if self.si or self.di:
            batch["variant_ids"] = [self._variants_of(row["prompt"]) for row in inputs]
        return batch

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        loss: Tensor = super().compute_loss(model, inputs, *args, **kwargs)
        if not (self.si or self.di):
            return loss
        si, di = self._consistency(inputs)
        mode = "train" if self.model.training else "eval"
        for name, term in {"sio/si": si, "sio/di": di}.items():
            self._metrics[mode][name].append(self.accelerator.gather(term.detach()).mean().item())
        steps = self.current_gradient_accumulation_steps if mode == "train" else 1
        return loss + (self.si * si + self.di * di) / steps

    def _variants_of(self, prompt: Any) -> list[list[int]]:
        """The prompt as it came, then others that differ. A question's completions all get the same."""
        prompts, rng = [prompt], rng_of("trl", self.args.seed, self.state.global_step, str(prompt))
        for _ in range(20 * self.variants + 100):
            if (other := self.vary(prompt, rng)) not in prompts:
                prompts.append(other)
            if len(prompts) == self.variants:
                return list(self._tokenize_prompts(prompts)[0])
        raise UserError(f"A prompt has only {len(prompts)} distinct variants, not {self.variants}.")

    def _consistency(self, inputs: dict[str, Any]) -> Tensor:
        """SI and DI, each a mean over a completion's tokens, less tools' output, then over completions."""
        completions = inputs["completion_ids"]
        mask = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        shares = (mask / mask.sum(1, keepdim=True).clamp_min(1) / len(mask))[mask]
        hidden = self._states(self._decoder, inputs["variant_ids"], completions)[:, mask]
        reference = None
        if self.di:
            with torch.no_grad(), self._as_reference():
                reference = self._states(self._reference_decoder, inputs["variant_ids"], completions)[:, mask]
        total = shares.new_zeros(2)
        for chunk in self._head.chunks(len(shares), self.variants):
            frozen = None if reference is None else reference[:, chunk]
            # Checkpointed, so that no tokens x vocabulary tensor waits for the backward pass.
            total = (
                total + checkpoint(self._terms, hidden[:, chunk], frozen, use_reentrant=False) @ shares[chunk]
            )
        return total

    def _terms(self, hidden: Tensor, reference: Tensor | None) -> Tensor:
        with self.accelerator.autocast():
            log_probs = self._head.prior(hidden).log_softmax(-1)
            with torch.no_grad(), self._as_reference():
                base = None if reference is None else self._reference_head.prior(reference).log_softmax(-1)
        si = generalized_jsd(log_probs)
        return torch.stack(
            [si, torch.zeros_like(si) if base is None else distributional_inconsistency(log_probs, base)]
        )

    def _states(
        self, decoder: Any, variant_ids: Sequence[Sequence[list[int]]], completions: Tensor
    ) -> Tensor:
        """[N, completions, T, H]: what predicts each token. Padding comes last, where nothing reads it."""
        length, states = completions.shape[1], []
        for prompts in zip(*variant_ids, strict=True):
            rows = [
                torch.cat([own.new_tensor(p), own[:-1]]) for p, own in zip(prompts, completions, strict=True)
            ]
            with self.accelerator.autocast():
                hidden = decoder(input_ids=pad_sequence(rows, batch_first=True), use_cache=False)[0]
            states.append(
                torch.stack([h[len(p) - 1 :][:length] for h, p in zip(hidden, prompts, strict=True)])
            )
        return torch.stack(states)

    def _as_reference(self) -> AbstractContextManager[None]:
        if not is_peft_model(self.model):
            return nullcontext()
        return use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
