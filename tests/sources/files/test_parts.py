"""The parts of a table are joined in order, and files that may be something else are not."""

import json
import uuid

import numpy as np
import pandas as pd
import pytest

from replaycli.errors import InputError
from replaycli.sources.columns import absent_mask
from replaycli.sources.texts import item_in
from replaycli.sources.values import Frame, InOrder

JOB, LATER_JOB = uuid.UUID(int=5), uuid.UUID(int=2**127)


def write(path, start, stop, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = np.arange(start, stop)
    frame = pd.DataFrame({"obs": rows / 2, "action": rows, "mode": [f"m{row}" for row in rows], **more})
    if ".parquet" in path.name:
        pytest.importorskip("pyarrow")
        frame.to_parquet(path)
    elif ".json" in path.name:
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    else:
        frame.to_csv(path, index=False)


def cells(column):
    return [item_in(column, row) for row in range(column.shape[0])]


NAMES = {
    "spark": [f"part-{n:05}-{JOB}-c000.snappy.parquet" for n in (0, 1, 3, 4)],
    "spark appended": [f"part-{n:05}-{job}-c000.json" for job in (JOB, LATER_JOB) for n in (0, 1)],
    "dask": [f"part.{n}.parquet" for n in (0, 1, 2, 10)],
    "dask text": [f"{n}.part" for n in (0, 1, 2, 10)],
    "ray": [f"3_{JOB.hex}_{n:06}_000000-0.parquet" for n in range(4)],
    "n of m": [f"train-{n:05}-of-00004.jsonl" for n in range(4)],
    "chunks": [f"log_chunk{n}.csv" for n in (1, 2, 3, 10)],
    "marked": [f"{name}.jsonl" for name in "abcd"],
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("writer", NAMES)
def test_parts_are_joined_in_order(tmp_path, read, writer):
    for name, span in zip(NAMES[writer], [(0, 3), (3, 3), (3, 4), (4, 9)], strict=True):
        write(tmp_path / name, *span)
    if writer in ("spark", "dask", "marked"):
        for name in ("_SUCCESS", "._SUCCESS.crc", "_metadata", "_common_metadata"):
            (tmp_path / name).write_bytes(b"PAR1")
    table = read(tmp_path)
    assert isinstance(table, Frame) and list(table) == ["obs", "action", "mode"]
    assert (cells(table["action"]), cells(table["mode"])) == (list(range(9)), [f"m{row}" for row in range(9)])


def test_a_column_that_some_parts_lack(tmp_path, read):
    write(tmp_path / "part-0.json", 0, 2)
    write(tmp_path / "part-1.json", 2, 4, level=7)
    assert absent_mask(read(tmp_path)["level"])[:].tolist() == [True, True, False, False]


def test_each_split_is_a_table(tmp_path, read):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        write(tmp_path / f"{name}.json", 0, 2)
    assert {name: len(cells(table["obs"])) for name, table in read(tmp_path).items()} == {"test": 2, "train": 4}


def test_other_files_stay_apart(tmp_path, read):
    for number in range(2):
        write(tmp_path / f"episode_{number}.json", 0, 2)
        write(tmp_path / "sweep" / f"seed={number}" / "log.json", 0, 2)
        np.savez(tmp_path / "sweep" / f"chunk_{number}.npz", obs=np.zeros(2))
    found = read(tmp_path)
    assert isinstance(found["episodes"], InOrder) and not isinstance(found["sweep"], Frame)


@pytest.mark.parametrize("name", ["20240101_12000{}", "20240101_120000_00000{}", "episode_{}_of_2", "part_1_trial_{}"])
def test_names_that_only_look_like_parts(tmp_path, read, name):
    for number in (1, 2):
        write(tmp_path / f"{name.format(number)}.json", 0, 2)
    assert isinstance(read(tmp_path), InOrder)


def test_partition_keys_become_columns(tmp_path, read):
    places = ["unit=a%2Fb/episode=2", "unit=a%2Fb/episode=10", "unit=c/episode=__HIVE_DEFAULT_PARTITION__"]
    for number, place in enumerate(places):
        write(tmp_path / place / "part-0.json", 2 * number, 2 * number + 2)
    table = read(tmp_path)
    assert (cells(table["action"]), cells(table["unit"])) == (list(range(6)), ["a/b"] * 4 + ["c"] * 2)
    assert cells(table["episode"]) == [2, 2, 10, 10, None, None]


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        (["a-00000-of-00003.json", "a-00002-of-00003.json"], "a-00001-of-00003 is missing"),
        (["a-00001-of-00003.json", "a-00002-of-00003.json"], "a-00000-of-00003 is missing"),
        (["part1of3.json", "part2of3.json"], "part3of3 is missing"),
        (["a-0-of-1.json", "a-0-of-2.json", "a-1-of-2.json"], "more than one run"),
        (["part-0.json", "part-0.csv"], "several formats"),
        (["part-0.json", "_delta_log/0.json"], "Delta table"),
    ],
)
def test_parts_that_are_not_one_table(tmp_path, read, names, fault):
    for name in names:
        write(tmp_path / name, 0, 2)
    with pytest.raises(InputError, match=fault):
        read(tmp_path)


def test_a_parquet_part_with_no_bytes_is_damaged(tmp_path, read):
    write(tmp_path / "part-0.parquet", 0, 2)
    (tmp_path / "part-1.parquet").touch()
    with pytest.raises(InputError, match=r"part-1\.parquet.*empty"):
        read(tmp_path)
