"""Seeds and their streams."""

import numpy as np
import pytest

import replaycli
from replaycli.seeds import random_stream, resolve_seed


def test_only_a_drawn_seed_is_noted():
    reporter = replaycli.Reporter()
    assert (resolve_seed(0, reporter), resolve_seed(np.int64(7), reporter), reporter.notes) == (0, 7, [])
    assert f"--seed {resolve_seed(None, reporter)} " in reporter.notes[0]


@pytest.mark.parametrize("seed", [-1, 1.0, "1", True])
def test_a_bad_seed(seed):
    with pytest.raises(replaycli.UsageError, match="whole number"):
        resolve_seed(seed)


def test_streams_repeat_and_differ_by_seed_purpose_and_position():
    keys = [(0, "noise"), (1, "noise"), (0, "sample"), (0, "noise", 0), (0, "noise", 1), (0, "noise", 0, 0)]
    assert len({random_stream(*key).random() for key in keys * 2}) == len(keys)
