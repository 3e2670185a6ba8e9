"""Each weight and threshold earns its place: moved far, it spoils the reading of a buffer that it is needed for."""

import numpy as np
import pytest

import replaycli
from replaycli.sources.detection import priors
from tests.homemade import Memory, as_rows, columns_of, converted, rollout, save
from tests.sources.detection.population import Buffer
from tests.teams import as_columns, in_arrays, recorded

RIGHT, REFUSED = "right", "refused"
# A far value, a buffer, and what should become of it.
NEEDS = {
    "ORDERS": (dict.fromkeys(priors.ORDERS, 1) | {"": 400}, Buffer("swing", "psarnd", size=60), RIGHT),
    "UNSEEN_SA": (0.001, Buffer("walk", "samnr", size=60), REFUSED),
    "UNSEEN_S": (100, Buffer("balance", "sarf", habit=0.9), RIGHT),
    "UNSEEN": (30, Buffer("swing", "psarnd", size=60), RIGHT),
    "MASKS_PER_DONE": (10, Buffer("balance", "safnr", size=60), REFUSED),
    "EXTRA_AFTER": (0, Buffer("grid", "sanrm", size=60), RIGHT),
    "EXTRA_FURTHER": (-10, Buffer("swing", "sarnpp", size=60), RIGHT),
    "EXTRA_AMONG": (2, Buffer("walk", "sarfn", size=60), RIGHT),
    "EXTRA_BEFORE": (3, Buffer("swing", "sgarnd", "shuffled", 60), RIGHT),
    "SECOND_FLAG": (-15, Buffer("grid", "sarndt", size=60), RIGHT),
    "NEWEST_FIRST": (0, Buffer("swing", "narsd", size=60), REFUSED),
    "SECOND_AXIS": (-25, Buffer("grid", "sarm", "vector columns", 60), RIGHT),
    "NO_REWARD": (6, Buffer("cards", "saNr", size=60), RIGHT),
    "MILD": (-8, Buffer("balance", "safnr", size=60), REFUSED),
    "UNUSUAL": (0, Buffer("walk", "sarf", size=60), REFUSED),
    "ODD": (0, Buffer("swing", "sarny", size=60), REFUSED),
    "CHAIN": (1, Buffer("swing", "sagrnd", size=60), RIGHT),
    "SIMILARITY": (0, Buffer("balance", "sarf", habit=0.9), RIGHT),
    "SIMILARITY_SLOPE": (0, Buffer("balance", "sarf", habit=0.9), RIGHT),
    "ON_BREAKS": (0.5, Buffer("walk", "sarfn", size=60), RIGHT),
    "INFLUENCE": (0, Buffer("cards", "sakrnd", size=60), RIGHT),
    "NAME": (-6, Buffer("grid", "sarm", "vector columns", 60), RIGHT),
    "LEAD": (0.01, Buffer("walk", "sarf", size=60), REFUSED),
    "SAMPLE_ROWS": (1, Buffer("grid", "sarfn"), RIGHT),
    "SAMPLE_VALUES": (1, Buffer("grid", "sarfn"), RIGHT),
    "FEW_ROWS": (1000, Buffer("grid", "sanrm", size=60), RIGHT),
    "RARE": (0.9, Buffer("swing", "sarny", size=60), REFUSED),
    "MOST": (0.2, Buffer("walk", "sanr", size=60), RIGHT),
    "FAULTY": (0.9, Buffer("cards", "sanr", size=60), RIGHT),
    "SIGNIFICANT": (30, Buffer("balance", "sarf", habit=0.9), RIGHT),
    "ONE_SCALE": (100, Buffer("grid", "samnr", "packed"), RIGHT),
    "INTERLEAVED": (0.05, Buffer("walk", "safnr", "turns", 60), RIGHT),
}


def verdict(folder, buffer):
    try:
        return buffer.fault_in(converted(save(folder, buffer.value()))[0]) or RIGHT
    except replaycli.LayoutError:
        return REFUSED


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", NEEDS)
def test_a_weight_is_needed(tmp_path, monkeypatch, name):
    far, buffer, expected = NEEDS[name]
    assert verdict(tmp_path, buffer) == expected
    monkeypatch.setattr(priors, name, far)
    assert verdict(tmp_path, buffer) not in (expected, RIGHT)


def test_garbage_tells_old_memory_from_data(tmp_path, monkeypatch):
    columns = columns_of(rollout("balance"))
    columns["observations"][90:] = np.random.default_rng(0).random((110, 4)) * 1e20
    source = save(tmp_path, Memory(**columns, size=90, capacity=200))
    assert len(converted(source)[0]["actions"]) == 90
    monkeypatch.setattr(priors, "GARBAGE", 1e30)
    assert len(converted(source)[0]["actions"]) == 200


def test_lone_rows_tell_gaps_from_resets(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    source = save(tmp_path, [row for row in as_rows(rollout("swing", 300, limit=300)) if rng.random() < 0.8])
    assert not converted(source)[0]["timeouts"].any()
    monkeypatch.setattr(priors, "LONE_ROWS", 0.9)
    assert converted(source)[0]["timeouts"].any()


def with_logits(reward):
    """Rows with a vector after the action, and then the reward, if there is one."""
    logits = np.random.default_rng(0).normal(size=(200, 3))
    return [(*row[:2], own, *row[3 - reward :]) for row, own in zip(as_rows(rollout("swing")), logits, strict=True)]


def a_list_each():
    """Two agents' own rows, whose states and actions have two values each, as if for two agents."""
    rows = in_arrays(recorded("spread"))
    return [[(row[0][n, 2:4], row[3][n, :2], row[2][n], row[3][n, 2:4], row[5][n]) for row in rows] for n in range(2)]


# A far value, a buffer, whether it is said to have agents, and the shape that its `reward_parts` should have.
NEEDS_OF_PARTS = {
    "AGENTS_PARTS": (-20, lambda: [(*row[:4], False) for row in in_arrays(recorded("spread"))], False, (100, 3)),
    "OTHER_PARTS": (3, lambda: with_logits(reward=True), False, None),
    "MANY_PARTS": (1, lambda: with_logits(reward=False), False, (200, 3)),
    "AGENTS_ABOVE": (40, lambda: as_columns(in_arrays(recorded("spread"))), True, (100, 3)),
    "AGENTS_UNSEEN": (0, a_list_each, True, (100, 2)),
}


@pytest.mark.parametrize("name", NEEDS_OF_PARTS)
def test_a_weight_for_parts_is_needed(tmp_path, monkeypatch, name):
    far, make, agents, expected = NEEDS_OF_PARTS[name]

    def shape():
        try:
            return getattr(converted(save(tmp_path, make()), agents=agents)[0].get("reward_parts"), "shape", None)
        except replaycli.LayoutError:
            return REFUSED

    assert shape() == expected
    monkeypatch.setattr(priors, name, far)
    assert shape() != expected


def test_every_number_in_the_table_is_tried():
    # The table of traits holds only words, whose weights are MILD, UNUSUAL and ODD.
    tried = {*NEEDS, *NEEDS_OF_PARTS, "GARBAGE", "LONE_ROWS", "TRAITS"}
    assert {name for name in vars(priors) if name.isupper()} == tried
