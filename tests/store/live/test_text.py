"""Text, names and the card in a live buffer."""

import enum
import json
import multiprocessing
import os
import pickle
import signal
import time

import h5py
import numpy as np
import pytest

import replaycli
from replaycli import Field, UsageError
from replaycli.labels import texts_of
from replaycli.store.live.label_log import LEAST_ROOM, LabelLog
from tests.store.live.support import row

CODE = np.dtype(np.int32)
VECTOR = Field(np.dtype(np.float32), (3,), names=("x", "y", "z"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def text(buffer, name, rows=None):
    return texts_of((buffer[:] if rows is None else rows)[name], buffer.fields[name].labels).tolist()


def rows(*numbers):
    return {name: np.array([row(number)[name] for number in numbers]) for name in row(0)}


def test_text_keeps_its_codes_through_eviction_closing_and_resuming(path):
    class Move(str, enum.Enum):
        UP = "up"

    with replaycli.create(path, 4, card={"env_id": "Maze-v0", "fps": "30"}) as live:
        for number, action in enumerate(["left", np.str_("é\n\0."), Move.UP, 0]):
            live.add(**row(number) | {"actions": action})
        live.extend(**rows(4, 5) | {"actions": np.array(["", "left"])})
        assert live.fields["actions"].dtype == CODE
        for reader in (live, replaycli.open(path), pickle.loads(pickle.dumps(live))):
            assert reader.fields["actions"].labels == ("left", "é\n\0.", "up", "")
            assert text(reader, "actions") == ["up", "left", "", "left"]
    assert set(replaycli.open(path).metadata.values) == {"live"}
    with replaycli.open(path, "a") as live:
        live.extend(**rows(6, 7) | {"actions": ["down", "up"]})
        assert live[:]["actions"].tolist() == [3, 0, 4, 2]
    assert text(replaycli.open(path), "actions") == ["", "left", "down", "up"]
    assert replaycli.open(path).card == {"env_id": "Maze-v0", "fps": 30}


def test_text_in_dict_observations_and_infos_of_parallel_environments(path):
    def step(now, after, **infos):
        states = {"observations": {"room": now}, "next_observations": {"room": after}}
        live.add_step(**rows(0, 1) | states, infos=infos, autoreset="same_step")

    live = replaycli.create(path, 10)
    step(("hall", "attic"), ("cellar", "hall"))
    step(("cellar", "hall"), ("roof", "hall"), why=np.array([None, "fell"], object), _why=np.array([False, True]))
    assert live.fields["observations/room"].labels == live.fields["next_observations/room"].labels
    assert text(live, "observations/room") == ["hall", "cellar", "attic", "hall"]
    assert text(live, "next_observations/room") == ["cellar", "roof", "hall", "hall"]
    assert text(live, "infos/why") == ["", "", "", "fell"]
    assert live[:]["infos/why_known"].tolist() == [False, False, False, True]


def test_text_that_comes_and_goes(path):
    live = replaycli.create(path, 10)
    for number, extras in enumerate([{"note": "a"}, {"note": None}, {"tags": ["b", "c"]}, {"note": "d"}]):
        live.add(**row(number), **extras)
    assert text(live, "note") == ["a", "", "", "d"]
    assert text(live, "tags") == [["", ""], ["", ""], ["b", "c"], ["", ""]]
    assert live[:]["note_known"].tolist() == [True, False, False, True]


def test_none_is_absent_in_a_row_with_every_key(path):
    live = replaycli.create(path, 10)
    live.add(**row(0), speed=1.5)
    live.add(**row(1), speed=None, priorities=3)
    np.testing.assert_array_equal(live[:]["speed"], [1.5, np.nan])
    assert live[:]["priorities"].tolist() == [1, 3]


def test_a_refused_row_leaves_no_label(path):
    live = replaycli.create(path, 10)
    live.add(**row(0), task="a")
    before = path.read_bytes()
    for change, message in [
        ({"observations": np.zeros(2)}, "must have the shape"),
        ({"task": ["b"]}, "must have the shape"),
        ({"task": 1}, "task takes text, or the code of one of its 1 label, not 1"),
        ({"task": 0.0}, "task takes text"),
        ({"actions": "b"}, "actions must hold numbers"),
        ({"other": "c", "rewards": "d"}, "rewards must hold numbers"),
        ({"episode_ids": 0, "episode_steps": -1}, "can't be negative"),
    ]:
        with pytest.raises(UsageError, match=message):
            live.add(**row(1) | {"task": "b"} | change)
    with pytest.raises(UsageError, match="task mixes text with 0"):
        live.extend(**rows(1, 2), task=["b", 0])
    with replaycli.limits(labels=2), pytest.raises(UsageError, match=r"limits\(labels=VALUE\)"):
        live.extend(**rows(1, 2), task=["b", "c"])
    assert live.fields["task"].labels == ("a",) and len(live) == 1
    assert path.read_bytes().count(b'"b"') == before.count(b'"b"')


def test_rules_and_samplers_learn_labels_that_come_later(path):
    live = replaycli.create(path, 3, admit="task != 'junk'", partition="task == 'rare'", partition_capacity=2)
    live.add(**row(0), task="usual")
    follower = pickle.loads(pickle.dumps(replaycli.UniformSampler(live, where="task in ['rare', 'late']")))
    sampler = replaycli.PartitionedSampler(live, fraction=0.5, seed=0)
    assert not follower.ready and not sampler.sample(4)["in_partition"].any()
    live.add(**row(1), task="junk")
    live.add(**row(2), task="rare")
    live.extend(**rows(3, 4, 5, 6), task=["usual", "junk", "usual", "late"])
    assert live[:]["actions"].tolist() == [2, 3, 5, 6]
    assert text(live, "task", sampler.sample(4))[:2] == ["rare", "rare"]
    assert set(follower.sample(50)["actions"].tolist()) == {2, 6}


@pytest.mark.campaign
def test_new_labels_seldom_rewrite_the_file(path):
    live, files = replaycli.create(path, 4), set()
    words = [f"{number:0200}" for number in range(2 * LEAST_ROOM // 200)]
    for number, word in enumerate(words):
        live.add(**row(number), task=word)
        files.add(path.stat().st_size)
    assert len(files) == 2
    assert replaycli.open(path).fields["task"].labels == tuple(words)


def test_rows_of_another_buffer_keep_their_text(path):
    with replaycli.create(path.with_name("other.h5"), fields={"observations": VECTOR, "actions": str}) as other:
        other.add(**{name: value for name, value in row(0).items() if name != "rewards"} | {"actions": "right"})
        other.extend(**other[:] | {"actions": ["left"]})
    other = replaycli.open(other.path)
    copy = replaycli.create(path, fields=other.fields)
    copy.extend(**other[:])
    assert text(copy, "actions") == ["right", "left"]
    fresh = replaycli.create(path.with_name("fresh.h5"))
    fresh.extend(other, **other[1:])
    assert fresh.fields["actions"].labels == ("right", "left") and fresh.fields["observations"].names == VECTOR.names
    own = replaycli.create(path.with_name("own.h5"))
    own.extend(**other[:] | {"actions": ["left", "stay"]})
    own.extend(other)
    assert text(own, "actions") == ["left", "stay", "right", "left"]
    with pytest.warns(UserWarning, match=r"use live.extend\(other, \*\*rows\)") as caught:
        own.extend(**other[:])
    assert caught[0].filename == __file__


@pytest.mark.campaign
def test_declared_labels_names_and_the_card_survive_and_are_checked(path):
    def create(labels, names=VECTOR.names, **options):
        fields = {"observations": Field(np.float32, (3,), names=names), "actions": Field(np.int8, labels=labels)}
        return replaycli.create(path, fields=fields | {"rewards": float}, resume=True, **options)

    with create(["left", "right"], card={"env_id": "Maze-v0"}) as live:
        live.add(**row(1))
    with pytest.raises(UsageError, match=r"the labels of actions are left, right in .* but right, left in fields="):
        create(["right", "left"])
    with pytest.raises(UsageError, match="the names of observations are x, y, z"):
        create([], names=["z", "y", "x"])
    with pytest.raises(UsageError, match=r"actions is text \(int8\) in .* but int8 in fields="):
        create(None)
    with pytest.raises(UsageError, match="fps takes a finite number"):
        create([], card={"fps": "fast"})
    with pytest.raises(UsageError, match="must be a list of distinct text"):
        create(["a", "a"])
    create(["left", "right", "stay"], names=None, card={"licence": "MIT"}).close()
    buffer = replaycli.open(path)
    assert buffer.fields["actions"].labels == ("left", "right", "stay") and text(buffer, "actions") == ["right"]
    assert buffer.fields["next_observations"].names == ("x", "y", "z")
    assert buffer.card == {"env_id": "Maze-v0", "licence": "MIT"}


def test_a_label_that_a_kill_cut_short_does_not_count(path):
    live = replaycli.create(path, 10)
    live.add(**row(0), task="a")
    with h5py.File(path, locking=False) as file:
        log = file["metadata/added_labels"]
        assert json.loads(log[()]) == {"task": ["a"]}
        end = log.id.get_offset() + len(log[()])
    with path.open("r+b") as stream:
        stream.seek(end + 1)
        stream.write(b'"task": ["a long label that never came"]}\n')
    assert replaycli.open(path).fields["task"].labels == ("a",)
    live.add(**row(1), task="b")
    assert replaycli.open(path).fields["task"].labels == ("a", "b")


def test_added_labels_count_in_a_finished_file_as_release_0_1_leaves_them(path):
    with replaycli.create(path, 10) as live:
        live.add(**row(0), task="a")
    with h5py.File(path, "r+") as file:
        file["metadata/added_labels"] = '{"task": ["b"], "gone": ["x"]}\n{"task": ["c"]}\n'
    assert replaycli.open(path).fields["task"].labels == ("a", "b", "c")
    with h5py.File(path, "r+") as file:
        file["metadata/added_labels"][()] = '{"task": ["a"]}\n'
    with pytest.raises(replaycli.InputError, match="metadata/added_labels is damaged"):
        replaycli.open(path)


def test_ctrl_c_after_a_label_is_stored(path, monkeypatch):
    def interrupted(log, added, append=LabelLog.append):
        append(log, added)
        raise KeyboardInterrupt

    live = replaycli.create(path, 10, admit="task != 'b'")
    live.add(**row(0), task="a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LabelLog, "append", interrupted)
        live.add(**row(1), task="b")
    live.extend(**rows(2, 3), task=["c", "b"])
    assert live.fields["task"].labels == ("a", "b", "c") and text(live, "task") == ["a", "c"]


def write_forever(path):
    live = replaycli.create(path, 500, resume=True)
    number = int(live[-1]["actions"]) + 1 if len(live) else 0
    while True:
        live.add(**row(number), task=f"task {number // 2}")
        number += 1


@pytest.mark.campaign
def test_readers_and_kills_never_find_a_code_without_its_text(path):
    def check(buffer):
        block = buffer[:]
        assert text(buffer, "task", block) == [f"task {number // 2}" for number in block["actions"]]

    with replaycli.create(path, 500) as live:
        live.add(**row(0), task="task 0")
    for attempt in range(8):
        writer = multiprocessing.get_context("fork").Process(target=write_forever, args=(path,))
        writer.start()
        try:
            time.sleep(0.1 + attempt / 100)
            check(replaycli.open(path))
        finally:
            os.kill(writer.pid, signal.SIGKILL)
            writer.join()
        check(replaycli.open(path))
    assert len(replaycli.open(path).fields["task"].labels) > 1
