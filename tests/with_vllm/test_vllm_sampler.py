"""The sampler on a real vLLM engine. `make test-vllm` runs these."""

import pytest
import torch

import sio
from sio.backends.sampling import LocalSampler, SamplingRequest
from sio.backends.vllm import VllmSampler
from sio.data.dataset import load_task
from sio.model.policy import Policy
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import AdapterConfig
from sio.model.source import ModelSource

from engine import ARGUMENTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def setup(sums):
    source = ModelSource(MODEL)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    policy = Policy(source.base_model(device, torch.float32), AdapterConfig())
    prompt_encoder = PromptEncoder(source, load_task(sio.Task(data=sums, shots=2)))
    prompt = prompt_encoder.tokenize_question(prompt_encoder.data.test[0], 2, 16, "draw").ids[0]
    return (
        policy,
        prompt_encoder,
        prompt,
        VllmSampler(policy, source, ARGUMENTS | {"enable_sleep_mode": False}),
    )


@pytest.mark.parametrize(("part", "size"), [("proj.up", 0.3), ("offset", 0.05), ("value_head.up", 0.4)])
@torch.no_grad()
def test_the_probe_fails_until_each_part_is_synced(setup, part, size):
    policy, prompt_encoder, prompt, sampler = setup
    for tensor in (t for name, t in policy.trainable().items() if not name.endswith("down")):
        tensor.zero_()
    greedy = [SamplingRequest(prompt, [0.0], [0])]
    sampler.sample(greedy, prompt_encoder, 12)  # leaves the prompt in the engine's prefix cache
    generator = torch.Generator().manual_seed(0)
    for tensor in (t for name, t in policy.trainable().items() if name.endswith(part)):
        tensor += size * torch.randn(tensor.shape, generator=generator).to(tensor.device)
    with pytest.raises(sio.UserError, match="does not hold the trained policy") as stale:
        sampler.check(prompt)
    assert float(str(stale.value).split("off by ")[1].split()[0]) > 0.5, "far above bfloat16's noise"
    assert sampler.sample(greedy, prompt_encoder, 12) == LocalSampler(policy, 1).sample(
        greedy, prompt_encoder, 12
    )
    print(part, stale.value, "After the sync:", sampler.check(prompt))
    assert sampler.check(prompt) < 1e-3


def test_each_response_has_its_own_seed_temperature_and_end(setup):
    policy, prompt_encoder, prompt, sampler = setup
    policy.load({name: torch.zeros_like(tensor) for name, tensor in policy.trainable().items()})
    requests = [SamplingRequest(prompt, [0.0, 0.0, 2.0, 2.0, 2.0], [1, 2, 3, 4, 3])]
    ((cold, also_cold, hot, other, same),) = sampler.sample(requests, prompt_encoder, 24)
    assert cold == also_cold and hot == same and hot != other
    assert cold.finished and cold.ids[-1] in prompt_encoder.stop_ids
    assert not hot.finished and len(hot.ids) == 24
    with pytest.raises(sio.UserError, match="vLLM refused a setting: temperature"):
        sampler.sample([SamplingRequest(prompt, [3.0], [1])], prompt_encoder, 24)
