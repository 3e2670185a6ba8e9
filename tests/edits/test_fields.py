"""Edits keep a field in step with its next_ partner, and take no filler for a value."""

import numpy as np
import pytest

from tests.edits.support import edit_in_full
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("rows")


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("now", "after"), [("memory", "next_memory"), ("infos/x", "infos/next_x")])
@pytest.mark.parametrize("side", [0, 1])
def test_partners_still_chain_after_normalize_and_linked_noise(rows, now, after, side):
    inside, named = np.diff(rows["episode_ids"]) == 0, (now, after)[side]
    scaled, values, _ = edit_in_full("normalize", fields=named)
    np.testing.assert_allclose(scaled[after], (rows[after] - rows[now].mean(0)) / rows[now].std(0), atol=1e-5)
    assert set(values) == {f"normalization/{now}/mean", f"normalization/{now}/std"}
    noised, _, _ = edit_in_full("noise", fields=named, std=1, linked=True, relative=True, rate=0.5, seed=0)
    for made in scaled, noised:
        assert np.array_equal(made[after][:-1][inside], made[now][1:][inside])
        assert not np.array_equal(made[after], rows[after])


def test_fillers_get_no_noise_and_are_not_measured(rows):
    known = np.arange(100) % 2 == 0
    rows |= {"level": np.where(known, 100 + np.arange(100) % 4, 0), "level_known": known}
    assert edit_in_full("normalize", rows, fields="level")[1]["normalization/level/mean"] == 101
    assert np.array_equal(edit_in_full("noise", rows, fields="level", std=0, mean=1)[0]["level"], rows["level"] + known)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dtype", [int, float])
def test_real_values_beside_a_user_s_own_flag_are_no_fillers(rows, dtype):
    rows |= {"goal": np.arange(1, 101, dtype=dtype), "goal_known": np.arange(100) < 5}
    assert edit_in_full("normalize", rows, fields="goal")[1]["normalization/goal/mean"] == 50.5
    assert np.array_equal(edit_in_full("noise", rows, fields="goal", std=0, mean=1)[0]["goal"], rows["goal"] + 1)
    floats = write_rows("floats.h5", rows | {"goal": np.zeros(100)})
    assert np.array_equal(edit_in_full("merge", ["given.h5", floats])[0]["goal"][:100], rows["goal"])


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("command", "options", "warned"),
    [
        ("filter", {"where": "lives < 3"}, True),
        ("filter", {"where": "lives > 1"}, False),
        ("filter", {"where": "lives < 3 and lives_known"}, False),
        ("set", {"assignments": ["bonus = 2", "rewards = lives + bonus"]}, True),
        ("set", {"assignments": "rewards = lives"}, True),
        ("set", {"assignments": "rewards = where(lives_known, lives, 3)"}, False),
    ],
)
def test_taking_fillers_for_zeros_gets_a_warning(rows, command, options, warned):
    known = np.arange(100) >= 30
    warnings = edit_in_full(command, rows | {"lives": 2 * known, "lives_known": known}, **options)[2].warnings
    assert ["lives as 0 in 30 rows" in one for one in warnings] == [True] * warned
