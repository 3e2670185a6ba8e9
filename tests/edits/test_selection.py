"""Random draws of rows, against sorting all of their keys."""

import numpy as np
import pytest

from replaycli.edits import selection
from replaycli.edits.selection import Bitmask, RandomKeys


@pytest.mark.parametrize("deviations", [0, selection.MARGIN_DEVIATIONS])
@pytest.mark.parametrize(("total", "share"), [(2, 1), (13, 0.5), (5003, 1), (5003, 0.1)])
def test_a_draw_takes_the_smallest_keys(monkeypatch, total, share, deviations):
    """With no margin, the first pass misses the cut."""
    monkeypatch.setattr(selection, "MARGIN_DEVIATIONS", deviations)
    monkeypatch.setattr(selection, "PIECE", 1 << 10)
    for seed in range(10):
        keys, flags = RandomKeys(seed, "test"), np.random.default_rng(seed).random(total) < share
        numbers = np.flatnonzero(flags)
        ranked = numbers[keys.of(numbers).argsort()]
        for count in (0, 1, len(numbers) // 3, len(numbers) - 1, len(numbers) + 1):
            drawn = keys.draw(count, Bitmask.of([flags]))
            np.testing.assert_array_equal(np.flatnonzero(drawn.unpack(0, total)), np.sort(ranked[:count]))
