"""Real rollouts of several agents, the ways in which people keep them, and what their joint rows must hold."""

import functools
import lzma
import pickle

import numpy as np

import replaycli
from tests.homemade import follows
from tests.support import DATA

KEYS = ("obs", "actions", "rewards", "next_obs", "terminations", "truncations")


@functools.cache
def recorded(name):
    """Rows of dicts by agent, in the order of `KEYS`, and then the infos."""
    return pickle.loads(lzma.decompress((DATA / "agents" / f"{name}.pkl.xz").read_bytes()))


def agents_of(rows):
    return list(rows[0][1])


def is_last(row):
    return all(row[4][agent] or row[5][agent] for agent in row[1])


def episodes_of(rows):
    ends = [number + 1 for number, row in enumerate(rows) if is_last(row)]
    return [rows[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def in_lists(rows):
    """Rows with a list in place of each dict."""
    return [tuple(list(value.values()) for value in row[:6]) for row in rows]


def in_arrays(rows):
    return [tuple(map(np.array, row)) for row in in_lists(rows)]


def own_rows(rows, agent):
    return [tuple(value[agent] for value in row[:6]) for row in rows if agent in row[1]]


def as_columns(rows):
    return {key: np.array(values) for key, values in zip(KEYS, zip(*rows, strict=True), strict=True)}


def assert_joint(path, rows, *, names=None):
    """A file holds these rows of dicts, with the agents in groups under these `names`, or else on an axis."""
    agents = agents_of(rows)
    with replaycli.open(path) as buffer:
        found, fields, card = buffer[:], buffer.fields, buffer.card
    assert len(found["terminals"]) == len(rows)
    assert list(card["agents"]) == list(fields["reward_parts"].names)
    assert list(card["agents"]) == (names or [f"agent_{number}" for number in range(len(agents))])
    for number, agent in enumerate(agents):
        present = np.array([agent in row[1] for row in rows])
        for place, name in [(0, "observations"), (1, "actions"), (3, "next_observations")]:
            values = found[name][:, number] if name in found else found[f"{name}/{names[number]}"]
            np.testing.assert_array_equal(values[present], [row[place][agent] for row in rows if agent in row[1]])
            assert not values[~present].any()
            assert present.all() or found[f"{name}_{names[number]}_known"].tolist() == present.tolist()
        np.testing.assert_allclose(found["reward_parts"][:, number], [row[2].get(agent, 0) for row in rows])
        if "terminal_parts" in found:
            assert found["terminal_parts"][:, number].tolist() == [row[4].get(agent, True) for row in rows]
    np.testing.assert_allclose(found["rewards"], [sum(row[2].values()) for row in rows], rtol=1e-6)
    assert found["terminals"].tolist() == [all(row[4].values()) for row in rows]
    assert (found["terminals"] | found["timeouts"])[:-1].tolist() == list(map(is_last, rows[:-1]))
    assert follows(found).tolist() == [not is_last(row) for row in rows[:-1]]
    assert not (findings := replaycli.validate(path)["findings"]), findings
    return found
