"""A benchmark is fair only if both sides do the same work. Nothing is timed here."""

import json
from dataclasses import replace

import pytest

import sio
from benchmarks.__main__ import all_benchmarks
from benchmarks.audit import sst2_task, tokenized_questions
from benchmarks.gpu_training import check_sampling
from benchmarks.sizes import SIZES, save_random_model

from conftest import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sst2")
    labels = ["negative", "positive"] * 20
    rows = [{"sentence": f"{number} is {label}", "label": label} for number, label in enumerate(labels)]
    write_rows(folder / "train.jsonl", rows[:20])
    write_rows(folder / "test.jsonl", rows[20:])
    tiny = replace(SIZES["tiny"], sst2=folder)
    return replace(tiny, model=save_random_model(tiny, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("name", ["iteration", "scoring", "sampling", "objective-16", "audit-trained"])
def test_a_peer_gives_what_sio_gives(size, name):
    from_sio, *from_peers = (contender(size).run() for contender in all_benchmarks(size)[name].values())
    assert len(from_sio) > 1 and from_peers
    assert all(from_peer == pytest.approx(from_sio, rel=1e-4) for from_peer in from_peers)
    if name != "audit-trained":  # its results are labels' numbers, which start at 0
        assert all(from_sio)


def test_a_peer_is_given_the_prompts_that_an_audit_asks(size, tmp_path):
    task = sst2_task(size, tmp_path)
    evaluation = sio.evaluate(size.model, task=task, variants=size.orders, limit=size.questions)
    asked = [[variant.prompt for variant in record.variants] for record in evaluation.records]
    assert [
        [prompt.text for prompt in question.prompts] for question in tokenized_questions(size, task)
    ] == asked


def test_the_gpu_check_samples_and_trains_in_every_iteration(size, tmp_path, capsys):
    check_sampling(size.model, "cpu", tmp_path)
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {
        "sampled_iterations": 2,
        "steps_on_samples": 4,
    }


@pytest.mark.parametrize("name", ["row", "row-zero-shot"])
def test_both_sides_answer_every_single_row(size, name):
    for contender in all_benchmarks(size)[name].values():
        answers = contender(size).run()
        assert len(answers) == size.questions and set(answers) <= {0, 1}
