"""Rollouts saved in the many ways that people save them, each with the rows that it really holds.

An order is a letter for each slot of a row:

    s state         a action                    r reward            n next state
    d done          f done as a float           m mask              N the next state, or None at an end
    t timeout       e done or timeout           p log-probability   i info
    k step number   g goal                      A next action       x a constant
    y a coin        u the action as a float     v a vector of noise
"""

import random
from collections import deque, namedtuple
from typing import NamedTuple

import numpy as np

from tests.homemade import Memory, columns_of, follows, ring, rollout

KEYS = {"s": "obs", "a": "act", "r": "rew", "n": "next_obs", "N": "next_obs", "d": "done", "m": "not_done"}
KEYS |= {"t": "truncated", "f": "done", "u": "act"}
Row = namedtuple("Row", "first second third fourth fifth")
ENVIRONMENTS = 3


def episodes(rows, steps):
    stops = [row + 1 for row, step in enumerate(steps[:-1]) if step[4] or step[5]]
    return [rows[start:stop] for start, stop in zip([0, *stops], [*stops, len(rows)], strict=True)]


def named(rows, order, kind=list):
    columns = zip(order, zip(*rows, strict=True), strict=True)
    return {KEYS.get(letter, f"extra_{letter}"): kind(column) for letter, column in columns}


def _ring(rows, order, steps, rng):
    stored, position = ring([None] * rng.randrange(1, len(rows)) + rows, len(rows))
    return Memory(memory=stored, position=position, capacity=len(rows))


def _preallocated(rows, order, steps, rng):
    spare = rng.choice([0, 1, 40])
    stored, position = (rows, len(rows)) if spare else ring([None] * rng.randrange(len(rows)) + rows, len(rows))
    columns = named(stored, order, np.array)
    columns = {key: np.concatenate([one, np.zeros((spare, *one.shape[1:]), one.dtype)]) for key, one in columns.items()}
    return Memory(**columns, ptr=position, size=len(rows), max_size=len(rows) + spare)


def _by_turn(rows):
    size = len(rows) // ENVIRONMENTS
    return list(zip(*(rows[start : start + size] for start in range(0, len(rows), size)), strict=True))


def _vector(rows, *_):
    return [tuple(map(np.array, zip(*turn, strict=True))) for turn in _by_turn(rows)]


# How each is built, and the letters that it can't hold.
CONTAINERS = {
    "list": (lambda rows, *_: rows, ""),
    "deque": (lambda rows, *_: deque(rows, 10_000), ""),
    "shuffled": (lambda rows, *_: rows, ""),
    "ring": (_ring, ""),
    "namedtuples": (lambda rows, *_: [Row(*row) if len(row) == 5 else row for row in rows], ""),
    "dicts": (lambda rows, order, *_: [named([row], order, lambda column: column[0]) for row in rows], ""),
    "checkpoint": (lambda rows, *_: {"losses": [(n, 1 / (n + 1)) for n in range(50)], "agent": Memory(rows=rows)}, ""),
    "columns": (lambda rows, *_: tuple(map(list, zip(*rows, strict=True))), ""),
    "named columns": (lambda rows, order, *_: named(rows, order) | {"size": 8, "index": 3}, ""),
    "preallocated": (_preallocated, "Ni"),
    "episodes": (lambda rows, _, steps, rng: episodes(rows, steps), ""),
    "episode columns": (
        lambda rows, _, steps, rng: [tuple(zip(*one, strict=True)) for one in episodes(rows, steps)],
        "",
    ),
    "episode dicts": (lambda rows, order, steps, rng: [named(one, order) for one in episodes(rows, steps)], ""),
    "turns": (lambda rows, *_: [row for turn in _by_turn(rows) for row in turn], "A"),
    "vector": (_vector, "NiA"),
    "vector columns": (lambda rows, order, *_: named(_vector(rows), order, np.array), "NiA"),
    "packed": (lambda rows, *_: np.array([np.hstack(row) for row in rows]), "Ni"),
}
PARALLEL = ("turns", "vector", "vector columns")
# Roughly as common as they are in public code, but with more of the hard ones.
ORDERS = {"sarnd": 12, "sarn": 3, "sanrd": 3, "sardn": 3, "sarnm": 3, "snard": 1, "sanrm": 1, "samnr": 1, "saNr": 2}
ORDERS |= {"sarnf": 1, "sarndt": 2, "sarndp": 1, "sarndti": 1, "ksarnd": 1, "sarnAd": 1}


