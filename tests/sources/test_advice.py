"""The reader's advice works when it is followed, from convert and from the commands that lack its flags."""

import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.sources.facts import ADVICE, NOTES, WARNINGS, Fact
from tests.homemade import Memory, as_rows, columns_of, commands_in, episodes_of, ring, rollout, save
from tests.robots import write_packed
from tests.sources.datasets.tfrecords import episode, write_jpegs, write_rlds
from tests.sources.example_buffers import blank_oldest, cliff, copy_of, in_turn, packed_with_goals, padded, without
from tests.support import run
from tests.teams import in_arrays, recorded

STEPS = rollout("balance")
COLUMNS = columns_of(STEPS)
EPISODES = episodes_of(rollout("swing"))
NO_NEXT = without(COLUMNS, "next_observations", "timeouts")
ORDER = np.random.default_rng(0).permutation(len(STEPS))


def slices():
    def item(columns):
        after = {"observation": columns["next_observations"], "reward": columns["rewards"][:, None]}
        after["done"] = columns["terminals"][:, None]
        return {"observation": columns["observations"], "action": columns["actions"], "next": after}

    return {"_storage": {"_storage": [item(columns_of(one[: 5 + n])) for n, one in enumerate(EPISODES)], "_len": 9}}


def log(ids):
    steps = np.array([(ids[:row] == one).sum() for row, one in enumerate(ids)])
    return without(NO_NEXT, "terminals") | {"episode": ids, "step": steps}


def text_file(text):
    Path("log.csv").write_text(text)
    return Path("log.csv")


def table_file(**columns):
    states = np.random.default_rng(0).normal(size=40)
    return text_file(pd.DataFrame({"obs": states, "action": 1, "reward": 0.5, **columns}).to_csv(index=False))


def matlab_file():
    pytest.importorskip("scipy.io").savemat("log.mat", {"log": np.random.default_rng(0).normal(size=(8, 40))})
    return Path("log.mat")


def blank_store():
    zarr = pytest.importorskip("zarr", "3")
    store = zarr.open_group("blank.zarr", mode="w")
    for key, values in {"data/state": np.ones((3, 2)), "data/action": np.zeros(3), "meta/episode_ends": [3]}.items():
        store.create_array(key, data=np.array(values))
    return Path("blank.zarr")


def robot_folder():
    pytest.importorskip("pyarrow")
    write_packed(Path("arm"), [[0, 1, 2]], columns={"next.done": [False, False, True]})
    return Path("arm")


