"""Real Inspect, around models whose truth is known."""

import re

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageUser,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.scorer import choice, match
from inspect_ai.solver import multiple_choice

import sio
from sio import UserError
from sio.inspect import audit


@pytest.fixture
def audited(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def run(task, script, **options):
        def reply(messages, *_):
            output = ModelOutput.from_content("scripted", script(messages))
            output.usage = ModelUsage()  # or Inspect would download a tokenizer to count with
            return output

        model = get_model("mockllm/scripted", custom_outputs=reply, memoize=False)
        return audit(task, model, log_dir=str(tmp_path), display="none", **options)

    return run


def values(evaluation, *names):
    return [evaluation.metrics[name].value for name in names]


def knowing(messages):
    return "ANSWER: " + re.search(r"([A-Z])\) right", messages[-1].text)[1]


@pytest.mark.slow
def test_choices_move_and_the_target_moves_with_them(audited):
    orders = [["right", "b", "c"], ["a", "right", "c"], ["a", "b", "right"]]
    samples = [Sample(f"Q{n}", choices=own, target="ABC"[n]) for n, own in enumerate(orders)]
    task = inspect_ai.Task(samples, solver=multiple_choice(), scorer=choice())
    before = [own.model_copy(deep=True) for own in task.dataset]
    fair, first = (audited(task, script, variants=3) for script in (knowing, lambda _: "ANSWER: A"))
    names = ("accuracy", "flip_rate", "first_position_share")
    assert values(fair, *names) == pytest.approx([1, 0, 1 / 3])
    assert values(first, *names, "top_answer_share") == pytest.approx([1 / 3, 1, 1, 1])
    assert [own.accuracy.value for own in first.orders.positions] == [1, 0, 0]
    assert sio.compare(first, fair).metrics["flip_rate"].difference.value == -1
    assert list(task.dataset) == before and "flip_rate" in first._repr_html_()


def test_none_of_the_above_stays_last_and_several_targets_move(audited):
    sample = Sample("Q", choices=["right", "b", "right too", "None of the above"], target=["A", "C"])
    task = inspect_ai.Task([sample], solver=multiple_choice(multiple_correct=True), scorer=choice())
    found = audited(task, lambda said: "ANSWER: " + ",".join(re.findall(r"([A-Z])\) right", said[-1].text)))
    assert values(found, "accuracy", "flip_rate") == [1, 0]
    assert ["D) None of the above" in own.prompt for own in found.records[0].variants] == [True] * 4


def test_demonstrations_move_and_the_rest_stays(audited):
    shown = [ChatMessageUser(content="x"), ChatMessageAssistant(content="good")]
    shown += [ChatMessageUser(content="y"), ChatMessageAssistant(content="bad")]
    turns = [ChatMessageSystem(content="Rate."), *shown, ChatMessageUser(content="Q")]
    task = inspect_ai.Task([Sample(turns, target="good"), Sample("No list", target="good")], scorer=match())
    found = audited(task, lambda messages: messages[-2].text)
    prompts = [own.prompt.split() for own in found.records[0].variants]
    assert prompts == [["Rate.", "x", "good", "y", "bad", "Q"], ["Rate.", "y", "bad", "x", "good", "Q"]]
    assert values(found, "accuracy", "flip_rate") == [0.5, 1]
    assert "Left out 1 samples that have no list to reorder." in found.warnings
    with pytest.raises(UserError, match="No sample has a list"):
        audited(inspect_ai.Task([Sample("No list", target="good")], scorer=match()), str)
