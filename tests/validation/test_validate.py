"""Each fault is found once and where it is, its command mends it, and clean files raise no alarm."""

import json
import re
import shlex

import h5py
import numpy as np
import pytest

import replaycli
from tests import homemade
from tests.faults import ENDS, FAULTS, changed, clean, numbered_by_flags, shifted, taken, write_foreign
from tests.support import ROOT, run, write_rows

FORMS = {
    "ours": lambda folder, rows: write_rows(folder / "data.h5", rows),
    "foreign": lambda folder, rows: write_foreign(folder / "data.hdf5", rows),
    "no next": lambda folder, rows: write_foreign(folder / "data.hdf5", rows, without=["next_observations"]),
}


def checks(path):
    return [finding["check"] for finding in replaycli.validate(path)["findings"]]


def mended(command):
    result = run(*shlex.split(command)[1:])
    assert result.exit_code == 0, result.stderr
    return result.stderr.splitlines()[-1].removeprefix("wrote ").rpartition(": ")[0]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("fault", "form"), [(fault, form) for fault in FAULTS for form in FORMS if (fault, form) != ("borrowed", "no next")]
)
def test_a_fault_is_found_and_its_command_mends_it(tmp_path, fault, form):
    check, where, rows = FAULTS[fault]
    if (fault, form) == ("infinite", "no next"):
        where = [7, 8]
    report = replaycli.validate(FORMS[form](tmp_path, rows))
    (finding,) = report["findings"]
    assert (finding["check"], finding["count"], finding["rows"]) == (check, len(where), where[:10])
    assert report["valid"] == (check != "non_finite")
    # Episodes of an odd length may be real, so the flag for them is only named.
    assert (finding["command"] is None) == (fault in ("one step", "enormous"))
    named = re.search(r"--[\w-]+( \d+)?", finding["remedy"])
    assert checks(mended(finding["command"] or f"replaycli repair {report['file']} {named[0]}")) == []


@pytest.mark.sweep(2)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", homemade.TASKS)
def test_clean_rollouts_raise_no_alarm(tmp_path, task, form):
    rows = numbered_by_flags(homemade.columns_of(homemade.rollout(task, 3000, limit=40)))
    assert checks(FORMS[form](tmp_path, rows)) == []


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "edit",
    [
        "subsample --fraction 0.1 --seed 0",
        "subsample --fraction 0.9 --seed 0",
        "subsample --fraction 0.3 --by episodes --seed 0",
        "noise --std 0.5 --seed 0",
        "noise --std 3 --rate 0.02 --linked --seed 0",
        "filter --top 0.2",
        "filter --where terminals",
        "normalize",
    ],
)
@pytest.mark.parametrize("task", ["balance", "grid"])
def test_our_own_edits_raise_no_alarm(tmp_path, task, edit):
    rows = numbered_by_flags(homemade.columns_of(homemade.rollout(task, 1000, limit=40)))
    assert checks(mended(f"replaycli {edit} {write_rows(tmp_path / 'data.h5', rows)}")) == []


def test_a_damaged_shard_is_named_and_several_files_are_mended_together(tmp_path):
    path = write_rows(tmp_path / "data.h5", FAULTS["unflagged"][2])
    shards = sorted(replaycli.convert(path, tmp_path / "shards", shard_size=100).written.path.iterdir())
    with h5py.File(shards[1], "r+") as file:
        file["rewards"][0] += 1
    report = json.loads(run("validate", *shards, "--json").stdout)
    assert [(finding["check"], finding["count"]) for finding in report["findings"]] == [("checksum", 1), ("jumps", 5)]
    assert shards[1].name in report["findings"][0]["message"]
    assert checks(mended(report["command"])) == []


def test_a_collision_is_not_a_reset(tmp_path):
    height, speed, states = 1.0, 0.0, []
    for _ in range(2000):
        states.append((height, speed))
        speed = -speed if height < 0 and speed < 0 else speed - 0.2
        height += 0.02 * speed
    rows = {"observations": np.array(states), "actions": np.ones(2000), "terminals": np.zeros(2000, bool)}
    assert checks(write_foreign(tmp_path / "ball.hdf5", rows)) == []


def test_the_sample_buffer_is_clean():
    result = run("validate", ROOT / "sample_data" / "buffer.h5", "--strict")
    assert result.exit_code == 0
    assert "no problems found" in result.stdout


def test_another_tool_s_file_is_judged_before_convert_s_inferences(tmp_path):
    path = homemade.save(tmp_path, homemade.as_rows(homemade.rollout("swing")))
    assert checks(path) == ["jumps"]
    assert checks(replaycli.convert(path).written.path) == []


def test_shifted_flags_are_still_seen_after_convert(tmp_path):
    path = replaycli.convert(write_foreign(tmp_path / "data.hdf5", shifted(clean(), 1))).written.path
    assert checks(path) == ["shifted_flags"]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("by", [-1, 1])
def test_shifted_flags_are_seen_where_the_ids_are_right(tmp_path, by):
    assert checks(write_rows(tmp_path / "data.h5", shifted(clean(), by))) == ["shifted_flags"]


