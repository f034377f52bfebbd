"""Training on sentences, tool calls, citations and rankings."""

import json
import random
import re

import pytest
import torch

import sio
from sio import UserError
from sio.backends.sampling import SampledResponse
from sio.meaning import GradedText, LocalComparer
from sio.model.prompt_encoder import PromptEncoder
from sio.model.settings import MemoryConfig
from sio.model.source import ModelSource
from sio.prompts.question import Question
from sio.training.batch import Batch
from sio.training.comparer import TrainingComparer
from sio.training.groups import restore_group
from sio.training.numbering import citing_right_item
from sio.training.resolve import resolve
from sio.training.rollout import Replay, RolloutCollector
from sio.training.schedule import Schedule

import tiny
from conftest import QUICK_GENERATION, log, write_rows
from oracle import Oracle

ITEMS = ["best", "fair", "poor", "worst"]
TEMPLATE = "{% for item in items %}[{{ loop.index }}] {{ item }}\n{% endfor %}What is {{ name }}?"
GOLD = {
    "ranking": lambda number: " > ".join(f"[{number(item)}]" for item in ITEMS),
    "meaning": lambda number: f"It is blue [{number('best')}].",
    "json": lambda number: json.dumps({"colour": "blue", "source": number("best")}, separators=(",", ":")),
}


def task_of(folder, kind, gold=None):
    rows = []
    for n in range(60):
        items = random.Random(n).sample(ITEMS, len(ITEMS))
        answer = gold or GOLD[kind](lambda item, items=items: items.index(item) + 1)
        rows.append({"name": f"thing {n}", "items": items, "gold": answer})
    data = write_rows(folder / "rows.jsonl", rows)
    return sio.Task(data=data, template=TEMPLATE, reorder="items", target="gold", answer=kind)


def right_response(kind, prompt_text):
    """It is read from the prompt itself."""
    return GOLD[kind](lambda item: int(re.search(rf"\[(\d)\] {item}", prompt_text)[1]))


def compact(text):
    return text.replace(" ", "")


class Writes:
    """A sampler whose responses are a function of the prompt's text."""

    def __init__(self, respond):
        self.respond = respond

    def sample(self, requests, prompt_encoder, _):
        by_request = [self.respond(prompt_encoder.tokenizer.decode(request[0])) for request in requests]
        return [[SampledResponse(prompt_encoder.response(t), True) for t in texts] for texts in by_request]


def roll_out(base, task, name, policy=None, sampler=None, replay=None, **settings):
    fixed = {"model": str(base), "rollout.questions": 4, "rollout.variants": 3, "optimizer.groups": 4}
    fixed |= {"rollout.samples": 2, "rollout.format_reward": 0, "rollout.single_share": 0}
    recipe, (data,) = resolve(name, task, sio.Task(), fixed, settings)
    encoder = PromptEncoder(ModelSource(base), data)
    (questions,) = Schedule(recipe, [encoder], right_items_known=True).batches(0)
    (groups,) = RolloutCollector(recipe, policy, sampler, replay or Replay(0, {}), 0).roll_out([questions])
    return recipe, questions, [restore_group(group.stored()) for group in groups]


@pytest.mark.parametrize("kind", GOLD)
def test_fine_tuning_is_on_each_variants_own_numbering_and_on_nothing_else(base, tmp_path, kind):
    policy = tiny.policy("llama")
    objective = {"si": 5, "di": 1, "focus": 0}
    recipe, questions, groups = roll_out(
        base, task_of(tmp_path, kind), "focused", policy, objective=objective
    )
    losses = Batch(policy, groups, recipe.objective, MemoryConfig()).backward(1)

    oracle = Oracle("llama", policy)
    expected = 0
    for tokenized, group in zip(questions, groups, strict=True):
        assert len(group.responses) > 1
        for prompt, (index,) in zip(tokenized.prompts, group.label_of_answer, strict=True):
            ids = group.responses[index]
            assert compact(tokenized.prompt_encoder.decode(ids)) == compact(right_response(kind, prompt.text))
            expected -= oracle.label_log_probs([prompt.ids], [ids])[0, 0] / len(ids) / len(tokenized.prompts)
    assert recipe.objective.total(losses) == pytest.approx(expected.item(), rel=1e-4)
    wanted = torch.autograd.grad(expected, list(oracle.trained.values()))
    for (key, tensor), gradient in zip(policy.trainable().items(), wanted, strict=True):
        assert (tensor.grad - gradient).norm() < 3e-4 * gradient.norm(), key


