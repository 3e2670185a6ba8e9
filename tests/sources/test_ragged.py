"""Values whose length varies are padded, and keep their lengths."""

import json

import h5py
import numpy as np
import pytest

import replaycli
from tests.homemade import converted, save
from tests.sources.test_agents import read

KEYS = ("obs", "action", "reward", "next_obs", "done", "legal")
LENGTHS = (9, 14, 6, 11)


def entity_steps(shape=(3,), longest=6):
    """Episodes whose states are a varying number of entities, each step with a list of legal actions."""
    rng, episodes = np.random.default_rng(0), []
    for length in LENGTHS:
        states = [rng.normal(size=(rng.integers(1, longest), *shape)).round(3) for _ in range(length + 1)]
        # The longest of all is only ever a next observation.
        states[-1] = rng.normal(size=(longest + 1, *shape)).round(3)
        legal = [sorted(rng.choice(8, rng.integers(0, 5), replace=False).tolist()) for _ in range(length)]
        episodes.append(
            [
                (states[n], int(rng.integers(4)), round(rng.normal(), 3), states[n + 1], n == length - 1, legal[n])
                for n in range(length)
            ]
        )
    return episodes


def assert_padded(found, name, values, known=None):
    assert found[f"lengths/{name}"].dtype == np.int32
    for row, value in enumerate(values):
        if known is None or known[row]:
            assert found[f"lengths/{name}"][row] == len(value)
            np.testing.assert_array_equal(found[name][row, : len(value)].reshape(np.shape(value)), value)
        assert not found[name][row, found[f"lengths/{name}"][row] :].any()


def as_records(steps):
    return [{key: np.asarray(value).tolist() for key, value in zip(KEYS, step, strict=True)} for step in steps]


def as_json(folder, steps, *, lines):
    records = as_records(steps)
    text = "".join(json.dumps(record) + "\n" for record in records) if lines else json.dumps(records)
    (path := folder / ("steps.jsonl" if lines else "steps.json")).write_text(text)
    return path


def as_parquet(folder, steps):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(as_records(steps)), folder / "steps.parquet", row_group_size=7)
    return folder / "steps.parquet"


