"""Each piece of advice that export gives, followed."""

import re
import shlex

import numpy as np
import pytest

import replaycli
from tests.faults import changed, clean, numbered_by_flags, taken
from tests.support import assert_same_rows, run, write_rows

ROWS = clean((9, 12, 7, 12))
NO_REWARDS = {name: values for name, values in ROWS.items() if name not in ("rewards", "costs")}
IN_PARTS = {name + "/x" * name.endswith("observations"): values for name, values in ROWS.items()}
GAPPED = taken(ROWS, np.r_[0:3, 5:40])
UNKNOWN = ROWS | {"next_known": ~ROWS["timeouts"]}
SHUFFLED = ROWS | {"episode_ids": 2 * np.arange(40), "episode_steps": np.ones(40, np.int32)}
UNFLAGGED = numbered_by_flags(changed(ROWS, "terminals", slice(None), False))
NPZ = "export to npz without --map"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(source, *flags):
    result = run("export", source, "--force", "--to", *flags)
    return result.exit_code, " ".join(result.stderr.split())


def succeeds(line):
    return run(*shlex.split(line)).exit_code == 0


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("rows", "flags", "truncates"),
    [
        (GAPPED, ["d4rl"], True),
        (GAPPED, ["npz", "--map", "obs,action,timeout"], True),
        (GAPPED, ["pickle", "--layout", "episodes"], True),
        (SHUFFLED, ["d4rl"], True),
        (UNKNOWN, ["pickle"], True),
        (UNFLAGGED | {"next_known": ~ROWS["timeouts"]}, ["minari"], True),
        (SHUFFLED | {"next_known": np.zeros(40, bool), "terminals": np.zeros(40, bool)}, ["minari"], False),
        (ROWS | {"observations": ROWS["observations"] + 1}, ["minari"], False),
        (IN_PARTS, ["d4rl"], False),
    ],
)
def test_truncate_and_npz_are_the_ways_out(rows, flags, truncates):
    code, said = exported(write_rows("a.h5", rows), *flags)
    assert (code, NPZ in said, "--truncate" in said) == (1, True, truncates)
    assert not re.search("subsample|noise|repair|csv", said)
    assert exported("a.h5", *flags, "--truncate")[0] == (0 if truncates else 1)
    assert exported("a.h5", "npz", "--strict")[0] == 0


def test_npz_keeps_every_field_as_it_is():
    rows = GAPPED | {"frames": np.ones((38, 2, 2), np.uint8)}
    with np.load(replaycli.export(write_rows("a.h5", rows), to="npz").path) as arrays:
        assert_same_rows(dict(arrays), rows)


def test_minari_takes_the_parts_that_d4rl_refuses():
    assert "export to minari" in exported(write_rows("a.h5", IN_PARTS), "d4rl")[1]
    assert exported("a.h5", "minari")[0] == 0


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("command", "flags", "flag"),
    [
        ("subsample", "--fraction 0.5", "--by episodes"),
        ("noise", "--std 0.1", "--linked"),
        ("noise", "--std 1 --rate 0.2", "--linked"),
    ],
)
def test_the_edit_at_fault_is_run_again(command, flags, flag):
    line = f"{command} {write_rows('a.h5', ROWS)} {flags} --seed 0 -o b.h5 --force"
    assert succeeds(line)
    assert f"{command} a.h5 again with {flag}" in exported("b.h5", "minari")[1]
    assert succeeds(f"{line} {flag}")
    assert all("inferred" in warning for warning in replaycli.export("b.h5", to="minari").warnings)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("field", ["obs.x", "obs['x']", "next_obs"])
def test_noise_on_states_is_blamed_however_the_field_was_spelled(field):
    replaycli.noise(write_rows("a.h5", IN_PARTS), "b.h5", fields=field, std=0.1, seed=0)
    assert "noise a.h5 again with --linked" in exported("b.h5", "minari")[1]
    replaycli.noise("a.h5", "c.h5", fields=field, std=0.1, seed=0, linked=True)
    assert all("inferred" in warning for warning in replaycli.export("c.h5", to="minari").warnings)


@pytest.mark.parametrize("options", [{"linked": True}, {"fields": "rewards"}])
def test_noise_is_not_blamed_for_resets(options):
    replaycli.noise(write_rows("a.h5", UNFLAGGED), "b.h5", std=0.01, seed=0, **options)
    assert "--linked" not in exported("b.h5", "minari")[1]
    back = replaycli.convert(replaycli.export("b.h5", to="minari", truncate=True).path, "back.h5").written.path
    with replaycli.open(back) as found, replaycli.open("b.h5") as noised:
        assert found[:]["episode_ids"].tolist() == ROWS["episode_ids"].tolist()
        np.testing.assert_array_equal(found[:]["next_observations"], noised[:]["next_observations"])


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (NO_REWARDS, ["d4rl"]),
        (ROWS | {"terminations": ROWS["costs"]}, ["minari"]),
        (ROWS | {"episode_terminals": ROWS["terminals"]}, ["d4rl"]),
        (ROWS | {"timeouts": ROWS["terminals"] | ROWS["timeouts"]}, ["d4rl"]),
        (NO_REWARDS, ["pickle", "--layout", "pair"]),
    ],
)
def test_the_advised_set_command_ends_the_message(rows, flags):
    said = exported(write_rows("a.h5", rows), *flags)[1]
    [words] = re.findall(r"replaycli set FILE ('.*?'|--\w+ \w+)", said)
    known = "--meta 'observation_space=Box(-inf, inf, 4)' --meta 'action_space=Box(-1, 1, 2)'"
    assert succeeds(f"set a.h5 {words.replace('EXPR', 'terminals')} {known} -o b.h5")
    code, said = exported("b.h5", *flags, "--strict")
    assert (code, words in said) == (0, False)


def test_a_partition_rule_is_kept_as_a_field():
    replaycli.set(write_rows("a.h5", ROWS), "b.h5", partition="rewards > 0.5")
    [words] = re.findall(r"replaycli set FILE ('.*?')", exported("b.h5", "npz")[1])
    assert succeeds(f"set b.h5 {words} -o c.h5")
    with np.load(replaycli.export("c.h5", to="npz").path) as arrays:
        assert arrays["partition"].tolist() == (ROWS["rewards"] > 0.5).tolist()


def test_map_takes_the_names_that_are_offered():
    rows = UNKNOWN | {"priorities": ROWS["costs"], "infos/a": ROWS["costs"], "t": ROWS["costs"]}
    offered = exported(write_rows("a.h5", rows), "pickle", "--map", "speed")[1].partition("any of ")[2].split(", ")
    assert set(offered) == set(rows)
    assert exported("a.h5", "pickle", "--map", ",".join(offered), "--strict")[0] == 0
    said = exported("a.h5", "pickle", "--truncate")[1]
    [left_out] = re.findall(r"left out ([\w, ]+); --map can give each a slot", said)
    assert "--map can give timeout a slot" in said
    code, said = exported("a.h5", "pickle", "--truncate", "--map", f"obs,action,reward,next_obs,timeout,{left_out}")
    assert (code, "--map" in said) == (0, False)
