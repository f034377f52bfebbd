"""Samples responses from the posterior with vLLM, in this process and on the policy's device.

vLLM refuses adapters with trained norms, and ignores or refuses an adapter on the head. So the engine gets
the whole policy as merged weights, and a probe then checks that it computes what the trainer does.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from traceback import format_exception
from typing import Any

import torch

from sio.backends.sampling import SampledResponse, SamplingRequest
from sio.model.merging import all_weights
from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.support import processes
from sio.support.errors import UserError
from sio.support.progress import log

_PROBE_TOKENS = 128
_MAX_GAP = 0.01
"""The largest mean difference in a token's log-prob that rounding in float32 explains."""
_MAX_HALF_PRECISION_GAP = 0.2
_GPU_MEMORY_SHARE = 0.5


class VllmSampler:
    """A `Sampler` that keeps a vLLM engine in step with the policy. `arguments` go to `vllm.LLM`."""

    rows = 1024

    def __init__(self, policy: Policy, source: ModelSource, arguments: Mapping[str, Any]) -> None:
        self.policy = policy
        self.source = source
        self.arguments = arguments
        self._sleeps = bool(arguments.get("enable_sleep_mode", policy.device.type == "cuda"))
        self._asleep = False
        self._synced_versions: list[int] | None = None
        # vLLM reads these once, so they are set before anything imports it.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over in memory
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        if processes.count() > 1:  # the engines must start together, and a process may never get a question
            with self._awake():
                self.engine.reset_prefix_cache()

    def sample(
        self, requests: Sequence[SamplingRequest], prompt_encoder: PromptEncoder, max_new_tokens: int
    ) -> list[list[SampledResponse]]:
        # Each response is a separate request to vLLM. Under `n`, neighbouring seeds would share streams.
        prompts = []
        sampling_params = []
        for prompt, temperatures, seeds in requests:
            for temperature, seed in zip(temperatures, seeds, strict=True):
                prompts.append({"prompt_token_ids": list(prompt)})
                sampling_params.append(_sampling_params(temperature, seed, prompt_encoder, max_new_tokens))

        with self._awake():
            # An in-place change raises a tensor's version, so no update can be missed.
            versions = [tensor._version for tensor in self.policy.trainable().values()]
            if versions != self._synced_versions:
                self.sync()
                self.check(requests[0].prompt[-_PROBE_TOKENS:])
                self._synced_versions = versions
            outputs = self.engine.generate(prompts, sampling_params, use_tqdm=False)
        responses = (_cut_at_stop(tuple(output.outputs[0].token_ids), prompt_encoder) for output in outputs)
        return [[next(responses) for _ in request.seeds] for request in requests]

    def sync(self) -> None:
        """Gives the engine the policy's current weights."""
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": all_weights(self.policy)})
        self.engine.reset_prefix_cache()  # it is keyed by tokens, and knows nothing of weights

    @torch.no_grad()
    def check(self, probe: TokenIds) -> float:
        """Returns the mean gap between the engine's and the policy's log-probs, or raises if it is large."""
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        (output,) = self.engine.generate([{"prompt_token_ids": list(probe)}], params, use_tqdm=False)
        engine_log_probs = [
            candidates[token].logprob
            for token, candidates in zip(probe[1:], output.prompt_logprobs[1:], strict=True)
        ]
        states, rows = self.policy.backbone.states([(probe[:1], probe[1:])])
        log_probs = self.policy.head.log_probs(states, rows, rows.new_tensor(probe[1:]))
        gap = float((log_probs - log_probs.new_tensor(engine_log_probs)).abs().mean())
        both_float32 = self.policy.model.dtype == self.engine.model_config.dtype == torch.float32
        if not gap < (_MAX_GAP if both_float32 else _MAX_HALF_PRECISION_GAP):
            raise UserError(
                f"vLLM does not hold the trained policy: its log-probs are off by {gap:.2g} a token. "
                "Use --sampler local for this model."
            )
        log.debug("vLLM's log-probs are within %.1e of the trainer's.", gap)
        return gap

    @cached_property
    def engine(self) -> Any:
        """The engine starts on first use, so a choice task in a single process never pays for it."""
        self._check_supported()
        from vllm import LLM

        log.info("Starting vLLM.")
        torch.cuda.empty_cache()
        try:
            return LLM(**self._engine_arguments())
        except (TypeError, ValueError) as error:
            raise UserError(f"vLLM did not start: {error}") from None
        except AssertionError as error:
            is_about_tying = "tie_word_embeddings" in "".join(format_exception(error))
            if self.policy.head.value is None or not is_about_tying:
                raise
            raise UserError(
                "vLLM runs this architecture only with a tied head, and the value head unties it. "
                "Use --sampler local, or train with --set adapter.value_head=false."
            ) from None

    def _check_supported(self) -> None:
        if self.source.quantised:  # the engine would expect packed weights, and `sync` gives plain ones
            raise UserError("vLLM cannot take merged weights for a quantised model. Use --sampler local.")
        device = self.policy.device
        # A lone engine takes the first visible GPU, whichever is current. A launcher's takes its rank's.
        if device.type == "cuda" and device.index and processes.count() == 1:
            raise UserError(
                f"vLLM runs on the first visible GPU, and the model is on {device}. Choose the GPU with "
                "CUDA_VISIBLE_DEVICES and pass --device cuda, or use --sampler local."
            )

    def _engine_arguments(self) -> dict[str, Any]:
        defaults = {
            "dtype": str(self.policy.model.dtype).removeprefix("torch."),
            "gpu_memory_utilization": _GPU_MEMORY_SHARE,
            "max_model_len": -1,  # the longest that fits in memory
            "enable_sleep_mode": self._sleeps,
            "trust_remote_code": self.source.trust_remote_code,
        }
        required: dict[str, Any] = {
            "model": self.source.base,
            "revision": self.source.revision,
            "load_format": "dummy",  # `sync` brings every weight
            "generation_config": "vllm",  # and not the model's top-k and penalties
            "tensor_parallel_size": 1,
            "distributed_executor_backend": "external_launcher" if processes.count() > 1 else "uni",
        }
        if self.policy.head.value is not None:
            required["hf_overrides"] = _untie_head
        return defaults | dict(self.arguments) | required

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """On a GPU, the engine and the optimiser take turns with the memory."""
        if self._asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up()
            self._asleep = False
        yield
        if self._sleeps:
            self.engine.sleep(level=1)
            self._asleep = True


def _sampling_params(
    temperature: float, seed: int, prompt_encoder: PromptEncoder, max_new_tokens: int
) -> Any:
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    try:
        return SamplingParams(
            temperature=temperature,
            seed=seed,
            max_tokens=max_new_tokens,
            ignore_eos=True,
            stop_token_ids=sorted(prompt_encoder.stop_ids),
            stop=prompt_encoder.stop_text,
            detokenize=prompt_encoder.stop_text is not None,
        )
    except VLLMValidationError as error:
        raise UserError(f"vLLM refused a setting: {error}") from None


def _untie_head(config: Any) -> Any:
    """An engine with tied embeddings would skip the head's weight, which holds the merged value head."""
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
    return config


def _cut_at_stop(ids: TokenIds, prompt_encoder: PromptEncoder) -> SampledResponse:
    """Ends the response where the local sampler would have. Only the last two tokens decide that."""
    for end in range(1, len(ids) + 1):
        if prompt_encoder.finished(ids[max(0, end - 2) : end]):
            return SampledResponse(ids[:end], finished=True)
    return SampledResponse(ids, finished=False)
