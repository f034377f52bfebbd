import pytest
import torch

from sio import Task
from sio.data.dataset import load_task
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.training.terms.calibrated import CalibratedDi, calibrate

import tiny
from oracle import Oracle


def test_a_label_bias_that_hides_every_answer_is_taken_out():
    signal = torch.tensor([[0.0, 1], [1, 0], [0, 1], [1, 0]])
    biases = torch.tensor([[9.0, 0], [3, 0]])
    peers = (signal[:, None] + biases).log_softmax(-1)
    assert peers.argmax(-1).unique().tolist() == [0]
    for log_probs, expected in zip(peers, signal.log_softmax(-1), strict=True):
        torch.testing.assert_close(calibrate(log_probs, peers, [1, 1]), expected.expand(2, 2))
    assert calibrate(peers[0], peers[:1], [1, 3]).exp()[0].tolist() == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize("moving", [False, True])
def test_references_come_from_the_base_model_or_the_policy_one_draw_at_a_time(base, reviews, moving):
    prompt_encoder = PromptEncoder(ModelSource(base), load_task(Task(data=reviews, shots=2)))
    trained = tiny.policy("llama")
    items = [
        prompt_encoder.tokenize_question(question, 2, 1, index // 2)
        for index, question in enumerate(prompt_encoder.data.train[:4])
    ]
    oracle = Oracle("llama", trained if moving else tiny.Policy(tiny.model("llama")))
    scores = torch.stack([oracle.label_log_probs(item.ids, prompt_encoder.labels) for item in items])
    counts = torch.tensor(
        [1.0 + sum(q.target == label for q in prompt_encoder.data.demonstration) for label in ("bad", "good")]
    )
    for index, got in enumerate(CalibratedDi(moving_reference=moving).prepare(trained, items, 10_000)):
        expected = scores[index] - scores[index // 2 * 2 :][:2].mean(0) + counts.log()
        torch.testing.assert_close(
            expected.new_tensor(got.by_variant), expected.log_softmax(-1), atol=1e-4, rtol=0
        )
