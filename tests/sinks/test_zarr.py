"""`export --to zarr`, as zarr itself and `convert` read it."""

from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError, OutputError
from replaycli.sinks import diffusion_policy
from tests.pixels import cameras, pixel_rows
from tests.support import assert_same_rows, make_rows, run, write_rows
from tests.teams import ragged_rows, team_rows

zarr = pytest.importorskip("zarr")

STORES = Path(__file__).parents[1] / "data" / "zarr"


def opened(path):
    return zarr.open_group(zarr.storage.ZipStore(path, mode="r") if path.is_file() else str(path), mode="r")


def arrays_in(path):
    return {key: array[:] for key, array in opened(path)["data"].arrays()}


def converted(path, output):
    result = replaycli.convert(path, output, force=True, no_guess=path.parent != STORES)
    with replaycli.open(output) as buffer:
        return buffer.read(0, len(buffer)), result


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["out.zarr", "out.zarr.zip"])
def test_robot_data_goes_back_as_it_came(tmp_path, monkeypatch, name):
    monkeypatch.setattr(diffusion_policy, "CHUNK_BYTES", 100)
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 8)
    rows, _ = converted(STORES / "pusht.zarr.zip", tmp_path / "a.h5")
    written = replaycli.export(tmp_path / "a.h5", tmp_path / name, to="zarr")
    assert not written.warnings
    assert not any("left out" in note for note in written.notes)
    assert written.path.is_file() == name.endswith(".zip")
    assert_same_rows(arrays_in(written.path), arrays_in(STORES / "pusht.zarr.zip"))
    assert opened(written.path)["meta/episode_ends"][:].tolist() == [7, 8, 19, 24]
    assert_same_rows(converted(written.path, tmp_path / "b.h5")[0], rows)


def with_odd_fields():
    rows = make_rows()
    actions, count = rows.pop("actions"), len(rows["rewards"])
    rows |= {"actions/arm": actions, "actions/grip": actions[:, 0] > 0, "infos/speed": actions * 2}
    rows |= {"done": np.ones(count, bool), "masks": actions > 0, "reward": np.arange(count), "infos_speed": actions * 3}
    return rows | {"timeouts": rows["timeouts"] | rows["terminals"], "priorities": np.ones(count)}


@pytest.mark.parametrize(
    "make", [make_rows, with_odd_fields, team_rows, ragged_rows, lambda: pixel_rows(cameras, (3, 1, 4))]
)
@pytest.mark.sweep(2)
def test_every_field_comes_back_and_none_is_in_a_group(tmp_path, make):
    written = replaycli.export(write_rows(tmp_path / "a.h5", rows := make()), to="zarr")
    assert written.path.name == "a.export.zarr"
    assert not list(opened(written.path)["data"].groups())
    assert_same_rows(converted(written.path, tmp_path / "b.h5")[0], rows)


def test_the_key_action_is_for_the_actions(tmp_path):
    rows = pixel_rows(lambda episode, step: {"action": np.float32([episode, step])}, (3, 4))
    arrays = arrays_in(replaycli.export(write_rows(tmp_path / "a.h5", rows), to="zarr").path)
    np.testing.assert_array_equal(arrays["action"], rows["actions"])
    np.testing.assert_array_equal(arrays["action_"], rows["observations/action"])


def test_text_names_and_the_card_come_back(tmp_path):
    lines = [f"{row},{row + 1},{row % 3},{'ab'[row % 2]},{int(row == 9)}" for row in range(10)]
    (tmp_path / "a.csv").write_text("\n".join(["x,y,action,task,done", *lines]))
    replaycli.convert(tmp_path / "a.csv", tmp_path / "a.h5", map="obs=x+y,action=action,done=done")
    assert run("set", tmp_path / "a.h5", "--meta", "fps=10", "-o", tmp_path / "b.h5").exit_code == 0
    written = replaycli.export(tmp_path / "b.h5", to="zarr")
    fields = converted(written.path, tmp_path / "c.h5")[1].fields
    assert (fields["task"].labels, fields["observations"].names) == (("a", "b"), ("x", "y"))
    with replaycli.open(tmp_path / "c.h5") as buffer:
        assert buffer.card == {"fps": 10}


def test_map_names_the_keys_and_what_it_leaves_out_is_named(tmp_path):
    source = write_rows(tmp_path / "a.h5", rows := make_rows())
    written = replaycli.export(source, to="zarr", map="obs=state,action=act")
    assert_same_rows(arrays_in(written.path), {"state": rows["observations"], "act": rows["actions"]})
    assert any(note.startswith("left out rewards, costs, next_observations") for note in written.notes)
    assert written.warnings[0].startswith("2 terminals can't be told from time limits")
    np.testing.assert_array_equal(converted(written.path, tmp_path / "b.h5")[0]["actions"], rows["actions"])


def test_gaps_are_refused_or_end_an_episode(tmp_path):
    source = write_rows(tmp_path / "a.h5", {name: np.delete(rows, 3, 0) for name, rows in make_rows().items()})
    with pytest.raises(InputError, match="can't hold gaps"):
        replaycli.export(source, to="zarr")
    written = replaycli.export(source, to="zarr", truncate=True)
    assert opened(written.path)["meta/episode_ends"][:].tolist() == [3, 6, 18, 23, 32]


@pytest.mark.parametrize("other", ["videos/0.mp4", "notes.txt", "data/notes.txt", "runs/a/.zarray", ".git/HEAD"])
def test_force_replaces_nothing_but_a_store(tmp_path, other):
    source = write_rows(tmp_path / "a.h5", make_rows())
    store = replaycli.export(source, to="zarr").path
    with pytest.raises(OutputError, match="already exists"):
        replaycli.export(source, to="zarr")
    replaycli.export(source, to="zarr", map="obs,action", force=True)
    assert arrays_in(store).keys() == {"obs", "action"}
    for folder in (store, tmp_path / "mine"):
        (folder / other).parent.mkdir(parents=True, exist_ok=True)
        (folder / other).write_text("{}")
        with pytest.raises(OutputError, match="even --force won't remove"):
            replaycli.export(source, folder, to="zarr", force=True)
        assert (folder / other).exists()


def test_the_command_takes_a_folder_but_no_pipe(tmp_path):
    source = write_rows(tmp_path / "a.h5", make_rows())
    assert run("export", source, "--to", "zarr", "-o", f"{tmp_path}/b/").exit_code == 0
    assert "action" in arrays_in(tmp_path / "b")
    assert run("export", source, "--to", "zarr", "-o", "-").exit_code == 2
