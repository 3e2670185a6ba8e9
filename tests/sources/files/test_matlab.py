"""MAT-files that scipy and hdf5storage wrote give the same rows, however the steps are laid out."""

import struct
import zlib

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.errors import InputError, LayoutError
from replaycli.labels import texts_of

scipy_io = pytest.importorskip("scipy.io")

LENGTHS = (6, 1, 5)
ROWS = sum(LENGTHS)
RANDOM = np.random.default_rng(0)
WALKS = [RANDOM.normal(size=(length + 1, 4)) for length in LENGTHS]
TRUTH = {
    "observations": np.concatenate([walk[:-1] for walk in WALKS]),
    "actions": RANDOM.integers(1, 4, ROWS),
    "rewards": RANDOM.normal(size=ROWS),
    "next_observations": np.concatenate([walk[1:] for walk in WALKS]),
    "terminals": np.isin(np.arange(ROWS), np.cumsum(LENGTHS) - 1),
}
NAMES = ("Observation", "Action", "Reward", "NextObservation", "IsDone")
COLUMNS = {name: values.astype(float) for name, values in zip(NAMES, TRUTH.values(), strict=True)}
STEPS = [{name: values[row] for name, values in COLUMNS.items()} for row in range(ROWS)]
EPISODES = [
    {name: values[stop - length : stop].T for name, values in COLUMNS.items()}
    for length, stop in zip(LENGTHS, np.cumsum(LENGTHS), strict=True)
]
WORDS = ["left", "rīght", "up"] * 4


def cell(items):
    array = np.empty((1, len(items)), object)
    for place, item in enumerate(items):
        array[0, place] = item
    return array


def structs(records):
    array = np.empty((1, len(records)), [(name, object) for name in records[0]])
    for place, record in enumerate(records):
        array[0, place] = tuple(record.values())
    return array


def each(function, members=COLUMNS):
    return {name: function(values) for name, values in members.items()}


LAYOUTS = {
    "time first": each(lambda values: values.reshape(ROWS, -1)),
    "time last": each(lambda values: values.reshape(ROWS, -1).T),
    "4 x 1 x T in a struct": {"run": {"log": each(lambda values: values.T.reshape(-1, 1, ROWS))}, "gamma": 0.9},
    "logical": COLUMNS | {"IsDone": TRUTH["terminals"]},
    "experiences": {"memory": structs([each(lambda value: cell([np.reshape(value, (-1, 1))]), one) for one in STEPS])},
    "preallocated": {"memory": structs([*STEPS, dict.fromkeys(NAMES, np.empty((0, 0)))])},
    "struct array of episodes": {"episodes": structs(EPISODES)},
    "cell of episodes": {"episodes": cell(EPISODES)},
    "cells side by side": {name: cell([episode[name] for episode in EPISODES]) for name in NAMES},
    "episodes of steps": {"episodes": cell([structs(STEPS[:6]), structs(STEPS[6:7]), structs(STEPS[7:])])},
    "a cell of rows": {"memory": np.concatenate([cell(list(step.values())) for step in STEPS])},
}


@pytest.fixture(params=["7", "7.3"])
def save(request, tmp_path):
    def saved(variables):
        path = tmp_path / "in.mat"
        if request.param == "7":
            scipy_io.savemat(path, variables, do_compression=True)
        else:
            hdf5storage = pytest.importorskip("hdf5storage")
            hdf5storage.savemat(str(path), variables, store_python_metadata=False, truncate_existing=True)
        return path

    return saved


def read(path, **options):
    result = replaycli.convert(path, force=True, **options)
    with replaycli.open(result.written.path) as buffer:
        return buffer[:], result


def assert_true_rows(rows):
    for name, values in TRUTH.items():
        np.testing.assert_array_equal(rows[name], values, strict=True)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(save, layout):
    options = {"map": "obs,action,reward,next_obs,done"} if layout == "a cell of rows" else {}
    rows, result = read(save(LAYOUTS[layout]), **options)
    assert_true_rows(rows)
    assert not result.warnings


def test_the_time_axis_is_shown_and_large_arrays_are_read_in_blocks(save):
    frames = RANDOM.integers(0, 255, (ROWS + 1, 20, 12, 3), np.uint8)
    rows, result = read(save({"obs": np.moveaxis(frames, 0, -1), "act": COLUMNS["Action"], "W": np.ones((2, 5))}))
    np.testing.assert_array_equal(rows["next_observations"], frames[1:], strict=True)
    assert "time runs along the last axis of obs" in result.notes


@pytest.mark.campaign
def test_steps_keep_their_matrices(save):
    steps = [step | dict.fromkeys(["Observation", "NextObservation"], np.arange(6.0).reshape(2, 3)) for step in STEPS]
    cells = {name: cell([step[name] for step in steps]) for name in NAMES[:2]}
    for variables in ({"memory": structs(steps)}, cells, cells | {"Action": cell([np.ones((3, 1))] * ROWS)}):
        assert read(save(variables))[0]["observations"][0].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.campaign
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_episodes_along_the_last_axis(save, axes):
    states, actions, rewards = (RANDOM.normal(size=shape) for shape in ((4, 10, 3), (2, 9, 3), (9, 3)))
    variables = {"obs": states.transpose(axes), "action": actions.transpose(axes), "reward": rewards}
    rows, _ = read(save(variables), pin=["axes=fields, episodes, time"])
    np.testing.assert_array_equal(rows["next_observations"], states.T[:, 1:].reshape(-1, 4))
    np.testing.assert_array_equal(rows["rewards"], rewards.T.ravel())


