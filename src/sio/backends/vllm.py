"""Sampling from the posterior with vLLM, in this process and on the policy's own device.

vLLM refuses adapters with trained norms, and ignores or refuses one on the head. So the engine gets the whole
policy as merged weights, and a probe then checks that it holds what the trainer does.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from traceback import format_exception
from typing import Any

import torch

from sio.backends.sampling import SampledResponse, SamplingRequest
from sio.model.merging import all_weights, check_mergeable
from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.support import processes
from sio.support.errors import UserError
from sio.support.progress import log

_PROBE_TOKENS = 128


class VllmSampler:
    rows = 1024

    def __init__(self, policy: Policy, source: ModelSource, arguments: Mapping[str, Any]) -> None:
        self.policy, self.source, self.arguments = policy, source, arguments
        self._sleeps = bool(arguments.get("enable_sleep_mode", policy.device.type == "cuda"))
        self._asleep = False
        self._synced: list[int] | None = None
        if processes.count() > 1:  # engines start together, and a process may never get a question
            with self._awake():
                self.engine.reset_prefix_cache()

    def sample(
        self, requests: Sequence[SamplingRequest], prompt_encoder: PromptEncoder, max_new_tokens: int
    ) -> list[list[SampledResponse]]:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        # One request for each response: under `n`, neighbouring seeds would share their streams.
        rows = [
            (r.prompt, t, seed) for r in requests for t, seed in zip(r.temperatures, r.seeds, strict=True)
        ]
        fixed = {
            "max_tokens": max_new_tokens,
            "ignore_eos": True,
            "stop_token_ids": sorted(prompt_encoder.stop_ids),
            "stop": prompt_encoder.stop_text,
            "detokenize": prompt_encoder.stop_text is not None,
        }
        try:
            asked = [SamplingParams(temperature=t, seed=seed, **fixed) for _, t, seed in rows]
        except VLLMValidationError as error:
            raise UserError(f"vLLM refused a setting: {error}") from None
        with self._awake():
            # In-place changes raise a tensor's version, so the engine cannot be left behind.
            if self._synced != (versions := [tensor._version for tensor in self.policy.trainable().values()]):
                self.sync()
                self.check(requests[0].prompt[-_PROBE_TOKENS:])
                self._synced = versions
            prompts = [{"prompt_token_ids": list(prompt)} for prompt, _, _ in rows]
            outputs = self.engine.generate(prompts, asked, use_tqdm=False)
        responses = (_response(tuple(output.outputs[0].token_ids), prompt_encoder) for output in outputs)
        return [[next(responses) for _ in request.seeds] for request in requests]

    def sync(self) -> None:
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": all_weights(self.policy)})
        self.engine.reset_prefix_cache()  # it is keyed by tokens, and knows nothing of weights

    @torch.no_grad()
    def check(self, probe: TokenIds) -> float:
        """The mean gap between the engine's log-probs and the trainer's. More than rounding is an error."""
        from vllm import SamplingParams

        asked = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        (output,) = self.engine.generate([{"prompt_token_ids": list(probe)}], asked, use_tqdm=False)
        theirs = [
            found[token].logprob for token, found in zip(probe[1:], output.prompt_logprobs[1:], strict=True)
        ]
        states, rows = self.policy.backbone.states([(probe[:1], probe[1:])])
        ours = self.policy.head.log_probs(states, rows, rows.new_tensor(probe[1:]))
        gap = float((ours - ours.new_tensor(theirs)).abs().mean())
        exact = self.policy.model.dtype == self.engine.model_config.dtype == torch.float32
        if not gap < (0.01 if exact else 0.2):
            raise UserError(
                f"vLLM does not hold the trained policy: its log-probs are off by {gap:.2g} a token. "
                "Use --sampler local for this model."
            )
        log.debug("vLLM's log-probs are within %.1e of the trainer's.", gap)
        return gap

    @cached_property
    def engine(self) -> Any:
        """Started on first use, so a choice task in one process never pays for it."""
        check_mergeable(self.source.config, "Use --sampler local.")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over in memory
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        from vllm import LLM

        log.info("Starting vLLM.")
        torch.cuda.empty_cache()
        defaults = {
            "dtype": str(self.policy.model.dtype).removeprefix("torch."),
            "gpu_memory_utilization": 0.5,
            "max_model_len": -1,
            "enable_sleep_mode": self._sleeps,
            "trust_remote_code": self.source.trust_remote_code,
        }
        unties = self.policy.head.value is not None
        required = {
            "model": self.source.base,
            "revision": self.source.revision,
            "load_format": "dummy",  # `sync` brings every weight
            "generation_config": "vllm",  # and not the model's own top-k and penalties
            "tensor_parallel_size": 1,
            "distributed_executor_backend": "external_launcher" if processes.count() > 1 else "uni",
        } | ({"hf_overrides": _untied} if unties else {})
        try:
            return LLM(**defaults | dict(self.arguments) | required)
        except (TypeError, ValueError) as error:
            raise UserError(f"vLLM did not start: {error}") from None
        except AssertionError as error:
            if not (unties and "tie_word_embeddings" in "".join(format_exception(error))):
                raise
            raise UserError(
                "vLLM runs this architecture only with a tied head, and the value head unties it. "
                "Use --sampler local, or train with --set adapter.value_head=false."
            ) from None

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """On a GPU, the engine and the update take turns with the memory."""
        if self._asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up()
            self._asleep = False
        yield
        if self._sleeps:
            self.engine.sleep(level=1)
            self._asleep = True


def _untied(config: Any) -> Any:
    """A tied engine would skip the head, and with it the value head."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def _response(ids: TokenIds, prompt_encoder: PromptEncoder) -> SampledResponse:
    end = next((n for n in range(1, len(ids) + 1) if prompt_encoder.finished(ids[max(0, n - 2) : n])), None)
    return SampledResponse(ids[:end], end is not None)
