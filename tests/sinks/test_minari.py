"""A Minari export's states, its infos and its id."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.spaces import parse_space
from replaycli.store import buffer as buffers
from replaycli.store.metadata import Metadata
from tests.faults import LENGTHS, clean, taken
from tests.support import assert_same_rows, run, write_rows

FEW_LENGTHS = LENGTHS[:4]
ENDS = np.cumsum(FEW_LENGTHS) - 1
SPACES = {"observation_space": parse_space("Box(-inf, inf, (4,))"), "action_space": parse_space("Box(-1, 1, (2,))")}
WITH_SPACES = Metadata(card=SPACES)
FROM_MINARI = Metadata(values={"source/data/metadata/dataset_id": "D4RL/door/human-v2"}, card=SPACES)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "root")
    monkeypatch.setattr(buffers, "MOST_BLOCK_ROWS", 16)


def with_infos():
    rows = clean(FEW_LENGTHS)
    now, after = rows["observations"].astype(np.float64), rows["next_observations"].astype(np.float64)
    rows |= {"infos/x": now[:, 0] * 2, "next_infos/x": after[:, 0] * 2}
    rows |= {"infos/noised": now[:, 0] * 3, "next_infos/noised": after[:, 0] * 3 + 1}
    return rows | {"infos/qpos": now[:, :2], "infos/reached": after[:, :2], "infos/task/won": rows["terminals"]}


def converted(path):
    with replaycli.open(replaycli.convert(path, "back.h5").written.path) as buffer:
        return buffer[:], buffer.metadata.values


def id_of(folder):
    return json.loads(Path(folder, "data/metadata.json").read_text())["dataset_id"]


def rounded_through_float32():
    """float64 states, of which the copy in the next observations has been stored as float32."""
    rows = clean(FEW_LENGTHS)
    rows["observations"] = rows["observations"].astype(np.float64) / 3
    rows["next_observations"] = (rows["next_observations"].astype(np.float64) / 3).astype(np.float32).astype(np.float64)
    return rows


def test_rounded_next_observations_pass_validate_and_export_with_a_warning():
    rows = rounded_through_float32()
    source, inner = write_rows("data.h5", rows, metadata=WITH_SPACES), np.setdiff1d(np.arange(ENDS[-1]), ENDS)
    differing = inner[(rows["next_observations"][inner] != rows["observations"][inner + 1]).any(axis=1)]
    assert replaycli.validate(source)["findings"] == []
    assert not replaycli.export(source, to="d4rl").warnings
    with pytest.raises(replaycli.StrictError, match="by rounding"):
        replaycli.export(source, to="minari", reporter=replaycli.Reporter(strict=True))
    written = replaycli.export(source, to="minari")
    (warning,) = written.warnings
    assert (
        warning.startswith(f"in {len(differing)} rows (the first at row {differing[0]})") and "by rounding" in warning
    )
    rows["next_observations"][inner] = rows["observations"][inner + 1]
    assert_same_rows(converted(written.path)[0], rows)


def test_a_difference_beyond_rounding_is_still_refused():
    rows = rounded_through_float32()
    rows["next_observations"][2] *= 1 + 1e-6
    with pytest.raises(replaycli.InputError, match=r"in 1 row \(the first at row 2\)"):
        replaycli.export(write_rows("data.h5", rows), to="minari")


def test_no_rounding_is_reported_for_a_row_that_keeps_its_next_observation():
    rows = taken(rounded_through_float32(), slice(2)) | {"next_known": np.array([True, False])}
    written = replaycli.export(write_rows("data.h5", rows, metadata=WITH_SPACES), to="minari", truncate=True)
    assert not written.warnings
    with h5py.File(written.path / "data/main_data.hdf5") as file:
        np.testing.assert_array_equal(file["episode_0/observations"][1], rows["next_observations"][0])


def test_each_info_lies_beside_its_state():
    rows = with_infos()
    path = replaycli.export(write_rows("data.h5", rows), to="minari").path
    third = taken(rows, slice(ENDS[1] + 1, ENDS[2] + 1))
    with h5py.File(path / "data/main_data.hdf5") as file:
        infos, states = file["episode_2/infos"], file["episode_2/observations"][:]
        np.testing.assert_array_equal(infos["x"], states[:, 0] * 2)
        np.testing.assert_array_equal(infos["noised"], [*third["infos/noised"], np.nan])
        np.testing.assert_array_equal(infos["qpos"], [*states[:-1, :2], [np.nan] * 2])
        np.testing.assert_array_equal(infos["reached"], [[np.nan] * 2, *states[1:, :2]])
        np.testing.assert_array_equal(infos["task/won"], [False, *third["terminals"]], strict=True)
    assert_same_rows(converted(path)[0], rows)


def test_infos_that_were_recorded_before_the_step_stay_together():
    rows = clean((9,))
    rows |= {"infos/qpos": rows["rewards"] * 2, "infos/qvel": rows["observations"][:, 2:]}
    with h5py.File(replaycli.export(write_rows("data.h5", rows), to="minari").path / "data/main_data.hdf5") as file:
        np.testing.assert_array_equal(file["episode_0/infos/qpos"], [*rows["infos/qpos"], np.nan])


def test_an_export_of_release_0_1_is_read_with_its_history():
    rows = with_infos()
    path = replaycli.export(write_rows("data.h5", rows), to="minari").path
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        spare = json.loads(file.attrs.pop("replaycli_spare_infos"))
        for episode in file.values():
            for name in (*spare["first"], *spare["last"]):
                values = episode.pop(name)[:]
                episode[name] = values[1:] if name in spare["first"] else values[:-1]
    back, metadata = converted(path)
    assert_same_rows(back, rows)
    assert json.loads(metadata["source/data/metadata/replaycli_history"])[-1]["command"] == "export"


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("output", "metadata", "flags", "expected"),
    [
        ("out/walk-v1", WITH_SPACES, [], "walk-v1"),
        ("out/walk-v1", FROM_MINARI, [], "D4RL/door/walk-v1"),
        ("root/lab/walk-v1", FROM_MINARI, [], "lab/walk-v1"),
        ("root/walk-v1", FROM_MINARI, [], "walk-v1"),
        ("marked/robots/legs/walk-v1", FROM_MINARI, [], "robots/legs/walk-v1"),
        ("home/.minari/datasets/lab/walk-v1", WITH_SPACES, [], "lab/walk-v1"),
        ("out/walk", FROM_MINARI, ["--dataset-id", "lab/run-v3"], "lab/run-v3"),
    ],
)
def test_the_id_has_its_namespace(output, metadata, flags, expected):
    for folder in ("marked/robots", "marked/robots/legs"):
        Path(folder).mkdir(parents=True)
        Path(folder, "namespace_metadata.json").write_text("{}")
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    source = write_rows("data.h5", clean((3, 4)), metadata=metadata)
    assert run("export", source, "--to", "minari", "-o", output, "--strict", *flags).exit_code == 0
    assert id_of(output) == expected


@pytest.mark.parametrize(("output", "warns"), [("walk-v0", False), ("root/my walk", True), ("root/a/walk-v0", True)])
def test_the_advised_place_is_the_id_below_the_root(output, warns):
    Path("root/a").mkdir(parents=True)
    source, reporter = write_rows("data.h5", clean((3, 4)), metadata=FROM_MINARI), replaycli.Reporter()
    replaycli.export(source, output, to="minari", reporter=reporter)
    [place] = re.findall(r"move it to ([^,\n]+)", "\n".join(reporter.warnings if warns else reporter.notes))
    assert Path(place) == Path("root", id_of(output)).resolve()


def test_no_move_is_advised_onto_another_dataset():
    Path("root/walk-v0").mkdir(parents=True)
    said = run("export", write_rows("walk.h5", clean((3, 4))), "--to", "minari").stderr
    assert "--dataset-id" in said
    assert "move it" not in said
