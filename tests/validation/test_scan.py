"""Scans of ranges of rows add up to the scan of them all."""

import functools
import itertools
import pickle

import numpy as np
import pytest

import replaycli
from replaycli.validation.baseline import estimate_baseline
from replaycli.validation.findings import findings_of
from replaycli.validation.scan import Scan, scan_rows
from tests.faults import FAULTS
from tests.support import write_rows


def scans(buffer, spans):
    baseline = estimate_baseline(buffer)
    return [scan_rows(baseline, buffer, range(*span), replaycli.Reporter()) for span in spans]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("fault", FAULTS)
def test_ranges_combine_exactly_wherever_they_are_cut(tmp_path, fault):
    with replaycli.open(write_rows(tmp_path / "data.h5", FAULTS[fault][2])) as buffer:
        (whole,) = scans(buffer, [(0, len(buffer))])
        cuts = sorted([0, 16, 17, 17, 18, *np.random.default_rng(0).integers(len(buffer), size=25), len(buffer)])
        parts = [pickle.loads(pickle.dumps(scan)) for scan in scans(buffer, itertools.pairwise(cuts))]
    first, second = (functools.reduce(Scan.extend, half) for half in (parts[:11], parts[11:]))
    assert findings_of(first.extend(second)) == findings_of(whole) != []
    assert first.episodes.last_rows == whole.episodes.last_rows


def test_ranges_must_meet(tmp_path):
    with replaycli.open(write_rows(tmp_path / "data.h5", FAULTS["nan"][2])) as buffer:
        first, second = scans(buffer, [(0, 5), (6, 9)])
    with pytest.raises(ValueError, match="stops at row 5"):
        first.extend(second)
