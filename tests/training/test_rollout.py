"""Groups, rewards and replay, from scripted responses."""

import pytest

from sio import Task
from sio.backends.sampling import SampledResponse
from sio.data.dataset import load_task
from sio.model.prompt_encoder import PromptEncoder
from sio.model.source import ModelSource
from sio.training.resolve import resolve
from sio.training.rollout import Replay, RolloutCollector
from sio.training.schedule import Schedule

from conftest import write_rows


class Script:
    """A sampler that says the same things under every variant. None runs over the length limit."""

    def __init__(self, *texts):
        self.texts, self.requests = texts, []

    def sample(self, requests, prompt_encoder, max_new_tokens):
        self.requests += requests
        return [
            [
                SampledResponse(prompt_encoder.response(t), True) if t else SampledResponse((9,), False)
                for t in self.texts
            ]
            for _ in requests
        ]


@pytest.fixture
def setup(base, sums):
    settings = {"rollout.samples": 4, "rollout.temperatures": [0.8, 1.7], "rollout.replay": 3}
    recipe, (data,) = resolve(None, None, Task(data=sums, shots=2), {"model": str(base)}, settings)
    schedule = Schedule(recipe, [PromptEncoder(ModelSource(base), data)])
    return recipe, schedule, schedule.batches(0)[0][0]


def test_rewards_discards_and_replay(setup):
    recipe, _, item = setup
    gold, replay = item.question.target, Replay(3, {})
    script = Script(rf"So \boxed{{{gold}}}", f"A: {gold}", r"\boxed{-1}", None)
    collector = RolloutCollector(recipe, None, script, replay, 0)
    ((group,),) = collector.roll_out([[item]])
    assert group.rewards.tolist() == [1.2, 1.0, 0.2] * 2 + [1.2]
    assert group.temperatures.tolist() == pytest.approx([0.8, 1.1, 1.4] * 2 + [1.0])
    assert group.advantages().tolist() == pytest.approx((group.rewards - 6 / 7).tolist())
    assert collector.statistics() == {
        "accuracy_reward": 0.5,
        "format_reward": 0.5,
        "discarded": 0.25,
        "checker_failed": 0,
    }

    ((later,),) = RolloutCollector(recipe, None, Script(*[None] * 4), replay, 1).roll_out([[item]])
    assert {item.prompt_encoder.decode(ids) for ids in later.responses} == {
        item.question.solution,
        *script.texts[:2],
    }
    assert all(item.prompt_encoder.finished(ids) for ids in later.responses)
    assert later.scored.int().argmax(0).tolist() == [0, 1, 0]


def test_a_gold_response_without_a_thought_is_not_replayed_to_a_model_that_should_think(base, sums):
    prompt_encoder = PromptEncoder(ModelSource(base), load_task(Task(data=sums, shots=2, thinking=True)))
    assert Replay(3, {}).responses(prompt_encoder, prompt_encoder.data.train[0], 99) == []


def test_a_group_with_nothing_left_is_dropped(setup):
    recipe, _, item = setup
    assert RolloutCollector(recipe, None, Script(*[None] * 4), Replay(0, {}), 0).roll_out([[item]]) == [[]]


def test_no_two_responses_share_a_seed(setup):
    recipe, schedule, _ = setup
    script = Script(*[None] * 4)
    for iteration in (0, 1):
        RolloutCollector(recipe, None, script, Replay(0, {}), iteration).roll_out(schedule.batches(0))
    seeds = [seed for request in script.requests for seed in request.seeds]
    assert len(set(seeds)) == len(seeds) == 2 * 4 * 2 * 4


def test_every_question_is_asked_before_any_recurs(setup):
    _, schedule, item = setup
    train = item.prompt_encoder.data.train
    asked = [item.question for iteration in range(len(train)) for (item,) in schedule.batches(iteration)]
    assert set(asked[: len(train)]) == set(asked[len(train) : 2 * len(train)]) == set(train)


@pytest.mark.parametrize(("weight", "rewards"), [(None, [1.2, 0.2, 0]), (0.5, [1.7, 0.45, 0])])
def test_a_json_answer_earns_its_share_of_right_fields(base, tmp_path, weight, rewards):
    rows = [{"text": f"{n}", "slots": f'{{"a": {n}, "b": 1}}'} for n in range(60)]
    task = Task(data=write_rows(tmp_path / "a.jsonl", rows), target="slots", answer="json", shots=2)
    settings = {"rollout.samples": 3, "rollout.replay": 0} | (
        {"rollout.field_reward": weight} if weight else {}
    )
    recipe, (data,) = resolve("sio", None, task, {"model": str(base)}, settings)
    item = Schedule(recipe, [PromptEncoder(ModelSource(base), data)]).batches(0)[0][0]
    script = Script(item.question.target, '{"a": -1, "b": 1}', "b is 1")
    ((group,),) = RolloutCollector(recipe, None, script, Replay(0, {}), 0).roll_out([[item]])
    assert group.rewards.tolist() == pytest.approx(rewards * 2)
