"""set: assignments, dropped fields, and the dtypes of the results."""

import json
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import InputError
from tests.edits.support import edit, edit_in_full
from tests.support import assert_same_rows, run

pytestmark = pytest.mark.usefixtures("rows")


def test_set(rows):
    texts = ["rewards = rewards - 1", "costs = norm(obs[:2]) < 3", "act = 0", "n = uint8(row)", "n = n + 1"]
    expected = rows | {
        "rewards": rows["rewards"] - 1,
        "costs": (np.linalg.norm(rows["observations"][:, :2], axis=1) < 3).astype(float),
        "actions": np.zeros_like(rows["actions"]),
        "n": (rows["row"] + 1).astype(np.uint8),
    }
    expected.pop("row")
    assert_same_rows(edit("set", assignments=texts, drop="row", partition="n > 90"), expected)
    with replaycli.open(replaycli.noise("out.h5", std=1).path) as buffer:
        assert buffer.partition_rows == 10


def test_set_keeps_partners_together_or_warns(rows):
    assert "next_memory stays" in edit_in_full("set", assignments="memory = memory * 2")[2].warnings[0]
    assert "next_memory stays" in edit_in_full("set", assignments="memory = memory[:1]")[2].warnings[0]
    assert not edit_in_full("set", assignments=["memory = memory * 2", "next_memory = next_memory * 2"])[2].warnings
    assert not edit_in_full("set", assignments="memory = float64(memory)")[2].warnings
    assert rows.keys() - edit_in_full("set", drop="memory")[0].keys() == {"memory", "next_memory"}
    assert rows.keys() - edit_in_full("set", drop="next_memory")[0].keys() == {"next_memory"}
    renamed, _, said = edit_in_full("set", assignments="h = memory", drop="memory")
    assert "next_memory" in renamed and "next_memory stays" in said.warnings[0]
    both = ["h = memory", "next_h = next_memory"]
    assert not edit_in_full("set", assignments=both, drop=["memory", "next_memory"])[2].warnings


def test_a_cast_that_cannot_hold_a_value_warns(rows):
    rows["n"] = np.arange(100) * 3
    assert "can't hold 14 values" in edit_in_full("set", rows, assignments="n = uint8(n)")[2].warnings[0]
    fitting = ["m = uint8(clip(n, 0, 255))", "k = uint8(n / 297 * 255.9)"]
    assert not edit_in_full("set", rows, assignments=fitting)[2].warnings


def test_inspect_gives_the_number_to_write_in():
    mean = json.loads(run("inspect", "a.h5", "--json").stdout)["fields"]["rewards"]["mean"]
    made, _, said = edit_in_full("set", assignments=f"rewards = rewards - {mean}")
    assert made["rewards"].mean() == pytest.approx(0) and made["rewards"].any() and not said.warnings


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, 11), (np.float32, 24), (np.float64, 53)])
def test_an_integer_that_its_float_field_would_round_is_refused(rows, dtype, bits):
    rows |= {"x": np.zeros(100, dtype), "n": 2**bits + (np.arange(100) == 40)}
    with pytest.raises(InputError, match=f"x would be {2**bits + 1} in row 40, which its {dtype.__name__} can't hold"):
        edit("set", rows, assignments="x = n")
    assert not Path("out.h5").exists()
    assert edit("set", rows, assignments="x = int64(n)")["x"].tolist() == rows["n"].tolist()
    # Beyond 2**bits, a float still holds every other integer.
    exact = edit("set", rows, assignments="x = n + n % 2")["x"]
    assert exact.dtype == dtype and exact.tolist() == (rows["n"] + rows["n"] % 2).tolist()