FORMS = {
    "tuples": save,
    "dicts": lambda folder, steps: save(folder, [dict(zip(KEYS, step, strict=True)) for step in steps]),
    "lists": lambda folder, steps: save(folder, as_records(steps)),
    "columns": lambda folder, steps: save(folder, dict(zip(KEYS, map(list, zip(*steps, strict=True)), strict=True))),
    "json": lambda folder, steps: as_json(folder, steps, lines=False),
    "json lines": lambda folder, steps: as_json(folder, steps, lines=True),
    "parquet": as_parquet,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_states_and_legal_actions(tmp_path, form, shape):
    steps = [step for episode in entity_steps(shape) for step in episode]
    found, said = converted(FORMS[form](tmp_path, steps))
    assert found["observations"].shape == (40, 7, *shape) and "padded" in said
    for place, name in [(0, "observations"), (3, "next_observations"), (5, "slot_5" if form == "tuples" else "legal")]:
        assert_padded(found, name, [step[place] for step in steps])
    assert np.bincount(found["episode_ids"]).tolist() == list(LENGTHS) and not found["timeouts"].any()
    assert not replaycli.validate(tmp_path / "converted.h5")["findings"]


@pytest.mark.parametrize("has_final", [False, True])
def test_episodes_of_columns(tmp_path, has_final):
    episodes = entity_steps()
    saved = [
        {"obs": [step[0] for step in own] + [own[-1][3]] * has_final, "act": [step[1] for step in own]}
        for own in episodes
    ]
    with replaycli.open(read(tmp_path, saved)[0]) as buffer:
        found, steps = buffer[:], [step for episode in episodes for step in episode]
    assert found["observations"].shape[1] == (7 if has_final else 5)
    assert_padded(found, "observations", [step[0] for step in steps])
    assert_padded(found, "next_observations", [step[3] for step in steps], found.get("next_known"))


def test_members_of_dicts_and_tokens_and_absent_rows(tmp_path):
    steps = [step for episode in entity_steps() for step in episode]
    words = [["go", "to", "the", "door"][: 1 + n % 4] for n in range(len(steps))]
    scores = [None if n % 5 == 0 else [0.5] * (n % 3 + 1) for n in range(len(steps))]
    rows = [
        {
            "obs": {"things": step[0], "time": 1.0},
            "action": step[1],
            "done": step[4],
            "said": said,
            "scores": own,
            "lengths": 1,
        }
        for step, said, own in zip(steps, words, scores, strict=True)
    ]
    with replaycli.open(read(tmp_path, rows)[0]) as buffer:
        found, labels = buffer[:], np.array(buffer.fields["said"].labels)
    assert_padded(found, "observations/things", [step[0] for step in steps])
    assert_padded(found, "scores", [own or [] for own in scores])
    assert [" ".join(row).split() for row in labels[found["said"]]] == words
    assert found["scores_known"].tolist() == [own is not None for own in scores] and found["source_lengths"].all()


def test_one_odd_row_is_a_fault_until_told(tmp_path):
    rows = [{"obs": [float(n)] * (3 if n == 17 else 2), "action": n % 2, "done": n % 10 == 9} for n in range(50)]
    with pytest.raises(replaycli.LayoutError, match=r"row 17 has length 3, where most have 2.*--pin ragged=yes"):
        converted(save(tmp_path, rows))
    assert_padded(converted(tmp_path / "old.pkl", pin=["ragged=yes"])[0], "observations", [row["obs"] for row in rows])


def test_one_long_row_does_not_blow_up_the_file(tmp_path):
    rows = [{"obs": np.ones(5000 if n == 17 else 1 + n % 3), "action": n % 2, "done": False} for n in range(500)]
    with pytest.raises(replaycli.InputError, match=r"row 17 has length 5,000.*--limit padding="):
        converted(save(tmp_path, rows))
    with replaycli.limits(padding=1000):
        assert converted(tmp_path / "old.pkl")[0]["observations"].shape == (500, 5000)


@pytest.mark.parametrize("target", ["pickle", "parquet", "npz"])
def test_an_export_is_read_back(tmp_path, target):
    pytest.importorskip("pyarrow")
    before, _ = converted(FORMS["dicts"](tmp_path, [step for episode in entity_steps() for step in episode]))
    exported = replaycli.export(tmp_path / "converted.h5", to=target)
    after, _ = converted(exported.path)
    for name in ("observations", "next_observations"):
        np.testing.assert_array_equal(after[name], before[name])
        np.testing.assert_array_equal(after[f"lengths/{name}"], before[f"lengths/{name}"])


def test_hdf5_s_own_ragged_arrays_are_refused_by_name(tmp_path):
    with h5py.File(tmp_path / "ragged.hdf5", "w") as file:
        file.create_dataset("obs", (20,), h5py.vlen_dtype("i8"))[:] = np.array(
            [np.arange(1 + n % 5) for n in range(20)], object
        )
        file["action"], file["reward"] = np.arange(20) % 3, np.ones(20)
    with pytest.raises(replaycli.InputError, match="varying length are not read"):
        converted(tmp_path / "ragged.hdf5")


def test_a_piece_of_nothing_but_empty_lists(tmp_path):
    episodes = [[(*step[:5], [] if n == 1 else step[5]) for step in own] for n, own in enumerate(entity_steps())]
    steps = [step for episode in episodes for step in episode]
    columns = [dict(zip(KEYS, map(list, zip(*own, strict=True)), strict=True)) for own in episodes]
    for source in (save(tmp_path, columns), as_parquet(tmp_path, steps)):
        found, _ = converted(source)
        assert_padded(found, "legal", [step[5] for step in steps])
        assert "legal_known" not in found
