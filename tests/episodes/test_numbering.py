"""Episode ids, steps and bounds."""

import numpy as np
import pytest

from replaycli.episodes.numbering import Numbering, episode_bounds


def test_ids_skip_where_succession_is_unknown_and_steps_start_at_one_where_the_start_is():
    numbering = Numbering(
        starts=np.array([0, 2, 5, 6]),
        start_known=np.array([False, True, True, False]),
        succeeds=np.array([False, True, False, False]),
    )
    ids, steps = [0, 0, 1, 1, 1, 3, 5, 5], [1, 2, 0, 1, 2, 0, 1, 2]
    for start in range(8):
        rows = numbering.rows(start, 8)
        assert (rows["episode_ids"].tolist(), rows["episode_steps"].tolist()) == (ids[start:], steps[start:])
        assert (rows["episode_ids"].dtype, rows["episode_steps"].dtype) == (np.int64, np.int32)


@pytest.mark.parametrize("blocks", [1, 2, 3, 7, 12])
def test_bounds_do_not_depend_on_the_blocks(blocks):
    ids = np.array([0, 0, 0, 1, 3, 3, 4])
    assert episode_bounds(np.array_split(ids, blocks)).tolist() == [0, 3, 4, 6, 7]


def test_no_rows_have_no_episodes():
    assert episode_bounds([]).tolist() == [0]
