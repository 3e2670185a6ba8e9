"""None for a next observation."""

import numpy as np
import pytest

import replaycli
from tests.store.live.support import put, row

STATES = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize("earlier", [0, 4])
@pytest.mark.parametrize("options", [{}, {"fields": {"observations": ((3,), "f4"), "actions": int, "rewards": float}}])
def test_a_terminal_s_is_unknown_and_is_drawn(tmp_path, earlier, options):
    live = put(replaycli.create(tmp_path / "run.h5", 10, **options), range(earlier))
    sampler = replaycli.UniformSampler(live, seed=0)
    live.add(**row(4) | {"next_observations": None})
    put(live, [5])
    assert sampler.num_windows == earlier + 2
    live.close()
    rows = replaycli.open(live.path)[:]
    assert rows["next_known"].tolist() == [True] * earlier + [False, True]
    assert rows["next_observations"][:, 0].tolist() == [*range(1, earlier + 1), 4, 6]


def test_groups_text_and_agents():
    live, state = replaycli.create(None), {"at": [1.0, 2.0], "room": "hall"}
    for after in (None, {"at": [3.0, 4.0], "room": "yard"}, None):
        live.add(state, 0, 0.0, after, after is None)
    assert live[:]["next_known"].tolist() == [False, True, False]
    assert live[:]["next_observations/room"].tolist() == [0, 1, 0]
    duel, both = replaycli.create(None), {"red": 1.0, "blue": 2.0}
    for after in (both, None):
        duel.add(both, both, both, after, dict.fromkeys(both, after is None))
    assert duel[:]["next_known"].tolist() == [True, False]


def test_frames_stored_once():
    frames = np.random.default_rng(0).integers(255, size=(6, 84, 84), dtype=np.uint8)
    live = replaycli.create(None, 10, store_once=True)
    live.add(frames[:4], 0, 0.0, frames[1:5], False)
    live.add(frames[1:5], 0, 0.0, None, True)
    assert live.store_once
    assert (live[:]["next_observations"] == frames[1:5]).all()


@pytest.mark.parametrize("group", [False, True])
@pytest.mark.parametrize("kind", [list, lambda values: np.array(values, object)])
@pytest.mark.parametrize("parallel", [False, True])
def test_batches(group, kind, parallel):
    live, after = replaycli.create(None), kind([STATES[1], None, STATES[0]])
    rows = {"actions": [0, 1, 2], "terminals": [False, True, False]} | ({"autoreset": "disabled"} if parallel else {})
    rows |= {
        "observations": {"at": STATES} if group else STATES,
        "next_observations": {"at": after} if group else after,
    }
    (live.add_step if parallel else live.extend)(**rows)
    assert live[:]["next_known"].tolist() == [True, False, True]
    assert (live[:]["next_observations" + "/at" * group] == STATES[[1, 1, 0]]).all()


def test_the_reset_after_it_needs_a_stated_mode():
    live = replaycli.create(None)
    last = {"observations": STATES, "actions": [0] * 3, "next_observations": None, "terminals": [True] * 3}
    with pytest.raises(replaycli.UsageError, match="autoreset='next_step'"):
        live.add_step(**last)
    live.add_step(**last, autoreset="next_step")
    reset = {"observations": STATES + 9, "next_observations": STATES, "terminals": [False] * 3}
    live.add_step(**last | reset, autoreset="next_step")
    assert live[:]["next_known"].tolist() == [False] * 3


@pytest.mark.parametrize("timeout", [False, True])
def test_elsewhere_it_is_refused(timeout):
    live = put(replaycli.create(None), range(2))
    with pytest.raises(replaycli.UsageError, match="not terminal"):
        live.add(**row(2) | {"next_observations": None}, timeouts=timeout)
    rows = live[:] | {"next_observations": [None, np.zeros(3)], "terminals": [False, True]}
    with pytest.raises(replaycli.UsageError, match="not terminal"):
        live.extend(**rows)
    with pytest.raises(replaycli.UsageError, match="has 1 row"):
        live.extend(**rows | {"next_observations": [None]})
    assert len(live) == 2
    assert "next_known" not in live.fields


def test_a_terminal_may_have_none_for_each_next_state():
    live = replaycli.create(None, 4)
    live.add([0.0], 0, 0.0, [1.0], False, memory=[5.0], next_memory=[6.0])
    live.add([1.0], 0, 0.0, None, True, memory=[6.0], next_memory=None)
    assert (live[:]["next_memory"].tolist(), live[:]["next_known"].tolist()) == ([[6], [6]], [True, False])
