"""The ways out: layout files, pins, --no-guess, --time-limit, --ends, --map and the commands in a refusal."""

import pickle
import re

import numpy as np
import pytest

import replaycli
from tests.homemade import (
    Memory,
    as_rows,
    assert_holds,
    columns_of,
    commands_in,
    converted,
    episodes_of,
    follows,
    ring,
    rollout,
    save,
)
from tests.sources.example_buffers import cliff
from tests.support import DATA, run

STEPS = rollout("balance", 120)
FILES = [path for name in ("homemade", "libraries") for path in sorted((DATA / name).iterdir())]


def saved_layout(source, **options):
    path = source.with_name("saved.layout")
    replaycli.convert(source, dry_run=True, save_layout=path, force=True, **options)
    return path


def edited(path, **lines):
    """Give some keys other values, and return the path."""
    text = path.read_text().splitlines()
    for key, value in lines.items():
        [number] = [number for number, line in enumerate(text) if line.startswith(f"{key.removeprefix('slot_')} =")]
        text[number] = f"{key.removeprefix('slot_')} = {value}"
    path.write_text("\n".join(text))
    return path


def ring_object(added):
    stored, position = ring(as_rows(rollout("balance", added)), 100)
    return Memory(buffer=stored, position=position, capacity=100)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "path", [one for one in FILES if not re.search("truth|refused", one.name)], ids=lambda one: one.name
)
def test_a_file_s_own_layout_gives_the_same_checksum(tmp_path, path):
    if "arrow" in path.name:
        pytest.importorskip("pyarrow")
    first = replaycli.convert(path, tmp_path / "first.h5", save_layout=tmp_path / "saved")
    second = replaycli.convert(path, tmp_path / "second.h5", layout=tmp_path / "saved")
    assert second.written.checksum == first.written.checksum
    assert not any(one.guessed for one in second.mapping)


def test_an_export_s_layout_and_odd_keys_survive(tmp_path):
    columns = columns_of(STEPS)
    source = save(tmp_path, {'a "b" = #c': columns.pop("rewards"), "auto": columns["actions"] * 2, **columns})
    first = replaycli.convert(source, tmp_path / "first.h5", map="cost=auto", save_layout=tmp_path / "saved")
    assert (
        replaycli.convert(source, tmp_path / "again.h5", layout=tmp_path / "saved").written.checksum
        == first.written.checksum
    )
    exported = replaycli.export(tmp_path / "first.h5", tmp_path / "out.npz", to="npz").path
    again = replaycli.convert(exported, tmp_path / "third.h5", layout=saved_layout(exported))
    assert again.written.checksum == first.written.checksum


@pytest.mark.campaign
def test_one_layout_serves_rings_that_have_and_have_not_wrapped(tmp_path):
    for added in (60, 130, 275):
        (tmp_path / f"{added}.pkl").write_bytes(pickle.dumps(ring_object(added)))
    layout, sources = saved_layout(tmp_path / "60.pkl"), sorted(tmp_path.glob("*.pkl"))
    assert run("convert", *sources, "--layout", layout, "-o", f"{tmp_path}/out/", "--strict").exit_code == 0
    for added in (60, 130, 275):
        with replaycli.open(tmp_path / "out" / f"{added}.h5") as buffer:
            assert_holds(buffer[:], rollout("balance", added)[-100:])
    assert [one.conversion for one in replaycli.convert_many(sources, tmp_path / "out", layout=layout)] == [None] * 3
    outcomes = replaycli.convert_many(sources, tmp_path / "out", layout=edited(layout, ends="terminal"))
    assert all("already exists" in str(one.error) for one in outcomes)


def test_a_row_number_from_another_file_is_noticed(tmp_path):
    layout = saved_layout(save(tmp_path, ring(as_rows(rollout("swing", 430)), 300)[0]))
    assert "cursor = 130" in layout.read_text()
    source = save(tmp_path, ring(as_rows(rollout("swing", 350)), 300)[0])
    assert "seam is elsewhere" in converted(source, layout=layout)[1]
    assert_holds(converted(source, layout=edited(layout, cursor="auto"))[0], rollout("swing", 350)[50:])


