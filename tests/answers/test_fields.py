import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sio.answers.fields import changed_fields, right_fields, share_right
from sio.answers.json_values import canonical_json
from sio.answers.kinds import JsonKind

TARGET = canonical_json('{"city": "Rome", "when": {"day": "Friday", "hour": 8}}')


@pytest.mark.parametrize(
    ("response", "share"),
    [
        ('```json\n{"when": {"hour": 8.0, "day": "Friday"}, "city": "Rome"}\n```', 1),
        ('{"city": "Rome", "when": {"day": "Friday"}}', 2 / 3),
        ('{"city": "Rome", "when": {"day": "Friday", "hour": 8}, "size": null}', 3 / 4),
        ('{"city": "rome", "when": {"day": "Friday", "hour": "8"}}', 1 / 3),
        ('{"city": "Rome", "when.day": "Friday"}', 1 / 4),
        ("{}", 0),
        ('["Rome"]', 0),
        ("Rome, on Friday", 0),
        ('{"a":' * 700 + "1" + "}" * 700, 0),
    ],
    ids=range(9),
)
def test_missing_and_made_up_fields_are_wrong(response, share):
    assert JsonKind().grade(response, TARGET).right_fields == pytest.approx(share)


def test_fields_go_by_their_paths():
    assert right_fields('{"city": "Rome"}', TARGET) == {"city": True, "when.day": False, "when.hour": False}
    assert changed_fields(['{"a": 1, "b": [1]}', '{"a": true, "b": [1], "c": 0}']) == {
        "a": True,
        "b": False,
        "c": True,
    }
    assert (share_right("{}", "{}"), share_right(None, "{}")) == (1, 0)


KEYS = st.sampled_from(["a", "a.a", '"a.a"', "", "(whole)"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "1", []]),
    lambda inner: st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
).map(lambda value: canonical_json(json.dumps(value)))


@given(VALUES, VALUES)
def test_only_the_target_has_every_field_right(a, b):
    assert share_right(a, b) == share_right(b, a) and share_right(a, a) == 1
    assert (share_right(a, b) == 1) == (a == b) == (not any(changed_fields([a, b]).values()))
