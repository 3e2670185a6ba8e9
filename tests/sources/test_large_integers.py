"""Integers beside values of other types stay exact where a dtype allows, and are never rounded in silence."""

import json

import numpy as np
import pandas as pd
import pytest

import replaycli
from tests.homemade import columns_of, converted, episodes_of, rollout, save

EPISODES = episodes_of(rollout("walk"))
STEPS = [step for episode in EPISODES for step in episode]
ROWS, FIRST = len(STEPS), len(EPISODES[0])


def in_infos(folder, first, rest):
    values = [first] * FIRST + rest
    return save(folder, [(*step[:5], {"key": value}) for step, value in zip(STEPS, values, strict=True)])


def in_vectors(folder, first, rest):
    return in_infos(folder, [first, first], [np.array([value, value]) for value in rest])


def episodes(first, rest):
    found, others = [columns_of(episode) for episode in EPISODES], iter(rest)
    for episode in found:
        episode["key"] = np.array([first if episode is found[0] else next(others) for _ in episode["actions"]])
    return found


def in_episodes(folder, first, rest):
    return save(folder, episodes(first, rest))


def in_files(folder, first, rest):
    (folder / "run").mkdir()
    for number, episode in enumerate(episodes(first, rest)):
        np.savez(folder / "run" / f"episode_{number}.npz", **episode)
    return folder / "run"


def in_json(folder, first, rest):
    columns = {name: values.tolist() for name, values in columns_of(STEPS).items()}
    (folder / "old.json").write_text(json.dumps(columns | {"key": [first] * FIRST + [int(one) for one in rest]}))
    return folder / "old.json"


def as_csv(folder, extras):
    columns = columns_of(STEPS)
    frame = {f"obs_{n}": values for n, values in enumerate(columns["observations"].T)}
    frame |= {"action": columns["actions"][:, 0], "reward": columns["rewards"], "done": columns["terminals"]}
    pd.DataFrame(frame | extras).to_csv(folder / "old.csv", index=False)
    return folder / "old.csv"


def in_csv(folder, first, rest):
    return as_csv(folder, {"key": list(map(str, [first] * FIRST + rest))})


@pytest.mark.sweep(1)
@pytest.mark.parametrize("store", [in_infos, in_vectors, in_episodes, in_files, in_json, in_csv])
@pytest.mark.parametrize(
    ("first", "kind", "base", "dtype"),
    [
        (0, np.uint64, 2**63, np.uint64),
        (-1, np.uint64, 2**62, np.int64),
        (0.0, np.int64, -(2**62), np.int64),
        (0.5, np.int64, 2**62, None),
        (-1, np.uint64, 2**63, None),
        (0.5, np.int64, 1000, np.float64),
    ],
)
def test_mixed_types(tmp_path, store, first, kind, base, dtype):
    rest = [kind(base + row) for row in range(FIRST, ROWS)]
    rows, said = converted(store(tmp_path, first, rest))
    found = rows.get("key", rows.get("infos/key")).reshape(ROWS, -1)[:, 0]
    assert ("key holds large integers that were rounded" in said) == (dtype is None)
    assert found.dtype == (dtype or np.float64)
    assert found.tolist() == [first] * FIRST + [(int if dtype else float)(value) for value in rest]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("other", [1.0, 0.5])
def test_numbered_columns(tmp_path, other):
    stamps = 2**62 + np.arange(ROWS)
    rows, said = converted(as_csv(tmp_path, {"key[0]": stamps, "key[1]": np.full(ROWS, other)}))
    assert ("rounded" in said) == (other == 0.5) == (rows["key"][:, 0].tolist() != stamps.tolist())


def test_a_cut_of_single_numbers_leaves_an_integer_exact(tmp_path):
    stamps = [2**62 + row for row in range(ROWS)]
    stored = [(*map(float, s[:2]), float(a[0]), r, stamp) for (s, a, r, *_), stamp in zip(STEPS, stamps, strict=True)]
    rows, said = converted(save(tmp_path, stored), map="obs=0:2,action=2,reward=3,stamp=4")
    assert rows["stamp"].tolist() == stamps
    assert "rounded" not in said


def test_integers_beyond_64_bits(tmp_path):
    assert "were rounded" in converted(in_infos(tmp_path, 0, [2**100 + row for row in range(FIRST, ROWS)]))[1]
    assert "too large to keep" in converted(in_infos(tmp_path, 0, [10**400] * (ROWS - FIRST)))[1]


def test_lists_in_the_metadata(tmp_path):
    stored = columns_of(STEPS) | {"seeds": [0, np.uint64(2**63 + 1)], "mixed": [0.5, 2**62 + 1]}
    with replaycli.open(replaycli.convert(save(tmp_path, stored)).written.path) as buffer:
        values = buffer.metadata.values
    assert values["source/seeds"].tolist() == [0, 2**63 + 1]
    assert int(values["source/mixed/1"]) == 2**62 + 1
