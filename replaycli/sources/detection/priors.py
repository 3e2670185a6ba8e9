"""The weights and thresholds of detection: how common each layout is, and what each piece of evidence is worth.

Scores are in nats. A prior is the log of how common a layout is, relative to the commonest. docs/detection.md says how
they were counted.
"""

import math
from collections.abc import Collection

# Files of public code by the order of their slots: state, action, reward, next state, and done or mask.
ORDERS = {
    **{"sarnd": 391, "sarn": 95, "sar": 35, "sanrd": 29, "sardn": 24, "sard": 19, "sanr": 13, "sarnm": 10, "snard": 10},
    **{"asrnd": 2, "snar": 2, "sna": 2},
    **dict.fromkeys(("snrad", "arsd", "san", "sarm", "sanrm", "srad", "srdan", "samr", "sa"), 1),
}
# What an order that was not seen counts as, if it has a reward and starts with "sa", or with "s"; and otherwise. They
# share what the orders seen once had.
UNSEEN_SA, UNSEEN_S, UNSEEN = 0.5, 0.15, 0.03
MASKS_PER_DONE = 0.03

# Slots with no role: the first after the usual ones, each further one, one among them, and one before them.
EXTRA_AFTER, EXTRA_FURTHER, EXTRA_AMONG, EXTRA_BEFORE = -2.7, -1.0, -4.0, -6.5
SECOND_FLAG, NEWEST_FIRST = -4.1, -8.5
SECOND_AXIS = -2.5
"""For an axis of one length being environments or time, rather than part of a value."""
NO_REWARD = -6.0
"""For leaving the reward out, beside a number that could be it."""
AGENTS_PARTS, OTHER_PARTS = -2.5, -5.0
"""For a reward in parts: one for each of as many states and actions, and any other."""
AGENTS_ABOVE, AGENTS_UNSEEN = -6.0, -12.0
"""Where there are agents: for their having a level above the values, and for values that hardly show them."""
MANY_PARTS = 16
"""More agents or parts than this are odd."""

# What a role costs in a slot with each of the traits that `profiles` finds.
MILD, UNUSUAL, ODD = -1.0, -2.5, -6.0
TRAITS = {
    "observations": {"odd": "bool counter unlike", "unusual": "binary constant real matrix lagging"},
    "actions": {
        "odd": "counter steady spare unrewarded ragged",
        "unusual": "bool constant real signed floated matrix group whole_vector uneven uneven_end",
        "mild": "rare",
    },
    "rewards": {
        "odd": "bool counter boxed many",
        "unusual": "choices outranks mostly steady idle setting propensity",
        "mild": "ones blank like_action like_mask",
    },
    "dones": {"odd": "common contradicted", "unusual": "number faulty"},
    "masks": {"odd": "common contradicted", "unusual": "bool faulty"},
    "timeouts": {"odd": "common contradicted repeats", "unusual": "number early irregular unused"},
    "extra": {"unusual": "bool constant mostly"},
}

# The most that each test can add, so that many rows of weak evidence can't outvote a prior.
CHAIN, SIMILARITY, ON_BREAKS, INFLUENCE = 12.0, 10.0, 6.0, 4.0
NAME = 6.0
"""What a usual name adds, and what going against it costs."""
LEAD = 1.5
"""How far ahead the best reading must be."""
SIMILARITY_SLOPE = 4.0
"""What it adds that two columns are e times closer row by row than by chance."""

SAMPLE_ROWS, SAMPLE_VALUES = 10_000, 1 << 20
FEW_ROWS = 10
"""Fewer rows than this say nothing by being constant."""
RARE, MOST = 0.3, 0.9
"""What "a few of the rows" and "nearly all" mean, wherever a test needs them."""
FAULTY = 0.01
"""The share of odd values with which a column is still plainly a flag."""
SIGNIFICANT = 3.0
"""In standard errors, how much closer than by chance two columns must be."""
ONE_SCALE, GARBAGE = 3.0, 1000.0
"""How many times larger one column's values may be than another's: as parts of one thing, and as data at all."""
INTERLEAVED = 0.85
"""Interleaved environments are this much closer to their own next state than to their neighbour's state."""
LONE_ROWS = 0.03
"""The share of runs that are a single row, from which on breaks are gaps rather than resets."""


def order_score(letters: str) -> float:
    """The prior of an order of slots, such as `sarnd`."""
    unseen = UNSEEN if letters[0] != "s" or "r" not in letters else UNSEEN_SA if letters[1] == "a" else UNSEEN_S
    as_done = ORDERS.get(letters.replace("m", "d"), 0) if "m" in letters else 0
    return math.log(max(ORDERS.get(letters, 0), MASKS_PER_DONE * as_done, unseen) / max(ORDERS.values()))


def trait_score(role: str, traits: Collection[str]) -> float:
    """What `role` costs in a slot with these traits: 0 or less."""
    weights = {"mild": MILD, "unusual": UNUSUAL, "odd": ODD}
    return sum(weights[tier] for tier, words in TRAITS[role].items() for word in words.split() if word in traits)


def is_odd(role: str, traits: Collection[str]) -> bool:
    return any(word in traits for word in TRAITS[role]["odd"].split())
