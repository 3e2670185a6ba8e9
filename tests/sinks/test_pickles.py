"""What Python's own `pickle.load` makes of an export."""

import pickle
from collections import deque

import numpy as np
import pytest

import replaycli
from tests.faults import LENGTHS, clean
from tests.support import run, write_rows


def loaded(folder, rows, **options):
    return pickle.loads(
        replaycli.export(write_rows(folder / "data.h5", rows), to="pickle", **options).path.read_bytes()
    )


def test_the_default_is_a_list_of_five_slots(tmp_path):
    rows, reporter = clean(), replaycli.Reporter()
    found = loaded(tmp_path, rows, reporter=reporter)
    assert [type(value) for value in (found, found[0], *found[0])] == [
        *(list, tuple, np.ndarray, np.ndarray, float, np.ndarray, bool)
    ]
    names = ("observations", "actions", "rewards", "next_observations", "terminals")
    for name, column in zip(names, zip(*found, strict=True), strict=True):
        np.testing.assert_array_equal(np.array(column), rows[name], strict=True)
    assert found[0][0].flags.writeable
    assert reporter.warnings == ["left out costs; --map can give each a slot"]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"])
def test_numbers_keep_their_type(tmp_path, dtype):
    rows = clean()
    rows |= {"one": (rows["episode_steps"] - 3).astype(dtype), "many": np.abs(rows["actions"] * 9).astype(dtype)}
    for name, column in zip(("one", "many"), zip(*loaded(tmp_path, rows, map="one,many"), strict=True), strict=True):
        np.testing.assert_array_equal(np.array(column), rows[name], strict=True)


def test_numpy_1_can_load_it(tmp_path):
    loaded(tmp_path, clean())
    assert b"numpy._core" not in (tmp_path / "data.export.pkl").read_bytes()


def test_the_map_gives_the_order_and_the_flag_s_sense(tmp_path):
    rows = clean()
    found = loaded(tmp_path, rows, map="mask,-,is_last,done,r", layout="deque")
    masks, empty, lasts, dones, rewards = map(list, zip(*found, strict=True))
    assert isinstance(found, deque)
    assert (masks, dones) == ((1.0 - rows["terminals"]).tolist(), rows["terminals"].tolist())
    assert (set(empty), lasts) == ({None}, (rows["terminals"] | rows["timeouts"]).tolist())
    assert rewards == rows["rewards"].tolist()


def test_keys_give_dicts_and_groups_stay_together(tmp_path):
    rows = clean()
    rows |= {"infos/pair/0": rows["episode_ids"], "infos/pair/1": rows["costs"], "infos/t": rows["rewards"]}
    last = loaded(tmp_path, rows, map="reward=r,info=extra")[-1]
    assert last == {"r": rows["rewards"][-1], "extra": {"pair": (11, rows["costs"][-1]), "t": rows["rewards"][-1]}}


def test_episodes(tmp_path):
    assert tuple(map(len, loaded(tmp_path, clean(), layout="episodes"))) == LENGTHS


def test_flags_and_pair_set_violations_apart(tmp_path):
    rows = clean()
    found, flags = loaded(tmp_path, rows, layout="flags")
    assert [row[2] for row in found] == flags.tolist() == rows["costs"].tolist()
    (tmp_path / "data.h5").unlink()
    safe, violating = loaded(tmp_path, rows, layout="pair", map="reward", force=True)
    assert [row[0] for row in safe] == rows["rewards"][rows["costs"] == 0].tolist()
    assert [row[0] for row in violating] == rows["rewards"][rows["costs"] > 0].tolist()


def test_through_a_pipe(tmp_path):
    data = write_rows(tmp_path / "data.h5", clean()).read_bytes()
    assert len(pickle.loads(run("export", "-", "--to", "pickle", "-o", "-", stdin=data).stdout_bytes)) == sum(LENGTHS)
