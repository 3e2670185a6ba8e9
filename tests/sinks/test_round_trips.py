"""Export and then convert gives the same rows back."""

from importlib.util import find_spec

import numpy as np
import pytest

import replaycli
from replaycli.store import buffer as buffers
from tests.faults import changed, clean, taken
from tests.support import assert_same_rows, write_rows

PARQUET = pytest.param("parquet", marks=pytest.mark.skipif(not find_spec("pyarrow"), reason="needs pyarrow"))
ALL_SLOTS = "obs,action,reward,next_obs,done,cost,timeout"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BLOCK_ROWS", 64)


def there_and_back(folder, rows, to, **options):
    exported = replaycli.export(write_rows(folder / "data.h5", rows), to=to, **options)
    converted = replaycli.convert(exported.path, folder / "back.h5", map=options.get("map"))
    with replaycli.open(converted.written.path) as buffer:
        return buffer[:]


def with_parts(keys):
    """Observations of three unlike parts, with discrete actions and extra fields."""
    rows, rng = clean(), np.random.default_rng(0)
    for name in ("observations", "next_observations"):
        states = rows.pop(name)
        pixels = (np.abs(states[:, :2, None] * np.arange(1, 4)) * 9).astype(np.uint8)
        parts = (states.astype(np.float64) / 3, pixels, states[:, 0].astype(np.int64))
        rows |= {f"{name}/{key}": part for key, part in zip(keys, parts, strict=True)}
    count = len(rows["rewards"])
    extras = {"infos/qpos": rng.normal(size=(count, 1)), "dt": rng.random(count, np.float32)}
    return rows | extras | {"actions": rng.integers(4, size=count), "priorities": rng.random(count)}


def in_widest_types(rows):
    return {name: values.astype(np.float64) if values.dtype != bool else values for name, values in rows.items()}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("to", ["d4rl", "minari", "npz", PARQUET])
def test_plain_rows(tmp_path, to):
    assert_same_rows(there_and_back(tmp_path, clean(), to), clean())


@pytest.mark.sweep(1)
@pytest.mark.parametrize("keys", [("pos", "pixels", "room"), ("0", "1", "2")], ids=["dict", "tuple"])
@pytest.mark.parametrize("to", ["minari", "npz", PARQUET, "csv"])
def test_observations_of_several_parts(tmp_path, to, keys):
    rows = with_parts(keys)
    back = there_and_back(tmp_path, rows, to)
    assert_same_rows(*(map(in_widest_types, (back, rows)) if to == "csv" else (back, rows)))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("to", ["npz", PARQUET, "csv"])
def test_gaps_unknowns_and_odd_floats(tmp_path, to):
    rows = taken(clean(), np.r_[3:40, 44:50, 100:200:3])
    rows = changed(rows, "rewards", slice(6), [np.nan, np.inf, -np.inf, 5e-324, 0.1 + 0.2, 1e300])
    rows["next_known"] = np.arange(len(rows["rewards"])) % 7 > 0
    rows["next_observations"][~rows["next_known"]] = rows["observations"][~rows["next_known"]]
    assert_same_rows(in_widest_types(there_and_back(tmp_path, rows, to)), in_widest_types(rows))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("to", ["d4rl", "minari", "npz"])
@pytest.mark.parametrize("names", [("t", "unsafe", "x_1", "options"), ("done", "truncated"), ("episode_terminals",)])
def test_an_extra_field_takes_no_role_by_its_name(tmp_path, to, names):
    rows = clean()
    rows["rewards"] = rows.pop("costs")
    rows |= dict.fromkeys(names, rows["rewards"] > 0)
    assert_same_rows(there_and_back(tmp_path, rows, to), rows)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("to", "name"), [("d4rl", "cost"), ("minari", "cost"), ("npz", "costs")])
def test_a_cost_takes_its_role_only_where_another_program_may_have_written_it(tmp_path, to, name):
    rows = clean()
    costs = rows.pop("costs")
    assert_same_rows(there_and_back(tmp_path, rows | {"cost": costs}, to), rows | {name: costs})


def test_minari_keeps_which_next_observations_are_placeholders(tmp_path):
    rows = clean() | {"next_known": ~clean()["terminals"]}
    rows["next_observations"][rows["terminals"]] = rows["observations"][rows["terminals"]]
    assert_same_rows(there_and_back(tmp_path, rows, "minari"), rows)


def test_minari_does_not_round_a_final_observation(tmp_path):
    rows = clean()
    rows["next_observations"] = rows["next_observations"] + 1e-12 * rows["timeouts"][:, None]
    back = there_and_back(tmp_path, rows, "minari")
    np.testing.assert_array_equal(back["next_observations"], rows["next_observations"], strict=True)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("layout", ["list", "deque", "episodes"])
@pytest.mark.parametrize("names", [ALL_SLOTS, "next_obs,mask,cost,timeout,reward,obs,action"])
def test_pickles_with_a_map(tmp_path, layout, names):
    assert_same_rows(there_and_back(tmp_path, clean(), "pickle", layout=layout, map=names), clean())


@pytest.mark.sweep(1)
@pytest.mark.parametrize("layout", ["list", "deque", "episodes"])
def test_pickles_of_the_usual_five_slots(tmp_path, layout):
    rows = taken(clean(), slice(-30))
    del rows["costs"]
    assert_same_rows(there_and_back(tmp_path, rows, "pickle", layout=layout), rows)


@pytest.mark.parametrize("layout", ["flags", "pair"])
def test_pickles_of_violations(tmp_path, layout):
    rows = clean()
    rows["rewards"] = rows["costs"]
    back = there_and_back(tmp_path, rows, "pickle", layout=layout)
    order = np.argsort(rows["costs"], kind="stable") if layout == "pair" else slice(None)
    for name in ("observations", "actions", "rewards", "costs", "next_observations", "terminals"):
        np.testing.assert_array_equal(back[name], rows[name][order], err_msg=name)
