"""`python -m benchmarks.gpu_speed DEVICE` times one group of the paper's run, on a random model."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import scoring
from benchmarks.gpu_training import FallbackLog, print_figures
from benchmarks.sampling import sample_responses
from benchmarks.sizes import SIZES, BenchmarkSize, random_model, random_sequences
from benchmarks.timing import flops_per_token, large_matmuls, synchronized_time
from sio.model.policy import Policy
from sio.training.batch import Batch
from sio.training.groups import SampledGroup
from sio.training.recipe import read_recipe, shipped
from sio.training.terms import Objective

_TYPICAL_RESPONSE_TOKENS = 512
"""An assumption. The paper gives only the limit on a response's length, which is the size's own."""
_WARM_UP_TOKENS = 4
_REFERENCE_SHARE_OF_UPDATE = 1 / 3
_SECONDS_PER_HOUR = 3600


def _seconds(size: BenchmarkSize, work: Callable[[], Any], warm_up: bool = True) -> float:
    if warm_up:  # the first call compiles
        work()
    started = synchronized_time(size)
    work()
    return synchronized_time(size) - started


def _matmul_throughput(size: BenchmarkSize) -> float:
    matmuls = large_matmuls(size)
    return matmuls.flops / _seconds(size, matmuls.run)


def _seconds_per_decoding_step(policy: Policy, size: BenchmarkSize, variants: int) -> float:
    sample = partial(sample_responses, policy, random_sequences(variants, size.prompt_tokens))
    sample(replace(size, response_tokens=_WARM_UP_TOKENS))
    return _seconds(size, partial(sample, size), warm_up=False) / size.response_tokens


def _time_update(policy: Policy, size: BenchmarkSize, recipe: Mapping[str, Any]) -> tuple[float, float]:
    """Returns the seconds and the FLOPs of one epoch. Recomputed activations are not counted."""
    variants = recipe["rollout"]["variants"]
    prompts = random_sequences(variants, size.prompt_tokens)
    responses = random_sequences(size.responses, size.response_tokens, seed=1)
    sampled_under = [index % variants for index in range(size.responses)]
    rewards = sampled_under  # any that differ will do
    temperatures = [1.0] * size.responses
    group = SampledGroup(prompts, responses, rewards, sampled_under, temperatures)
    batch = Batch(policy, [group], Objective.parse(recipe["objective"]), size.memory)
    batch.keep_reference = True

    per_token = flops_per_token(policy.model)
    response_tokens = size.responses * size.response_tokens
    forward_flops = variants * (size.prompt_tokens * per_token.layers + response_tokens * per_token.total)
    return _seconds(size, partial(batch.backward, 1)), 2 * forward_flops


def _hours_for_run(
    recipe: Mapping[str, Any], size: BenchmarkSize, update_seconds: float, sampling_seconds: float
) -> float:
    """Scales one group's times up to the whole run, without validation."""
    rollout = recipe["rollout"]
    groups = rollout["iterations"] * rollout["questions"] * len(recipe["tasks"])
    responses_per_group = rollout["variants"] * rollout["samples"] + rollout["replay"]
    epoch_seconds = update_seconds * responses_per_group / size.responses
    training_seconds = epoch_seconds * (recipe["optimizer"]["epochs"] + _REFERENCE_SHARE_OF_UPDATE)
    return groups * (training_seconds + sampling_seconds) / _SECONDS_PER_HOUR


def measure_speed(size: BenchmarkSize) -> None:
    fallbacks = FallbackLog()
    recipe = read_recipe(shipped("paper-qwen3-4b"))
    throughput = _matmul_throughput(size)
    device_name = torch.cuda.get_device_name() if size.device == "cuda" else "CPU"
    print_figures(name=device_name, matmul_tflops=throughput / 1e12)

    policy = Policy(random_model(size), size.adapter)
    policy.backbone.checkpoint_layers()
    typical = replace(size, response_tokens=min(_TYPICAL_RESPONSE_TOKENS, size.response_tokens // 2))
    step_seconds = _seconds_per_decoding_step(policy, typical, recipe["rollout"]["variants"])
    print_figures(sampling_seconds_per_step=step_seconds)

    for case in (typical, size):
        update_seconds, flops = _time_update(policy, case, recipe)
        packed_seconds = _seconds(case, scoring.with_sio(case, policy).run)
        unpacked_seconds = _seconds(case, scoring.with_one_row_per_response(case, policy).run)
        sampling_seconds = step_seconds * case.response_tokens
        figures = {
            "update_seconds": update_seconds,
            "update_share_of_throughput": flops / update_seconds / throughput,
            "scoring_gain_over_one_row_per_response": unpacked_seconds / packed_seconds,
            "hours_for_the_paper": _hours_for_run(recipe, case, update_seconds, sampling_seconds),
        }
        print_figures(**{f"responses_of_{case.response_tokens}_tokens": figures})
    fallbacks.check_none()


if __name__ == "__main__":
    measure_speed(SIZES["gpu" if sys.argv[1] == "cuda" else "tiny"])