@pytest.mark.campaign
def test_an_ambiguous_axis_is_refused_with_a_way_out(save):
    path = save({"obs": TRUTH["observations"].T, "action": TRUTH["next_observations"].T / 3})
    with pytest.raises(LayoutError, match=r"there could be 12 steps or 4; pass --pin time_axis=first"):
        read(path)
    np.testing.assert_array_equal(read(path, pin=["time_axis=last"])[0]["observations"], TRUTH["observations"])


@pytest.mark.campaign
def test_one_matrix_has_time_along_its_longer_axis_as_a_guess(save):
    path, columns = save({"D": np.vstack([one.T for one in COLUMNS.values()])}), "obs=0:4,action=4,reward=5"
    rows, result = read(path, map=columns)
    np.testing.assert_array_equal(rows["rewards"], TRUTH["rewards"])
    assert result.notes[0].startswith("guess: time runs along the last axis of D")
    with pytest.raises(LayoutError, match="--pin time_axis=last confirms"):
        read(path, map=columns, no_guess=True)


@pytest.mark.campaign
def test_a_workspace_with_a_model_beside_the_steps(save):
    model = {"A": np.eye(4) / 2, "B": np.ones((4, 1)) / 3, "C": np.ones((2, 4)) / 3}
    states, inputs = RANDOM.normal(size=(4, 41)), RANDOM.normal(size=(1, 40))
    for names, given in (("xu", None), ("XU", "obs=X,action=U"), (("temp", "valve"), "obs=temp,action=valve")):
        rows, _ = read(save(model | dict(zip(names, (states, inputs), strict=True))), map=given)
        np.testing.assert_array_equal(rows["next_observations"], states.T[1:])


@pytest.mark.campaign
def test_text_and_names(save):
    rows, result = read(save(COLUMNS | {"mode": cell(WORDS), "obs_names": cell(list("wxyz")), "env_id": "Walk"}))
    assert texts_of(rows["mode"], result.fields["mode"].labels).tolist() == WORDS
    assert result.fields["observations"].names == tuple("wxyz")


@pytest.mark.campaign
def test_char_matrices_and_sparse_matrices(tmp_path):
    sparse = pytest.importorskip("scipy.sparse").csc_matrix(TRUTH["observations"].T)
    scipy_io.savemat(tmp_path / "in.mat", COLUMNS | {"Observation": sparse, "mode": [f"{word:5}" for word in WORDS]})
    rows, result = read(tmp_path / "in.mat")
    assert_true_rows(rows)
    assert texts_of(rows["mode"], result.fields["mode"].labels).tolist() == WORDS


def version73(path):
    """A file with MATLAB's header, to be filled in."""
    h5py.File(path, "w", userblock_size=512).close()
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return h5py.File(path, "r+")


def element(kind, data):
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


def array(kind, *parts):
    return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))


def version5(path, variable):
    packed = zlib.compress(variable)
    path.write_bytes(b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM" + struct.pack("<II", 15, len(packed)) + packed)
    return path


def test_a_table_is_named_with_the_way_to_save_it(tmp_path):
    with version73(tmp_path / "new.mat") as file:
        file.create_dataset("log", (1, 6), np.uint32).attrs["MATLAB_class"] = np.bytes_("table")
    version5(tmp_path / "old.mat", array(17, *(element(1, text) for text in (b"log", b"MCOS", b"table"))))
    for name in ("new.mat", "old.mat"):
        with pytest.raises(InputError, match=r"a MATLAB table can't be read, so log was left out.*table2struct"):
            read(tmp_path / name)


@pytest.mark.campaign
def test_a_reward_that_cannot_be_read_is_not_passed_over(save):
    with pytest.raises(InputError, match=r"Reward can't be the rewards: it is a MATLAB complex array"):
        read(save(COLUMNS | {"Reward": COLUMNS["Reward"] * 1j}))
    assert "so phase was left out" in read(save(COLUMNS | {"phase": np.array([1j])}))[1].warnings[0]


def test_sizes_that_are_only_declared(tmp_path):
    def declared(kind, *parts):
        return array(kind, element(5, struct.pack("<ii", 2**31 - 1, 1)), element(1, b"x"), *parts)

    sparse = declared(5, element(5, b""), element(5, bytes(8)), element(9, b""))
    for variable, reason in (
        (declared(1), "sharing"),
        (sparse, "expansion"),
        (declared(6, element(9, b"")), "damaged"),
    ):
        with pytest.raises(InputError, match=reason):
            read(version5(tmp_path / "in.mat", variable))


def test_a_cell_that_contains_itself(tmp_path):
    with version73(tmp_path / "in.mat") as file:
        loop = file.create_dataset("loop", (1, 1), h5py.ref_dtype)
        loop[0, 0], loop.attrs["MATLAB_class"] = loop.ref, np.bytes_("cell")
    with pytest.raises(InputError, match="contains itself"):
        read(tmp_path / "in.mat")


@pytest.mark.campaign
@pytest.mark.parametrize("compressed", [False, True])
def test_damage_gives_an_input_error(tmp_path, compressed):
    path = tmp_path / "in.mat"
    scipy_io.savemat(path, LAYOUTS["struct array of episodes"] | {"mode": cell(WORDS[:2])}, do_compression=compressed)
    whole, errors = path.read_bytes(), []
    for place in range(120, len(whole), 37):
        for data in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x88]) + whole[place + 1 :]):
            path.write_bytes(data)
            try:
                replaycli.convert(path, dry_run=True)
            except InputError as error:
                errors.append(str(error))
    assert len(errors) > len(whole) // 37
    assert not [error for error in errors if "does not foresee" in error]