def test_timeouts_on_one_continuous_path_borrow_nothing(tmp_path):
    rows = numbered_by_flags(changed(clean((400,)), "timeouts", [50, 120, 121, 300], True))
    reporter = replaycli.Reporter()
    report = replaycli.validate(write_rows(tmp_path / "maze.h5", rows), reporter=reporter)
    assert [(finding["check"], finding["rows"]) for finding in report["findings"]] == [("one_step_episodes", [121])]
    assert any("go on after 4 flagged ends" in note for note in reporter.notes)


def test_nan_that_stands_for_an_absent_info_is_no_error(tmp_path):
    steps = homemade.rollout("walk")
    rows = [(*step[:5], {"bonus": 1.5} if step[4] else {}) for step in steps]
    path = replaycli.convert(homemade.save(tmp_path, rows)).written.path
    with replaycli.open(path) as buffer:
        assert np.isnan(buffer[:]["infos/bonus"]).any()
    assert checks(path) == []


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", clean())
def test_one_flipped_byte_is_found(tmp_path, name):
    path = write_rows(tmp_path / "data.h5", clean())
    with h5py.File(path) as file:
        offset = file[name].id.get_chunk_info(1).byte_offset + 3
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
    result = run("validate", path, "--json")
    first = json.loads(result.stdout)["findings"][0]
    assert (result.exit_code, first["check"]) == (1, "checksum")
    assert first["message"].endswith(name)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("damage", ["no timeouts", "float flags", "rule", "ids", "steps"])
def test_a_breach_of_the_format_is_an_error_that_repair_mends(tmp_path, damage):
    rows = clean()
    rows = changed(rows, "episode_ids", slice(47, 69), 0) if damage == "ids" else rows
    rows = changed(rows, "episode_steps", 5, 2) if damage == "steps" else rows
    path = write_rows(tmp_path / "data.h5", rows)
    with h5py.File(path, "r+") as file:
        if damage in ("no timeouts", "float flags"):
            del file["timeouts"]
        if damage == "float flags":
            file["timeouts"] = rows["timeouts"].astype(float)
        if damage == "rule":
            file["metadata/partition_rule"][()] = "height > 1"
    report = replaycli.validate(path)
    assert report["findings"][0]["check"] == ("numbering" if damage in ("ids", "steps") else "format")
    assert not report["valid"]
    assert checks(mended(report["command"])) == []


@pytest.mark.parametrize(("damage", "words"), [("cut", "truncated"), ("short", "rows"), ("newer", "upgrade")])
def test_a_file_that_can_t_be_opened_is_a_finding(tmp_path, damage, words):
    path = write_rows(tmp_path / "data.h5", clean())
    with h5py.File(path, "r+") as file:
        if damage == "short":
            del file["actions"]
            file["actions"] = np.ones((100, 2))
        file.attrs["replaycli_format"] = 3 if damage == "newer" else 1
    path.write_bytes(path.read_bytes()[: 9000 if damage == "cut" else None])
    result = run("validate", path, "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.exit_code, finding["severity"], finding["command"]) == (1, "error", None)
    assert words in finding["message"]
    assert run("repair", path).exit_code == 1


def test_a_missing_file_is_a_plain_error(tmp_path):
    result = run("validate", tmp_path / "none.h5")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no such file" in result.stderr


def test_warnings_fail_only_with_strict(tmp_path):
    path = write_rows(tmp_path / "my data.h5", FAULTS["unflagged"][2])
    result, strict = run("validate", path), run("validate", path, "--strict", "--json")
    assert (result.exit_code, strict.exit_code, json.loads(strict.stdout)["valid"]) == (0, 1, False)
    assert "warning: 5 jumps in state with no flag" in result.stdout
    assert f"{ENDS[1]}, {ENDS[3]}" in result.stdout
    assert f"replaycli repair '{path}'" in result.stdout


def test_a_pipe_is_not_named_by_its_temporary_file(tmp_path):
    data = write_rows(tmp_path / "data.h5", FAULTS["nan"][2]).read_bytes()
    report = json.loads(run("validate", "-", "--json", stdin=data).stdout)
    assert (report["file"], report["command"]) == ("standard input", "replaycli repair - -o repaired.h5")


@pytest.mark.sweep(2)
@pytest.mark.parametrize("rows", [0, 1, 2, 3])
def test_tiny_files(tmp_path, rows):
    path = write_rows(tmp_path / "data.h5", taken(clean(), slice(rows)))
    assert checks(path) == []
    assert replaycli.repair(path).rows == rows


def test_a_shard_that_can_t_be_opened_is_named_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replaycli.convert(write_rows("data.h5", clean()), "shards", shard_size=100)
    shard = sorted((tmp_path / "shards").iterdir())[1]
    shard.write_bytes(shard.read_bytes()[:9000])
    (finding,) = replaycli.validate("shards")["findings"]
    assert finding["message"].startswith(f"shards/{shard.name} is truncated")