class Buffer(NamedTuple):
    task: str
    order: str
    container: str = "list"
    size: int = 150
    habit: float = 0
    seed: int = 0

    @classmethod
    def numbered(cls, number):
        rng = random.Random(number)
        task = rng.choice(["balance", "swing", "walk", "grid", "cards"])
        # Among few states, only an axis shows environments; and a packed row is often ambiguous.
        container = rng.choice([name for name in CONTAINERS if name != "packed" and (name != "turns" or task < "c")])
        unfit = set(CONTAINERS[container][1])
        orders = {order: weight for order, weight in ORDERS.items() if not set(order) & unfit}
        # With no flag, episodes of one step are just shuffled rows.
        orders |= {"sarn": 0} if task == "cards" else {}
        [order] = rng.choices(list(orders), list(orders.values()))
        return cls(task, order, container, rng.choice([60, 150, 300]), rng.choice([0, 0, 0.9]), number)

    def steps(self):
        if self.container in PARALLEL:
            seeds = range(self.seed, self.seed + ENVIRONMENTS)
            size = self.size // ENVIRONMENTS
            return [step for seed in seeds for step in rollout(self.task, size, seed=seed, habit=self.habit)]
        steps = rollout(self.task, self.size, seed=self.seed, habit=self.habit)
        return random.Random(self.seed).sample(steps, self.size) if self.container == "shuffled" else steps

    def value(self):
        """What is pickled."""
        steps, rng, rows, number = self.steps(), random.Random(self.seed), [], 0
        for step, following in zip(steps, [*steps[1:], steps[0]], strict=True):
            goal = np.array([rng.random(), rng.random(), rng.random()]) if number == 0 else goal  # noqa: F821
            slots = dict(zip("sarndt", step, strict=True), f=float(step[4]), m=float(not step[4]), e=step[4] or step[5])
            slots |= {"N": None if step[4] else step[3], "p": -rng.random(), "i": {"lives": 3}, "k": number, "g": goal}
            slots |= {
                "A": following[1],
                "x": 0.5,
                "y": rng.random() < 0.5,
                "v": np.array([rng.random() for _ in range(5)]),
            }
            rows.append(tuple(step[1] * 1.0 if letter == "u" else slots[letter] for letter in self.order))
            number = 0 if slots["e"] else number + 1
        return CONTAINERS[self.container][0](rows, self.order, steps, rng)

    def fault_in(self, rows):
        """How converted rows differ from the truth, or None."""
        truth = columns_of(self.steps())
        names = ["observations", "actions", "next_observations", *["rewards"] * ("r" in self.order)]
        invented = rows.keys() & {
            "costs",
            *["rewards"] * ("r" not in self.order),
            *["next_actions"] * ("A" not in self.order),
        }
        if invented or any(name not in rows or rows[name].size != truth[name].size for name in names):
            return f"the fields are {[(name, values.shape) for name, values in rows.items()]}"
        known = rows.get("next_known", np.ones(self.size, bool))
        for name in names:
            if (rows[name].reshape(truth[name].shape) != truth[name])[known if "next" in name else slice(None)].any():
                return f"{name} differ"
        if (rows["terminals"] != (truth["terminals"] & bool(set(self.order) & set("dfmN")))).any():
            return "terminals differ"
        ends = (truth["terminals"] | truth["timeouts"])[:-1] | (self.container == "shuffled")
        # An end with no flag can't be seen if the reset lands on the state that was just left.
        hidden = (truth["next_observations"][:-1] == truth["observations"][1:]).reshape(len(ends), -1).all(axis=1)
        hidden &= ends & ~rows["terminals"][:-1] & (self.container != "shuffled")
        if self.container in PARALLEL:
            stops = np.arange(1, ENVIRONMENTS) * (self.size // ENVIRONMENTS) - 1
            ends[stops], hidden[stops] = True, False
        return "episodes differ" if (follows(rows) == ends)[~hidden].any() else None
