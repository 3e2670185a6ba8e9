"""The rules of succession, against a plain loop."""

from itertools import pairwise

import numpy as np
import pytest

from replaycli.episodes import succession


@pytest.mark.parametrize("seed", range(3))
def test_pairs_against_a_loop(seed):
    rng = np.random.default_rng(seed)
    block = {
        "episode_ids": rng.choice([0, 0, 0, 1, 2], 200).cumsum(),
        "episode_steps": rng.choice([1, 1, 1, 2], 200).cumsum(),
        "terminals": rng.random(200) < 0.2,
        "timeouts": rng.random(200) < 0.2,
    }
    pairs = list(pairwise(zip(*block.values(), strict=True)))
    steps = [one[0] == other[0] and one[1] + 1 == other[1] for one, other in pairs]
    assert succession.next_step(block).tolist() == steps
    assert succession.next_episode(block).tolist() == [one[0] + 1 == other[0] for one, other in pairs]
    shuffled = {name: rng.permutation(rows) % 3 for name, rows in block.items()}
    keys = pairwise(zip(shuffled["episode_ids"], shuffled["episode_steps"], strict=True))
    assert succession.out_of_order(shuffled).tolist() == [other <= one for one, other in keys]
    joined = [step and not any(one[2:]) for step, (one, _) in zip(steps, pairs, strict=True)]
    pieces = ({name: rows[start : start + 7] for name, rows in block.items()} for start in range(0, 200, 7))
    assert np.concatenate(list(map(succession.continues, succession.with_previous_row(pieces)))).tolist() == joined


def test_episode_starts_carry_on_from_the_block_before():
    ids = np.array([0, 0, 2])
    assert succession.episode_starts(ids).tolist() == succession.episode_starts(ids, -1).tolist() == [1, 0, 1]
    assert succession.episode_starts(ids, 0).tolist() == [0, 0, 1]
    assert succession.episode_starts(ids[:0], 0).tolist() == []


def test_states_are_the_same_within_float32_and_values_only_exactly():
    left = np.array([[0.1, np.nan], [0.1, 1], [0.1, 1]])
    right = np.array([[0.1, np.nan], [np.float32(0.1), 1], [0.1 + 1e-7, 1]])
    assert succession.same_states(left, right).tolist() == [True, True, False]
    assert succession.equal_rows(left, right).tolist() == [True, False, False]
    assert succession.same_states(np.array([2**40]), np.array([2**40 + 1])).tolist() == [False]
