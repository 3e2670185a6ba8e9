"""Minari's episodes, read from their headers and joined, against what HDF5 gives for them one at a time."""

import json

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.sources import alike_episodes
from replaycli.sources.files import hdf5_files
from replaycli.sources.libraries import minari
from tests.support import converted_rows, run

LENGTHS = (3, 1, 70, 5, 12, 2, 9, 30, 4, 4, 6, 8)


def put(group, name, values, **options):
    if name in group:
        del group[name]
    values = np.asarray(values)
    options = {"chunks": True, "maxshape": (None, *values.shape[1:])} | options
    return group.create_dataset(name, data=values, **options)


def write_episodes(path, change=lambda file: None, **options):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w", **options) as file:
        for number, steps in enumerate(LENGTHS):
            episode = file.create_group(f"episode_{number}")
            episode.attrs.update(id=number, seed=2**63 - 5 + number, total_steps=steps, rewards_sum=0.5)
            put(episode, "observations/goal", rng.random((steps + 1, 2), np.float32))
            put(episode, "observations/wide", rng.random((steps + 1, 7, 11)), chunks=(min(steps, 16), 4, 11))
            put(episode, "actions/_index_0", rng.integers(9, size=steps), chunks=None, maxshape=None)
            put(episode, "actions/_index_1", rng.random((steps, 3)).astype(np.float16))
            put(episode, "rewards", rng.random(steps))
            put(episode, "terminations", np.arange(steps) == steps - 1)
            put(episode, "truncations", np.zeros(steps, bool))
            put(episode, "infos/success", rng.random(steps + 1) > 0.5)
        change(file)
    return path


def outcome(path):
    """All that converting gives: the rows, the metadata and the messages, or else the error."""
    try:
        done = replaycli.convert(path, path.with_name("out.h5"), force=True)
    except replaycli.InputError as error:
        return str(error)
    with replaycli.open(done.written.path) as buffer:
        fields = [(name, field.labels, field.names) for name, field in buffer.fields.items()]
        return buffer.checksum, fields, dict(buffer.metadata.values), done.notes, done.warnings


def through_hdf5(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hdf5_files, "_deferred_episodes", lambda *arguments: None)
        return outcome(path)


def in_each(change):
    return lambda file: [change(episode) for episode in list(file.values())]


def in_one(change):
    return lambda file: change(file["episode_4"])


def rewritten(name, change=lambda values: values, **options):
    return lambda episode: put(episode, name, change(episode[name][:]), **options)


def without_infos(episode):
    del episode["infos/success"]


def with_many_infos(episode):
    for number in range(20):
        put(episode, f"infos/más_{number}", episode["observations/goal"][:] + number)


def with_words(word, dtype=None):
    def change(episode):
        words = [word(int(episode.attrs["id"]), step) for step in range(len(episode["rewards"]) + 1)]
        put(episode, "infos/word", np.array(words, dtype or h5py.string_dtype()))

    return change


def with_unwritten_chunk(episode):
    del episode["rewards"]
    episode.create_dataset("rewards", (12,), float, chunks=(4,), fillvalue=7)[:4] = 1


def with_link(link):
    def change(episode):
        del episode["rewards"]
        episode["rewards"] = link(episode.file)

    return change


JOINED = {
    "as it is": lambda file: None,
    "no infos": in_each(without_infos),
    "many infos": in_each(with_many_infos),
    "infos for each step": in_each(rewritten("infos/success", lambda values: values[1:])),
    "options": in_one(lambda episode: episode.attrs.update({"options/a": [1, 2], "options/b": "x", "hard": True})),
    "no seed": in_one(lambda episode: episode.attrs.__delitem__("seed")),
    "whole rewards": in_one(rewritten("rewards", lambda values: (9 * values).astype(int))),
    "big-endian": in_one(rewritten("rewards", lambda values: values.astype(">f8"))),
    "compressed": in_one(rewritten("observations/wide", compression="gzip")),
    "shuffled": in_one(rewritten("rewards", shuffle=True)),
    "a deep index": lambda file: rewritten("rewards", chunks=(1,))(file["episode_2"]),
    "an unwritten chunk": in_one(with_unwritten_chunk),
    "text": in_each(with_words(lambda number, step: ("", "café", f"go to {'ab'[number % 2]}")[step % 3 - 1])),
    "text of one width": in_each(with_words(lambda number, step: "no" if step else "go", "S4")),
    "text that spells vectors": in_each(with_words(lambda number, step: f"[{number}.5, {step}]")),
    "a shared array": lambda file: with_link(lambda file: file["episode_8/rewards"])(file["episode_9"]),
}
ONE_BY_ONE = {
    "one lacks infos": in_one(without_infos),
    "one has more infos": in_one(with_many_infos),
    "text among dates": in_each(with_words(lambda number, step: "2020-01-01" if number else "go")),
    "binary data": in_each(with_words(lambda number, step: "\x01")),
    "a single value": in_each(lambda episode: episode["infos"].create_dataset("level", data=3)),
    "another width": in_one(rewritten("observations/goal", lambda values: values[:, :1])),
    "named dimensions": in_each(lambda episode: episode["observations/goal"].attrs.update(names=["x", "y"])),
    "a short column": in_one(rewritten("rewards", lambda values: values[1:])),
    "no last observation": in_one(rewritten("observations/goal", lambda values: values[1:])),
    "no flags": in_one(lambda episode: episode.__delitem__("terminations")),
    "a further member": in_each(lambda episode: put(episode, "costs", episode["rewards"][:])),
}