# For each fact: a source that raises it, and any flags that that needs.
SOURCES = {
    "shuffled": lambda: [as_rows(STEPS)[row] for row in ORDER],
    "unrelated": lambda: {name: values[ORDER] for name, values in NO_NEXT.items()},
    "maybe_reward": lambda: without(COLUMNS, "rewards") | {"net gain": np.random.default_rng(0).normal(size=200)},
    "maybe_flag": lambda: without(COLUMNS, "terminals", "timeouts") | {"it fell": COLUMNS["terminals"]},
    "columns_over": packed_with_goals,
    "swapped": lambda: (
        COLUMNS | {"observations": COLUMNS["next_observations"], "next_observations": COLUMNS["observations"]}
    ),
    "inverted": (lambda: as_rows(STEPS, "sarnm"), "--map", "obs,action,reward,next_obs,done"),
    "blank_doubted": lambda: padded(columns_of(rollout("grid"))) | {"ptr": 200},
    "data_left_out": lambda: Memory(**columns_of(STEPS[:60] + rollout("balance", 140, seed=1)), ptr=60, size=60),
    "blank_kept": lambda: blank_oldest()[0],
    "size_doubted": lambda: Memory(**COLUMNS, size=61, capacity=200),
    "scaled": lambda: copy_of("sb3_her.pkl", Path()),
    "other_places": lambda: {"memory": as_rows(STEPS), "nstep_buffer": as_rows(STEPS[:30])},
    "only_newest": lambda: NO_NEXT | {"next_obs": COLUMNS["next_observations"][-1:]},
    "cursor_doubted": lambda: without(columns_of(rollout("grid")), "next_observations") | {"idx": 22},
    "seam_unseen": lambda: Memory(memory=[as_rows(one) for one in EPISODES], capacity=len(EPISODES)),
    "bad_turn": (lambda: ring(as_rows(rollout("swing", 350)), 300)[0], "--pin", "cursor=130"),
    "maybe_turns": lambda: without(columns_of(in_turn(0)[1]), "next_observations"),
    "period": cliff,
    "stretches": slices,
    "final_steps": lambda: write_rlds(Path("rlds"), [episode([1, 0])]),
    "dropped_steps": (lambda: write_rlds(Path("rlds"), [episode([1, 2])]), "--pin", "last_steps=final"),
    "real_last_steps": lambda: write_rlds(Path("rlds"), [episode([1, 2])]),
    "blank_last_steps": lambda: write_rlds(Path("rlds"), [episode([0, 2]), episode([1, 0])]),
    "unflagged_last_steps": lambda: write_rlds(Path("rlds"), [episode([1, 2], last=None)]),
    "jpeg_files": lambda: write_jpegs(Path("rlds"))[0],
    "either_end": robot_folder,
    "absent_chunks": blank_store,
    "maybe_agents": lambda: in_arrays(recorded("spread")),
    "agents_shown": lambda: [(*row[:2], row[2][[0, 0, 0]], *row[3:]) for row in in_arrays(recorded("spread"))],
    "maybe_bandit": lambda: without(NO_NEXT, "terminals"),
    "time_axis_guess": (matlab_file, "--map", "obs=0:4,action=4,reward=5"),
    "missing_steps": lambda: {name: np.delete(values, 3, axis=0) for name, values in log(np.arange(200) // 20).items()},
    "ids_recur": lambda: without(log(np.arange(200) // 20 % 5), "step"),
    "guessed": lambda: without(log(np.arange(200) % 10), "step"),
    "other_ids": lambda: table_file(user_id=np.arange(40) // 10),
    "odd_step": lambda: table_file(episode=np.arange(40) // 10, born=np.datetime64("2000-01-01") + ORDER[:40] ** 2),
    "padded": lambda: text_file("obs,action,reward,lot\n" + "".join(f"{n},{n % 2},1,0{n % 3}\n" for n in range(9))),
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(value):
    Path("my runs").mkdir()
    return value if isinstance(value, Path) else save(Path("my runs"), value)


def facts_of(source, *flags):
    result = run("convert", source, *flags, "-o", "out.h5", "--force")
    assert result.exit_code == 0, result.stderr
    with replaycli.open("out.h5") as buffer:
        return {one["kind"]: one for one in buffer.metadata.history[-1]["facts"]}, result.stderr


def test_every_flag_in_a_sentence_is_tried():
    templates = NOTES | WARNINGS
    assert SOURCES.keys() == ADVICE.keys() == {kind for kind, text in templates.items() if "{flags}" in text}
    assert not [text for text in templates.values() if any(flag in text for flag in ("--map", "--pin", "--select"))]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", SOURCES)
def test_advice_in_a_note_or_warning(kind):
    make, *flags = SOURCES[kind] if isinstance(SOURCES[kind], tuple) else [SOURCES[kind]]
    facts, said = facts_of(source := saved(make()), *flags)
    advice = Fact(kind, facts[kind]).advice
    assert shlex.join(advice) in said and "Only convert" not in said
    with replaycli.open("out.h5") as buffer:
        before = buffer.checksum
    facts_of(source, *flags, *advice)
    with replaycli.open("out.h5") as buffer:
        # The ranges of a packed array are for the user to change, and the other two leave the rows as they are.
        assert (buffer.checksum == before) == (kind in ("columns_over", "jpeg_files", "absent_chunks"))
    if kind in WARNINGS and not flags:
        commands = commands_in(run("subsample", source, "--size", 5, "-o", "few.h5").stderr)
        assert ["convert", str(source), *advice] in commands
        assert run("convert", source, *advice).exit_code == 0
        with replaycli.open("few.h5") as buffer:
            assert "my runs" not in str(buffer.metadata.history)


REFUSED = {
    "roles": lambda: [(s, a, r * s[0], float(s[1]), n, d) for s, a, r, n, d, _ in rollout("swing")],
    "buffers": lambda: {"train": COLUMNS, "test": columns_of(rollout("walk"))},
    "next shape": lambda: COLUMNS | {"next_observations": COLUMNS["next_observations"][:, :3]},
    "spare value": lambda: [
        {"obs": one["observations"], "actions": one["actions"], "rewards": np.append(one["rewards"], 1)}
        for one in map(columns_of, EPISODES)
    ],
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", [["inspect"], ["validate"], ["noise", "--std", "0.1", "-o", "noised.h5"]])
@pytest.mark.parametrize("kind", REFUSED)
def test_advice_in_a_refusal(kind, command):
    refusal = run(command[0], saved(REFUSED[kind]()), *command[1:])
    assert refusal.exit_code == 1
    assert run(*commands_in(refusal.stderr)[0]).exit_code == 0
    assert run(command[0], "my runs/old.h5", *command[1:]).stderr.count("error: ") == 0


def test_a_pin_that_leaves_a_spare_value():
    said = run("convert", source := saved(REFUSED["spare value"]()), "--pin", "offsets=none").stderr
    assert run("convert", source, "--pin", shlex.split(said.partition("; --pin ")[2])[0]).exit_code == 0


def test_a_file_in_which_nothing_is_found():
    source = saved({"log": {"angle": COLUMNS["observations"][:, 0], "torque": COLUMNS["observations"][:, 1]}})
    with pytest.raises(replaycli.LayoutError) as refusal:
        replaycli.inspect(source)
    filled = {"PATH": "log", "obs=KEY,action=KEY,reward=KEY": "obs=angle,action=torque"}
    assert run(*(filled.get(word, word) for word in commands_in(refusal.value)[0])).exit_code == 0


def test_the_command_has_a_free_output_and_the_limits():
    source = saved(SOURCES["maybe_turns"]())
    for _ in range(3):
        [command] = commands_in(run("inspect", source, "--strict", "--limit", "sharing=99").stderr)
        assert "sharing=99" in command
        assert run(*command).exit_code == 0


def test_the_command_for_a_pipe():
    data = saved(REFUSED["buffers"]()).read_bytes()
    assert run(*commands_in(run("inspect", "-", stdin=data).stderr)[0], stdin=data).exit_code == 0
    assert Path("stdin.h5").exists()


def test_the_command_that_shows_how_a_file_was_read():
    note = run("inspect", saved(COLUMNS)).stderr.splitlines()[0]
    assert "-> observations" in run(*shlex.split(note.partition("run: replaycli ")[2])).stdout


def test_a_file_of_ours_that_breaks_the_format_takes_the_flags():
    path = replaycli.convert(saved(SOURCES["swapped"]())).written.path
    with h5py.File(path, "r+") as file:
        del file["episode_ids"]
    assert run(*commands_in(run("repair", path, "-o", "mended.h5").stderr)[0]).exit_code == 0


def test_priorities_from_leaves_without_an_alpha():
    tree = np.concatenate([np.full(2**level, 2.0 ** (9 - level)) for level in range(9)])
    said = facts_of(saved(Memory(memory=as_rows(rollout("balance", 256)), tree=tree)))[1]
    advice = said.partition("priorities with: replaycli ")[2].splitlines()[0]
    assert run(*shlex.split(advice.replace("FILE", "out.h5").replace("ALPHA", "0.5")), "-o", "set.h5").exit_code == 0
    with replaycli.open("set.h5") as buffer:
        assert (buffer[:]["priorities"] == 4).all()
