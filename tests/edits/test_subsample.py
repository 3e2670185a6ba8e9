"""subsample: exact sizes, the partition's quotas, and the chances of a draw by priority."""

import numpy as np
import pytest

import replaycli
from replaycli import InputError, Reporter
from tests.edits.support import edit
from tests.faults import taken
from tests.support import assert_same_rows, make_rows

pytestmark = pytest.mark.usefixtures("rows")


def test_subsamples_are_exact_ordered_and_nested(rows):
    small, large = edit("subsample", fraction=0.29, seed=3), edit("subsample", size=60, seed=3)
    assert (len(small["row"]), len(large["row"])) == (29, 60)
    assert set(small["row"]) < set(large["row"])
    assert_same_rows(large, taken(rows, np.unique(large["row"])))
    episodes = edit("subsample", size=3, by="episodes", seed=0)
    ids = np.unique(episodes["episode_ids"])
    assert len(ids) == 3
    assert_same_rows(episodes, taken(rows, np.isin(rows["episode_ids"], ids)))
    assert_same_rows(edit("subsample", size=101, reporter=(reporter := Reporter())), rows)
    assert "keeping them all" in reporter.warnings[0]


def test_subsample_by_partition(rows):
    violations = int(rows["costs"].sum())
    capped = edit("subsample", size=violations + 5, per_partition=True)
    assert (capped["costs"].sum(), len(capped["costs"])) == (violations, 2 * violations + 5)
    quota = edit("subsample", size=21, strategy="partitioned", partition_fraction=0.5)
    assert (quota["costs"].sum(), len(quota["costs"])) == (10, 21)


@pytest.mark.usefixtures("large_blocks")
def test_a_prioritized_subsample_has_the_sampler_s_chances():
    rows = make_rows([3000]) | {"priorities": np.tile([0.0, 1.0, 9.0], 1000)}
    kept = edit("subsample", rows, size=900, strategy="prioritized", alpha=0.5, seed=0)["priorities"]
    with replaycli.open("given.h5") as buffer:
        drawn = replaycli.PrioritizedSampler(buffer, alpha=0.5, replace=False, seed=0).sample(900)["priorities"]
    assert len(kept) == np.count_nonzero(kept) == 900
    assert abs(np.mean(kept == 9) - np.mean(drawn == 9)) < 3 * np.sqrt(2 * 0.25 / 900)
    with pytest.raises(InputError, match="only 2,000"):
        edit("subsample", rows, size=2001, strategy="prioritized")
