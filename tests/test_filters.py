"""A filter means what it says, or is refused."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets.dataset.filters import matching

EPISODES = pa.table(
    {
        "frame_count": [10, 20, 30, 40, 50],
        "task": ["a < b < c", "it's & more", "pour", "pour", "wipe"],
        "success": [True, False, True, True, False],
        "instruction": [None, "go", None, "stop", "go"],
    }
)


def counts(where):
    return EPISODES["frame_count"].filter(matching(EPISODES, where)).to_pylist()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("15 < frame_count AND frame_count < 45", [20, 30, 40]),
        ("(frame_count > 15) & (frame_count < 45)", [20, 30, 40]),
        ("(frame_count < 15) | success", [10, 30, 40]),
        ("frame_count between 15 and 45 and not success", [20]),
        ("frame_count NOT BETWEEN 15 AND 45 OR frame_count IN (20, 21)", [10, 20, 50]),
        ("task = 'a < b < c' OR task == 'it''s & more' -- 1 < 2 < 3", [10, 20]),
        ("instruction IS NOT NULL AND \"task\" NOT LIKE 'p%'", [20, 50]),
        ("CASE WHEN frame_count > 25 THEN 1 ELSE 0 END = 1 AND success", [30, 40]),
        ("task || '!' = 'pour!' AND abs(frame_count - 45) <= 5.0", [40]),
        ({"frame_count": frozenset({10, 40})}, [10, 40]),
        ({"frame_count": EPISODES["frame_count"][3:], "task": {"wipe": 1}.keys()}, [50]),
        ({"frame_count": np.int64(20), "instruction": np.array(["go"])}, [20]),
        ({"instruction": None}, [10, 30]),
    ],
)
def test_sound_filters(where, expected):
    assert counts(where) == expected


@pytest.mark.parametrize(
    ("where", "remedy"),
    [
        ("15 < frame_count < 45", "Join them with AND"),
        ("success AND (15 <= frame_count <= 45)", "Join them with AND"),
        ("frame_count > 15 & frame_count < 45", "Write AND or OR"),
        ("success = true | success = false", "Write AND or OR"),
        ("success & frame_count > 15", "Write AND or OR"),
        ("frame_count > 15 xor frame_count < 45", "Write AND or OR"),
        ("frame_count = (10 or 20)", "10 is not a condition"),
        ("frame_count IN (10 | 20)", "10 is not a condition"),
        ("task = 'pour' or 'wipe'", "'wipe' is not a condition"),
        ("not frame_count", "frame_count is not a condition"),
        ("instruction != null", "IS NOT NULL"),
        ("frame_count > 15 success", "Write a condition"),
        ("frame_count > 1_5", "Write a condition"),
    ],
)
def test_misleading_filters_are_refused(where, remedy):
    with pytest.raises(rm.RobomindError, match=remedy):
        counts(where)


COMPARED = st.tuples(st.sampled_from(["<", "<=", "==", "!=", ">"]), st.sampled_from([0, 1, 15, 30, 45]))
ATOMS = st.just("success") | COMPARED.map(lambda each: "frame_count {} {}".format(*each))
CONDITIONS = st.recursive(
    ATOMS | ATOMS.map("15 < {}".format).filter(lambda text: "success" not in text),
    lambda inner: (
        inner.map("({})".format)
        | inner.map("(not {})".format)
        | st.tuples(inner, st.sampled_from(["and", "or", "&", "|"]), inner).map(" ".join)
    ),
    max_leaves=4,
)


@given(CONDITIONS)
def test_a_condition_in_pythons_words_has_pythons_meaning_or_is_refused(where):
    try:
        found = counts(where)
    except rm.RobomindError:
        assert any(each in where for each in ("&", "|", "15 < "))
    else:
        assert found == [row["frame_count"] for row in EPISODES.to_pylist() if eval(where, {}, row)]