def test_a_layout_sets_the_written_rows_the_cursor_and_a_flag_s_sense(tmp_path):
    rows = as_rows(STEPS, "sarnm")
    source = save(tmp_path, rows[30:] + rows[:30] + as_rows(rollout("balance", 9, seed=1), "sarnm"))
    layout = edited(saved_layout(source), written=120, cursor=90)
    found, said = converted(source, layout=layout)
    assert_holds(found, STEPS)
    assert "not blank" in said
    found, said = converted(source, layout=edited(layout, slot_4="done"))
    assert (found["terminals"] != columns_of(STEPS)["terminals"]).all() and "may be inverted" in said


def test_a_layout_sets_the_axes_and_the_environments(tmp_path):
    lanes = [columns_of(rollout("swing", 20, seed=seed)) for seed in range(3)]
    by_environment = {name: np.array([lane[name] for lane in lanes]) for name in ("observations", "actions")}
    expected = by_environment["observations"].reshape(60, 3)
    by_time = {name: values.swapaxes(0, 1) for name, values in by_environment.items()}
    in_turn = {name: values.reshape(60, -1) for name, values in by_time.items()}
    for value, pin in [
        (by_environment, "axes=fields,environments,time"),
        (by_time, "axes=fields,time,environments"),
        (in_turn, "environments=3"),
    ]:
        rows, _ = converted(save(tmp_path, value), pin=pin)
        np.testing.assert_array_equal(rows["observations"], expected)
        assert np.flatnonzero(~follows(rows)).tolist() == [19, 39] and not rows["timeouts"].any()


def test_an_offset_for_a_reward_that_is_stored_a_row_late(tmp_path):
    episodes = episodes_of(STEPS)
    saved = [
        {
            "obs": [*(step[0] for step in one), one[-1][3]],
            "act": [*(step[1] for step in one), 1],
            "rew": [5.0, *(float(step[3][0]) for step in one)],
        }
        for one in episodes
    ]
    with pytest.raises(replaycli.LayoutError, match=r"'offsets=rew \+1, act \+0'"):
        converted(save(tmp_path, saved), pin=["final_rows=yes", "offsets=rew +1"])
    rows, _ = converted(tmp_path / "old.pkl", pin=["final_rows=yes", "offsets=rew +1, act +0"])
    np.testing.assert_array_equal(rows["rewards"], rows["next_observations"][:, 0])
    assert rows["actions"].tolist() == [step[1] for one in episodes for step in one]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cursor = wheel", "no counter of that name"),
        ("cursor = 500", "there are 100"),
        ("written = 0", "written is 0"),
        ("environments = two", "a whole number"),
        ("environments = 5000", "only 100 rows"),
        ("axes = time, time", "write one of"),
        ("axes = episodes, time, columns", "ragged"),
        ("select = memory", "finds no 'memory'"),
        ("order =", "expected KEY = VALUE"),
        ("offsets = 2 +1", "no spare value"),
        ("ends = maybe", "timeout, terminal"),
        ("4 = dnoe", "dnoe is no role"),
        ("4 = reward", "a second column is reward"),
        ("3 = timeout", "not one number a row"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, cause):
    source = save(tmp_path, ring_object(130))
    key, _, value = (word.strip() for word in line.partition("="))
    layout = edited(saved_layout(source), **{key: value})
    number = [text.strip() for text in layout.read_text().splitlines()].index(line) + 1
    result = run("convert", source, "--layout", layout)
    said = " ".join(result.stderr.split())
    assert result.exit_code and cause in said and not (tmp_path / "old.h5").exists()
    assert f"line {number}" in said or key == "offsets"


