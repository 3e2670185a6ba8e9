"""An edit says when it moves rows into or out of the partition or the violations."""

from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import Reporter, StrictError
from tests.edits.support import edit_in_full, follow
from tests.support import make_rows, write_rows

pytestmark = pytest.mark.usefixtures("rows")


def moves(was, now):
    return f"goes from {was.sum()} rows to {now.sum()}: {(now & ~was).sum()} in and {(was & ~now).sum()} out"


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("command", "options", "storage", "output"),
    [
        ("normalize", {}, {}, "out.h5"),
        ("normalize", {"shard_size": 30}, {}, "out"),
        ("noise", {"std": 3, "seed": 0}, {"shard_size": 30}, "out/"),
        ("set", {"assignments": ["obs = obs - 2", "next_obs = next_obs - 2"]}, {"shard_size": 30}, "out/"),
    ],
)
def test_a_moved_partition_gets_one_warning_with_the_counts(rows, command, options, storage, output):
    source = replaycli.set("a.h5", "p", partition="obs[0] > 3", **storage).path
    with pytest.raises(StrictError, match="the partition"):
        edit_in_full(command, source, output, reporter=Reporter(strict=True), **options)
    assert not Path(output).exists()
    made, _, said = edit_in_full(command, source, output, **options)
    (warning,) = said.warnings
    was = rows["observations"][:, 0] > 3
    assert moves(was, made["observations"][:, 0] > 3) in warning
    follow(warning, "p", "marked.h5")
    made, _, said = edit_in_full(command, "marked.h5", "kept", **options)
    assert np.array_equal(made["partition"], was) and not said.warnings


def test_rows_that_swap_sides_are_a_move(rows):
    _, _, said = edit_in_full("set", rows | {"costs": np.arange(100) % 2.0}, assignments="costs = 1 - costs")
    assert "goes from 50 rows to 50: 50 in and 50 out" in said.warnings[0]


def test_violations_are_watched_beside_another_partition(rows):
    made, _, said = edit_in_full(
        "noise", replaycli.set("a.h5", partition="obs[0] > 1").path, std=0.01, fields="costs", seed=0
    )
    assert said.warnings == [f"the set of violations (`costs > 0`) {moves(rows['costs'] > 0, made['costs'] > 0)}"]


def test_a_merge_that_leaves_out_the_partition_field_moves_it(rows):
    marked = write_rows("b.h5", make_rows(seed=1) | {"partition": np.ones(33, bool)})
    made, _, said = edit_in_full("merge", ["a.h5", marked], common_fields=True)
    assert moves(np.append(rows["costs"] > 0, np.ones(33, bool)), made["costs"] > 0) in said.warnings[-1]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("set", {"partition": "rewards > 0"}),
        ("set", {"assignments": "partition = rewards > 0"}),
        ("set", {"assignments": "costs = obs[0] > 0"}),
        ("set", {"assignments": "costs = costs * 2"}),
        ("set", {"assignments": "costs = costs + 1", "partition": "costs > 0"}),
        ("set", {"drop": "costs"}),
        ("filter", {"where": "costs == 0"}),
        ("subsample", {"size": 10}),
        ("normalize", {"fields": "costs"}),
        ("noise", {"std": 1}),
    ],
)
def test_no_warning_where_the_partition_stays_or_is_set_on_purpose(command, options):
    assert not edit_in_full(command, **options)[2].warnings
