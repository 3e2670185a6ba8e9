"""filter and split: which rows and episodes go where."""

from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import InputError, OutputError
from replaycli.store import atomic
from tests.edits.support import LENGTHS, edit, read
from tests.faults import taken
from tests.support import assert_same_rows, write_rows

pytestmark = pytest.mark.usefixtures("rows")


def test_filter_by_episode_leaves_out_fragments(rows):
    rows = taken(rows, slice(1, None))
    ids = rows["episode_ids"]
    ranked = sorted(range(1, 10), key=lambda number: -rows["rewards"][ids == number].sum())
    assert_same_rows(edit("filter", rows, top=0.34), taken(rows, np.isin(ids, ranked[:3])))
    fitting = np.cumsum([LENGTHS[number] for number in ranked]) <= 93 // 2
    assert set(edit("filter", rows, top=0.5, top_by="rows")["episode_ids"]) == set(np.array(ranked)[fitting])
    assert set(edit("filter", rows, episodes_where="length < 8")["episode_ids"]) == {2, 5}


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("options", "unit", "count"),
    [({}, "episode_ids", 7), ({"by": "rows"}, "row", 70), ({"group": "task"}, "task", 3)],
)
@pytest.mark.parametrize("contiguous", [False, True])
def test_split_is_disjoint_and_complete(rows, options, unit, count, contiguous):
    rows["task"] = rows["episode_ids"] % 4
    parts = replaycli.split(write_rows("b.h5", rows), fraction=0.7, contiguous=contiguous, seed=2, **options)
    first, rest = (read(part.path) for part in parts)
    assert len(set(first[unit])) == count
    assert not set(first[unit]) & set(rest[unit])
    assert sorted([*first["row"], *rest["row"]]) == list(range(100))
    assert not contiguous or first[unit].max() < rest[unit].min()


@pytest.mark.parametrize("row", [63, 64, 65])
def test_split_names_the_row_where_a_group_changes_whichever_block_it_is_in(rows, row):
    source = write_rows("late.h5", rows | {"late": np.arange(100) >= row})
    with pytest.raises(InputError, match=f"within an episode in row {row},"):
        replaycli.split(source, fraction=0.5, group="late")


@pytest.mark.parametrize("existing", [False, True])
def test_split_writes_both_or_neither(monkeypatch, existing):
    if existing:
        Path("x.h5").write_text("old")
    before, replace = sorted(Path().iterdir()), Path.replace

    def failing(path, target):
        if Path(target) == Path("y.h5").resolve():
            raise OSError(28, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(atomic.Path, "replace", failing)
    with pytest.raises(OutputError, match="no space"):
        replaycli.split("a.h5", "x.h5", "y.h5", fraction=0.5, force=True)
    assert sorted(Path().iterdir()) == before
    assert not existing or Path("x.h5").read_text() == "old"
