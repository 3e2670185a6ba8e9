"""Real rollouts of several agents, the ways in which people keep them, and what their joint rows must hold."""

import functools
import lzma
import pickle
from pathlib import Path

import numpy as np

import replaycli
from replaycli.parts import whole_in
from replaycli.schema import Field
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.writer import write_buffer
from tests.homemade import follows
from tests.support import DATA, make_rows

KEYS = ("obs", "actions", "rewards", "next_obs", "terminations", "truncations")


@functools.cache
def recorded(name):
    """Rows of dicts by agent, in the order of `KEYS`, and then the infos."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            # numpy 2 wrote them.
            return super().find_class(module.replace("._core", ".core") if np.__version__ < "2" else module, name)

    with lzma.open(DATA / "agents" / f"{name}.pkl.xz") as file:
        return Unpickler(file).load()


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


def team_rows(agents="abc", *, leaves="b", seed=0, lengths=(9, 14, 6, 11)):
    """Joint rows of random walks, in which one agent terminates at step 3. Episodes end as in `make_rows`."""
    walks = {agent: make_rows(lengths, seed=seed + ord(agent)) for agent in agents}
    rows = {name: walks[agents[0]][name] for name in ("terminals", "timeouts", "episode_ids", "episode_steps")}
    present = {agent: (rows["episode_steps"] <= 3) | (agent != leaves) for agent in agents}
    for agent, walk in walks.items():
        for group in ("observations", "actions", "next_observations"):
            rows[f"{group}/{agent}"] = np.where(present[agent][:, None], walk[group], 0)
            rows |= {f"{group}_{agent}_known": present[agent]} if agent == leaves else {}
    for whole in ("rewards", "costs"):
        rows[f"{whole[:-1]}_parts"] = np.stack([walks[agent][whole] * present[agent] for agent in agents], 1)
        rows[whole] = rows[f"{whole[:-1]}_parts"].sum(1)
    ended = [rows["terminals"] | ((rows["episode_steps"] >= 3) & (agent == leaves)) for agent in agents]
    return rows | {"terminal_parts": np.stack(ended, 1)}


def ragged_rows(width=5, *, seed=0, lengths=(9, 14, 6, 11)):
    """Rows whose states are from 1 to `width` entities that walk, around 10. Their number changes every third step."""
    rows = make_rows(lengths, seed=seed, width=2 * width)
    for later, name in enumerate(("observations", "next_observations")):
        counts = ((rows["episode_steps"] + later) // 3 + rows["episode_ids"]) % width + 1
        real = np.arange(width)[:, None] < counts[:, None, None]
        rows |= {name: (rows[name].reshape(-1, width, 2) + 10) * real, f"lengths/{name}": counts.astype(np.int32)}
    return rows


def write_team(path, rows, agents="abc"):
    """Write rows with these agents in the card, and as the names of the parts."""
    fields = {
        name: Field(values.dtype, values.shape[1:], names=tuple(agents) if name.endswith("_parts") else None)
        for name, values in rows.items()
    }
    metadata = Metadata(card={"agents": list(agents)}).after(history_step("test", {}, []))
    return write_buffer(Path(path), fields, [rows], metadata, force=True).path


def assert_sound(rows):
    """Parts make their wholes, and padding and absent agents hold zeros."""
    if "reward_parts" in rows:
        np.testing.assert_allclose(rows["rewards"], rows["reward_parts"].sum(-1), atol=1e-5)
    if "cost_parts" in rows:
        np.testing.assert_allclose(rows["costs"], rows["cost_parts"].clip(0).sum(-1), atol=1e-5)
    if "terminal_parts" in rows:
        assert rows["terminals"].tolist() == rows["terminal_parts"].all(-1).tolist()
    if "timeout_parts" in rows:
        assert rows["timeouts"].tolist() == whole_in("timeouts", rows).tolist()
    for name, values in rows.items():
        for row, length in enumerate(rows.get(f"lengths/{name}", ())):
            assert 0 <= length <= values.shape[1] and not values[row, length:].any()
        if (flag := f"{name.replace('/', '_')}_known") in rows:
            assert not values[~rows[flag]].any()
