"""`apply` stores what a function gives, or nothing."""

import threading
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import UsageError
from tests.edits.support import LENGTHS, edit, edit_in_full
from tests.support import assert_same_rows, run

pytestmark = pytest.mark.usefixtures("rows")


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [32, 32, 32, 4]),
        ({"batch_size": 50}, [50, 50]),
        ({"batch_size": 99}, [99, 1]),
        ({"by": "episode"}, LENGTHS),
    ],
)
def test_each_piece_is_given_once_in_order(rows, options, sizes):
    seen = []

    def relabel(piece):
        seen.append((piece["row"].copy(), threading.current_thread()))
        piece["actions"] *= 0
        return {"rewards": piece["row"][:, None] * 2, "infos": {"size": np.full(len(piece["row"]), len(piece["row"]))}}

    found = edit("apply", function=relabel, **options)
    assert_same_rows(found, rows | {"rewards": rows["row"] * 2.0, "infos/size": np.repeat(sizes, sizes)})
    assert np.array_equal(np.concatenate([own for own, _ in seen]), rows["row"])
    assert {thread for _, thread in seen} == {threading.current_thread()}
    assert "# a program applied a function: function=relabel" in run("inspect", "out.h5").stdout


def test_states_can_change_their_shape(rows):
    def encode(piece):
        return {name: {"code": piece[name][:, :1].astype(np.float16)} for name in ("observations", "next_observations")}

    found = edit("apply", function=encode, drop="infos")
    assert not {"observations", "infos/x"} & found.keys()
    assert np.array_equal(found["next_observations/code"], rows["next_observations"][:, :1].astype(np.float16))


@pytest.mark.parametrize("shard_size", [None, 30])
def test_text_gains_labels_as_they_come(rows, shard_size):
    def name(episode):
        return {"task": [f"task {number}" for number in episode["episode_ids"]]}

    written = replaycli.apply("a.h5", "out", name, "episode", shard_size=shard_size)
    assert list(replaycli.open("out").to_pandas(fields=["task"]).task) == [f"task {n}" for n in rows["episode_ids"]]
    assert len(written.fields["task"].labels) == len(LENGTHS)


def test_only_real_changes_outdate_the_card_and_warn():
    replaycli.set("a.h5", "card.h5", meta={"ref_min_score": 0, "ref_max_score": 1})
    assert not edit_in_full("apply", "card.h5", function=lambda piece: piece)[2].warnings
    assert len(replaycli.open("out.h5").card) == 2
    changes = lambda piece: {"rewards": piece["rewards"] * np.inf, "obs": -piece["observations"]}  # noqa: E731
    said = " ".join(edit_in_full("apply", "card.h5", function=changes)[2].warnings)
    assert "rewards is NaN or infinite" in said and "next_observations stays" in said
    assert not replaycli.open("out.h5").card


def test_a_whole_follows_its_parts(rows):
    given = rows | {"reward_parts": np.stack([rows["rewards"], rows["rewards"] * 0], 1)}
    found = edit("apply", given, function=lambda piece: {"reward_parts": piece["reward_parts"] + 1})
    np.testing.assert_allclose(found["rewards"], rows["rewards"] + 2)


def late(result):
    """Fails only after some rows were written."""
    return lambda piece: {"x": piece["row"]} if piece["row"][0] < 50 else result(piece)


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (late(lambda piece: {"x": piece["row"][1:]}), UsageError, "31 rows of x for the 32 from row 64"),
        (late(lambda piece: {"x": 1}), UsageError, "one value of x"),
        (late(lambda piece: {"y": piece["row"]}), UsageError, "but gave x at first"),
        (late(lambda piece: {"x": piece["row"] / 2}), UsageError, "32.5 in row 65"),
        (late(lambda piece: {"x": piece["actions"]}), UsageError, "but as int64 at first"),
        (late(lambda piece: {"x": ["a"] * 32}), UsageError, "as text"),
        (late(lambda piece: None), UsageError, "must return a dict"),
        (late(lambda piece: fail(RuntimeError("out of memory"))), RuntimeError, "^out of memory$"),
        (lambda piece: fail(KeyError("goal")), KeyError, "goal"),
        (lambda piece: {"episode_ids": piece["row"]}, UsageError, "changes episode_ids"),
        (lambda piece: {"terminals": piece["row"]}, UsageError, "can't hold"),
        (lambda piece: {"observations": piece["row"]}, UsageError, "unlike keys or shapes"),
        (lambda piece: {"x": [None] * 32}, UsageError, "all numbers or all text"),
    ],
)
def test_a_failure_leaves_no_output(function, error, words):
    with pytest.raises(error, match=words):
        replaycli.apply("a.h5", "out.h5", function)
    assert [path.name for path in Path().iterdir()] == ["a.h5"]


def test_a_padded_field_keeps_its_lengths_only_with_its_width(rows):
    given = rows | {"x": np.tile([1.0, 0], (100, 1)), "lengths/x": np.ones(100, np.int32)}
    assert "lengths/x" not in edit("apply", given, function=lambda piece: {"x": piece["x"].sum(1)})
    found, _, reporter = edit_in_full("apply", given, function=lambda piece: {"x": piece["x"] + 1})
    assert "lengths/x" in found and "not zero in the padding" in reporter.warnings[0]
