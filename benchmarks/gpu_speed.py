"""python -m benchmarks.gpu_speed DEVICE: a group of the paper's run, on a random model of its shape."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import sampling, scoring
from benchmarks.gpu_training import FallBacks, report
from benchmarks.sizes import SIZES, Size, random_model, token_ids
from benchmarks.timing import flops_a_token, matrix_product, now
from sio.model.policy import Policy
from sio.training.batch import Batch
from sio.training.groups import SampledGroup
from sio.training.recipe import read_recipe, shipped
from sio.training.terms import Objective

_USUAL = 512
"""Tokens in a response. The paper gives only their limit, which is the size's own length."""


def _timed(size: Size, work: Callable[[], Any], warm_up: bool = True) -> float:
    if warm_up:  # which compiles
        work()
    started = now(size)
    work()
    return now(size) - started


def _update(policy: Policy, size: Size, recipe: Mapping[str, Any]) -> tuple[float, float]:
    """The seconds and the FLOPs of one epoch. Recomputed activations are not counted."""
    variants, (layers, head) = recipe["rollout"]["variants"], flops_a_token(policy.model)
    prompts, responses = (
        token_ids(variants, size.prompt_tokens),
        token_ids(size.responses, size.response_tokens, 1),
    )
    under = [number % variants for number in range(size.responses)]
    group = SampledGroup(prompts, responses, under, under, [1.0] * size.responses)
    batch = Batch(policy, [group], Objective.parse(recipe["objective"]), size.memory)
    batch.keep_reference = True
    tokens = size.responses * size.response_tokens
    flops = 2 * variants * (size.prompt_tokens * layers + tokens * (layers + head))
    return _timed(size, partial(batch.backward, 1)), flops


def _hours(recipe: Mapping[str, Any], size: Size, update: float, drawing: float) -> float:
    """Without validation. The reference's one pass counts as a third of an update."""
    rollout = recipe["rollout"]
    groups = rollout["iterations"] * rollout["questions"] * len(recipe["tasks"])
    members = (rollout["variants"] * rollout["samples"] + rollout["replay"]) / size.responses
    return groups * (update * members * (recipe["optimizer"]["epochs"] + 1 / 3) + drawing) / 3600


def measure(size: Size) -> None:
    fall_backs, product, paper = FallBacks(), matrix_product(size), read_recipe(shipped("paper-qwen3-4b"))
    rate = product.flops / _timed(size, product.run)
    del product
    report(name=torch.cuda.get_device_name() if size.device == "cuda" else "CPU", product_tflops=rate / 1e12)
    policy = Policy(random_model(size), size.adapter)
    policy.backbone.checkpoint_layers()
    usual = replace(size, response_tokens=min(_USUAL, size.response_tokens // 2))
    draw = partial(sampling.draw, policy, token_ids(paper["rollout"]["variants"], size.prompt_tokens))
    draw(replace(size, response_tokens=4))
    step = _timed(size, partial(draw, usual), warm_up=False) / usual.response_tokens
    report(sampling_seconds_a_step=step)
    for own in (usual, size):
        update, flops = _update(policy, own, paper)
        ours, theirs = (_timed(own, side(own, policy).run) for side in (scoring.ours, scoring.row_each))
        figures = {
            "update_seconds": update,
            "update_share_of_throughput": flops / update / rate,
            "scoring_gain_over_a_row_each": theirs / ours,
            "hours_for_the_paper": _hours(paper, own, update, step * own.response_tokens),
        }
        report(**{f"responses_of_{own.response_tokens}_tokens": figures})
    report(fall_backs=sorted(fall_backs.found))
    assert not fall_backs.found


if __name__ == "__main__":
    measure(SIZES["gpu" if sys.argv[1] == "cuda" else "tiny"])