def test_a_mistyped_key_a_missing_role_and_a_missing_column(tmp_path):
    source, layout = save(tmp_path, as_rows(STEPS)), tmp_path / "hand.layout"
    for text, cause in [
        ("\ncurser = 3", "line 2: there is no key curser; did you mean cursor"),
        ("[columns]\n0 = obs", "line 2: .* says action"),
        ("[columns]\n0 = obs\n9 = action", r"there is no column 9.*line 3"),
        ("ends = timeout\nends = terminal", "line 2: ends is set twice"),
    ]:
        layout.write_text(text)
        with pytest.raises(replaycli.ReplayError, match=cause):
            converted(source, layout=layout)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_layout_written_by_hand_on_any_system(tmp_path, encoding):
    text = "# née\nAxes = Time, Fields\n\n[Columns]\n0=s\n1\t=\tA\n2 = r # !\n3 = s2\n4 = keep as ended\n"
    (tmp_path / "hand").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    rows, _ = converted(save(tmp_path, as_rows(STEPS)), layout=tmp_path / "hand")
    assert_holds(rows, STEPS, without=["terminals"])
    np.testing.assert_array_equal(rows["ended"], columns_of(STEPS)["terminals"])


def test_a_saved_layout_replaces_no_other_file_unasked(tmp_path):
    source = save(tmp_path, as_rows(STEPS))
    layout = saved_layout(source)
    assert run("convert", source, "--dry-run", "--save-layout", layout).exit_code == 0
    text = edited(layout, ends="terminal").read_text()
    assert "--force" in run("convert", source, "--dry-run", "--save-layout", layout).stderr
    assert layout.read_text() == text
    assert run("convert", source, "--dry-run", "--force", "--save-layout", source).exit_code == 2


def test_a_refusal_saves_its_likeliest_layout_and_offers_commands_that_run(tmp_path):
    steps, rng = rollout("walk"), np.random.default_rng(0)
    (folder := tmp_path / "my runs").mkdir()
    source = save(folder, {"a b": [(s, a, rng.normal(), r, n, d) for s, a, r, n, d, _ in steps]})
    result = run("convert", source, "-o", folder / "out.h5", "--force", "--save-layout", folder / "layout")
    assert result.exit_code == 1
    commands = commands_in(result.stderr)
    assert all("reward" in " ".join(one) and "done" in " ".join(one) for one in commands[:2])
    assert [run(*command).exit_code for command in commands] == [0] * len(commands)
    assert_holds(converted(source, layout=edited(folder / "layout", slot_2="keep", slot_3="reward"))[0], steps)
    piped = run("convert", "-", "-o", "-", stdin=source.read_bytes()).stderr
    assert commands_in(piped)[0][:4] == ["convert", "-", "-o", "-"]


def test_episodes_of_one_and_two_steps_are_read_or_offered_with_their_flag(tmp_path):
    steps = rollout("swing", 4)
    rows = [(steps[0][0] + 1, *steps[0][1:4], True), (steps[1][0] + 2, *steps[1][1:4], True)]
    rows += [(steps[2][0] + 3, *steps[2][1:4], False), (*steps[3][:4], True)]
    try:
        terminals = converted(save(tmp_path, rows))[0]["terminals"]
    except replaycli.LayoutError as refusal:
        [words] = [words for words in commands_in(refusal) if words[-1] == "obs,action,reward,next_obs,done"]
        terminals = converted(tmp_path / "old.pkl", map=words[-1])[0]["terminals"]
    assert terminals.tolist() == [True, True, False, True]


def test_no_guess_refuses_custom_and_passes_proof(tmp_path):
    assert_holds(converted(save(tmp_path, as_rows(STEPS)), no_guess=True)[0], STEPS)
    shuffled = [STEPS[row] for row in np.random.default_rng(0).permutation(120)]
    blank_tail = {name: np.concatenate([one, np.zeros_like(one[:9])]) for name, one in columns_of(STEPS).items()}
    for value, guess in [(as_rows(shuffled), "slot 0 as observations"), (blank_tail, "written = nonblank")]:
        with pytest.raises(replaycli.LayoutError, match=f"only custom speaks for .*{guess}") as refusal:
            converted(save(tmp_path, value), no_guess=True)
        command = commands_in(refusal.value)[0]
        assert "--no-guess" in command and run(*command).exit_code == 0
        with replaycli.open(tmp_path / "converted.h5") as buffer:
            assert len(buffer) == 120


