"""Windows over agents, parts and ragged values, against a plain loop."""

import numpy as np
import pytest

import replaycli
from replaycli import Episodes, FrameStack, NStep, Steps
from tests.sampling.reference import assert_draws_every_window
from tests.teams import ragged_rows, team_rows, write_team


def joint_rows():
    """Agents, and in their observations a ragged member whose key only looks like that of a next value."""
    rows, ragged = team_rows(), ragged_rows()
    for name in ("observations", "next_observations"):
        rows[f"{name}/next_stops"], rows[f"lengths/{name}/next_stops"] = ragged[name], ragged[f"lengths/{name}"]
    return rows | {"timeout_parts": rows["timeouts"][:, None] & ~rows["terminal_parts"]}


@pytest.mark.parametrize(
    "window", [NStep(3, gamma=0.5), FrameStack(3), Steps(3), Steps(4, pad=True), Episodes(2)], ids=repr
)
@pytest.mark.parametrize("make", [joint_rows, ragged_rows])
def test_windows(tmp_path, make, window):
    rows = make() | {"next_known": np.arange(40) != 22}
    with replaycli.open(write_team(tmp_path / "a.h5", rows)) as buffer:
        sampler = replaycli.UniformSampler(buffer, window=window, seed=0, replace=False, allow_short=True)
        assert assert_draws_every_window(sampler, window)


def test_frames_of_some_fields(tmp_path):
    wanted = {"lengths/next_observations/next_stops": (4, 3), "next_observations/b": (4, 3, 3), "actions_b_known": (4,)}
    wanted["next_observations_b_known"] = (4,)
    with replaycli.open(write_team(tmp_path / "a.h5", joint_rows())) as buffer:
        batch = replaycli.UniformSampler(buffer, window=FrameStack(3), fields=wanted).sample(4)
    assert {name: batch[name].shape for name in wanted} == wanted
