import pytest

from sio.model.codec import Codec
from sio.model.source import Source
from sio.training.resolve import resolve
from sio.training.schedule import Schedule


@pytest.mark.parametrize("how", ["shuffle", "rename"])
def test_a_draw_relabels_its_demonstrations_and_its_questions_alike(base, reviews, how):
    recipe, (data,) = resolve(
        "sft-si", {"model": str(base)}, None, {"data": reviews}, {"rollout.relabel": how}
    )
    schedule, dealt = Schedule(recipe, [Codec(Source(base), data)]), set()
    for iteration in range(8):
        (items,) = schedule.batches(iteration)
        pairs = [(item.question.text, item.question.target) for item in items]
        pairs += [
            pair for item in items for variant in item.variants for pair in variant.prompt.demonstrations
        ]
        # A review's last word is its true label.
        mapping = frozenset((text.split()[-1], label) for text, label in pairs)
        assert len(mapping) == 2 and {label for _, label in mapping} == set(items[0].codec.data.rule.labels)
        assert all(item.gold() in item.labels for item in items)
        dealt.add(mapping)
    assert len(dealt) == (2 if how == "shuffle" else 8)
    assert all(question.text.endswith(question.target) for question in data.train + data.demonstration)