@pytest.mark.sweep(6)
@pytest.mark.parametrize("case", [*JOINED, *ONE_BY_ONE])
def test_the_result_is_that_of_hdf5(tmp_path, monkeypatch, case):
    path = write_episodes(tmp_path / "main_data.hdf5", (JOINED | ONE_BY_ONE)[case])
    expected, calls, one_by_one = through_hdf5(path, monkeypatch), [], minari.table_of_episodes
    monkeypatch.setattr(minari, "table_of_episodes", lambda episodes: calls.append(1) or one_by_one(episodes))
    monkeypatch.setattr(alike_episodes, "BATCH_BYTES", 20_000)
    np.testing.assert_equal(outcome(path), expected)
    assert bool(calls) == (case in ONE_BY_ONE)


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"track_order": True}, {"userblock_size": 512}])
def test_other_kinds_of_file_give_the_same_rows(tmp_path, options):
    usual, other = write_episodes(tmp_path / "a.hdf5"), write_episodes(tmp_path / "b.hdf5", **options)
    assert outcome(other)[0] == outcome(usual)[0]


def test_hdf5_opens_no_array_of_a_usual_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_files._Loader, "member", lambda *arguments: pytest.fail("HDF5 was asked"))
    rows, _ = converted_rows(tmp_path, write_episodes(tmp_path / "main_data.hdf5", JOINED["text"]))
    assert tuple(np.bincount(rows["episode_ids"])) == LENGTHS


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        (lambda file: h5py.SoftLink("/episode_3/rewards"), "soft or external link"),
        (lambda file: h5py.ExternalLink("other.hdf5", "/rewards"), "soft or external link"),
        (lambda file: file["episode_4"], "contains itself"),
    ],
)
def test_links_are_refused(tmp_path, link, cause):
    assert cause in outcome(write_episodes(tmp_path / "main_data.hdf5", in_one(with_link(link))))


@pytest.mark.parametrize("signature", [b"TREE\x01", b"TREE\0", b"SNOD", b"HEAP", b"GCOL"])
def test_a_damaged_episode_is_refused(tmp_path, signature):
    path = write_episodes(tmp_path / "main_data.hdf5", JOINED["text"])
    data = path.read_bytes()
    place = data.rindex(signature)
    path.write_bytes(data[:place] + b"?" + data[place + 1 :])
    result = run("convert", path, "-o", tmp_path / "out.h5")
    assert result.exit_code == 1 and "is damaged" in result.stderr and not (tmp_path / "out.h5").exists()


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_text_space_stays_text_whatever_it_spells(tmp_path, storage, nested):
    pyarrow, dataset = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.dataset")
    words, text = ["007", "12", "7"], {"type": "Text"}
    space = {"type": "Dict", "subspaces": {"pair": {"type": "Tuple", "subspaces": [text]}}} if nested else text
    columns = {"observations": [{"pair": {"0": word}} for word in words] if nested else words}
    columns |= {"actions": ["[1, 2]", "[3, 4]", None], "rewards": [1.0, 2.0, 0.0]}
    columns |= {"terminations": [False, True, False], "truncations": [False] * 3}
    for episode in "01":
        dataset.write_dataset(pyarrow.table(columns), tmp_path / "data" / episode, format=storage)
        (tmp_path / "data" / episode / "metadata.json").write_text(json.dumps({"id": int(episode), "total_steps": 2}))
    stated = {"data_format": storage, "observation_space": json.dumps(space), "action_space": json.dumps(text)}
    (tmp_path / "data/metadata.json").write_text(json.dumps(stated))
    with replaycli.open(replaycli.convert(tmp_path / "data", tmp_path / "out.h5").written.path) as buffer:
        name, rows = "observations/pair/0" if nested else "observations", buffer.read(0, 2)
        for field, texts in {name: words[:2], f"next_{name}": words[1:], "actions": ["[1, 2]", "[3, 4]"]}.items():
            assert [buffer.fields[field].labels[code] for code in rows[field]] == texts


def test_a_sound_dataset_beside_a_faulty_one_is_not_converted_in_silence(tmp_path):
    sound, faulty = (tmp_path / "both" / name / "data/main_data.hdf5" for name in ("door", "pen"))
    for path in (sound, faulty):
        path.parent.mkdir(parents=True)
        data = write_episodes(path).read_bytes()
    before, _, after = data.rpartition(b"SNOD")
    faulty.write_bytes(before + b"?NOD" + after)
    assert f"{faulty} is damaged" in outcome(tmp_path / "both")
    write_episodes(faulty, ONE_BY_ONE["no flags"])
    assert "read door/data, not pen/data" in outcome(tmp_path / "both")[-1][0]