@pytest.mark.campaign
def test_resets_that_leave_no_break_are_pointed_out_and_cut(tmp_path):
    rows, said = converted(source := save(tmp_path, cliff()))
    assert rows["episode_steps"].max() > 12 and "--time-limit 12" in said
    for path in (source, tmp_path / "converted.h5"):
        assert "--time-limit 12" in replaycli.validate(path)["command"]
    rows, said = converted(source, time_limit=12)
    assert rows["episode_steps"].tolist() == list(range(12)) * 30
    np.testing.assert_array_equal(rows["timeouts"], rows["episode_steps"] == 11)
    assert not replaycli.validate(tmp_path / "converted.h5")["findings"] and "--time-limit" not in said


def test_a_flag_at_the_time_limit_is_a_timeout(tmp_path):
    rows, _ = converted(save(tmp_path, [(*step[:4], step[4] or step[5]) for step in STEPS]), time_limit=22)
    assert columns_of(STEPS)["timeouts"].any()
    assert_holds(
        rows,
        [
            (*step[:4], step[4] and not late, late)
            for step, late in zip(STEPS, rows["episode_steps"] == 21, strict=True)
        ],
    )


def test_a_ring_s_first_run_counts_back_from_its_timeout(tmp_path):
    stored, position = ring(cliff(), 353)
    rows, _ = converted(save(tmp_path, Memory(rows=stored, position=position, capacity=353)), time_limit=12)
    assert np.flatnonzero(rows["timeouts"]).tolist() == list(range(4, 353, 12))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("nested", [False, True])
def test_ends_says_what_an_unflagged_end_is(tmp_path, nested):
    episodes = [as_rows(one, "sarn") for one in episodes_of(rollout("swing", 70))]
    rows, _ = converted(
        save(tmp_path, episodes if nested else [row for one in episodes for row in one]), ends="terminal"
    )
    assert np.flatnonzero(rows["terminals"]).tolist() == [21, 43, 65][: 2 + nested] and not rows["timeouts"].any()


@pytest.mark.parametrize("options", [{"time_limit": 0}, {"ends": "done"}, {"pin": "axes"}, {"pin": "speed=3"}])
def test_bad_values(tmp_path, options):
    with pytest.raises(replaycli.UsageError):
        converted(save(tmp_path, as_rows(STEPS)), **options)


def test_map_is_obeyed_over_better_names(tmp_path):
    truth = columns_of(STEPS)
    other = np.arange(120) % 50 == 7
    source = save(tmp_path, truth | {"lost_life": other, "bonus": np.arange(120.0)})
    for text, flags in [("done=lost_life", other), ("mask=lost_life", ~other), ("terminal=lost_life", other)]:
        rows, _ = converted(source, map=f"{text},reward=bonus")
        np.testing.assert_array_equal(rows["terminals"], flags)
        np.testing.assert_array_equal(rows["source_terminals"], truth["terminals"])
        np.testing.assert_array_equal(rows["rewards"], np.arange(120.0))
    for text, cause in [("done=bonus", "other values than 0 and 1"), ("reward=gain", "no column gain")]:
        with pytest.raises(replaycli.LayoutError, match=cause):
            converted(source, map=text)


def test_a_map_of_one_slot_leaves_the_rest_to_the_evidence(tmp_path):
    assert_holds(converted(save(tmp_path, as_rows(STEPS, "sanrm")), map="mask=4")[0], STEPS)


def test_what_was_done_is_in_the_history_as_data(tmp_path):
    conversion = replaycli.convert(save(tmp_path, ring_object(130)), tmp_path / "out.h5")
    with replaycli.open(tmp_path / "out.h5") as buffer:
        [step] = buffer.metadata.history
    assert (step["layout"]["select"], step["layout"]["cursor"]) == ("buffer", "position")
    assert {"kind": "unrolled", "key": "position", "value": 30} in step["facts"]
    assert step["notes"] == [*conversion.notes, *conversion.warnings] and len(step["notes"]) == len(step["facts"])