@pytest.mark.parametrize("kind", GOLD)
def test_a_response_that_follows_its_items_is_rewarded_and_not_punished(base, tmp_path, kind):
    policy = tiny.policy("llama")
    sampler = Writes(lambda prompt: [right_response(kind, prompt), "It is not blue."])
    replay = Replay(2, {})
    recipe, questions, groups = roll_out(base, task_of(tmp_path, kind), "sio", policy, sampler, replay)
    for tokenized, group in zip(questions, groups, strict=True):
        assert group.rewards.tolist() == [1, 0] * 3 + [1]
        replayed_under = tokenized.prompts[group.scored[:, -1].int().argmax()]
        replayed = tokenized.prompt_encoder.decode(group.responses[-1])
        assert compact(replayed) == compact(right_response(kind, replayed_under.text))
    assert not replay.correct
    losses = Batch(policy, groups, recipe.objective, MemoryConfig()).backward(1)
    assert losses["si"] == losses["di"] == 0


def test_a_ranker_that_copies_the_order_earns_only_what_chance_gives(base, tmp_path):
    sampler = Writes(lambda _: ["[1] > [2] > [3] > [4]"] * 2)
    _, questions, groups = roll_out(base, task_of(tmp_path, "ranking"), "sio", sampler=sampler)
    for tokenized, group in zip(questions, groups, strict=True):
        assert group.rewards[::2].tolist() == ["[1] best" in prompt.text for prompt in tokenized.prompts]


def test_sentences_are_rewarded_by_meaning_and_stay_consistent_if_they_cite_nothing(
    base, tmp_path, monkeypatch
):
    monkeypatch.setattr(LocalComparer, "_grade", lambda _, answers: ["blue" in a.response for a in answers])
    policy = tiny.policy("llama")
    sampler = Writes(lambda _: ["Its colour is blue.", "It is red."])
    replay = Replay(2, {})
    task = task_of(tmp_path, "meaning", "It is blue.")
    recipe, _, groups = roll_out(base, task, "sio", policy, sampler, replay)
    assert all(group.rewards.tolist() == [1, 0] * 3 + [1] for group in groups)
    assert Batch(policy, groups, recipe.objective, MemoryConfig()).backward(1)["si"] > 0


def test_a_tools_free_text_is_rewarded_by_meaning(base, tmp_path, monkeypatch):
    def call(name, query):
        return json.dumps({"name": name, "arguments": {"query": query}})

    monkeypatch.setattr(LocalComparer, "_compare", lambda _, pairs: ["hotel" not in str(p) for p in pairs])
    tools = [{"name": name, "description": name, "parameters": {}} for name in ("search", "book", "mail")]
    gold = call("search", "the weather in Oslo today")
    rows = [{"question": f"What is it {n}?", "tools": tools, "answer": gold} for n in range(60)]
    task = sio.Task(data=write_rows(tmp_path / "rows.jsonl", rows), reorder="tools", answer="tool")
    reworded = "what the weather is in Oslo today"
    calls = [call("search", reworded), call("search", "the hotels in Oslo today"), call("book", reworded)]
    _, _, groups = roll_out(base, task, "sio", sampler=Writes(lambda _: calls), rollout={"samples": 3})
    assert all(group.rewards.tolist() == [1, 0, 0] * 3 and not group.positional for group in groups)


def test_a_garbled_sample_is_wrong_but_a_task_in_another_language_is_refused():
    german = "Die Hauptstadt ist eine sehr schöne und große Stadt mit vielen alten Häusern."
    answers = [GradedText("What is the capital?", text, ["Paris"]) for text in (german, "It is Paris.")]
    assert TrainingComparer().is_correct(answers) == [False, True]
    with pytest.raises(UserError, match="only in English"):
        TrainingComparer().is_correct([GradedText("What is the capital?", "Paris", [german])])


def test_the_teachers_citation_of_its_one_item_names_that_item_in_the_list(base, tmp_path):
    _, (data,) = resolve("sio", task_of(tmp_path, "meaning"), sio.Task(), {"model": str(base)})
    question = Question("Q", solution="It is blue [1].", items=tuple(ITEMS), right_item=2)
    assert citing_right_item(data, question).solution == "It is blue [3]."


@pytest.mark.slow
def test_rankings_are_fine_tuned_by_default_and_refused_without_labels(base, tmp_path):
    task = task_of(tmp_path, "ranking")
    with pytest.raises(UserError, match="nothing to train on"):
        sio.train(base, task=task, no_labels=True, dry_run=True)
    run = sio.train(base, task=task, settings=QUICK_GENERATION, out=tmp_path / "run")
    assert all(step["sft"] > 0 for step in log(run.folder, "step"))
    assert run.before["self_inconsistency"] is run.after["self_inconsistency"] is None


@pytest.mark.parametrize(("kind", "is_measured"), [("ranking", False), ("text", True)])
def test_an_audit_measures_no_self_inconsistency_on_rankings(base, tmp_path, kind, is_measured):
    task = task_of(tmp_path, kind, gold=None if kind == "ranking" else "blue")
    evaluation = sio.evaluate(base, task=task, limit=3, variants=2, max_new_tokens=3)
    assert [record.self_inconsistency is not None for record in evaluation.records] == [is_measured] * 3
