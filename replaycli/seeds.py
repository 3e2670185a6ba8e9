"""Seeds, and the independent random streams that come from one."""

import secrets
import zlib

import numpy as np

from replaycli.arguments import checked_count
from replaycli.reporting import Reporter
from replaycli.schema import Array


def resolve_seed(seed: int | None, reporter: Reporter | None = None) -> int:
    """The seed given, or a fresh one that is short enough to type."""
    if seed is None:
        seed = secrets.randbelow(2**32)
        if reporter is not None:
            reporter.note(f"drew the seed {seed}; pass --seed {seed} to get the same result again")
    return checked_count(seed, "a seed", least=0)


def random_stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """A generator that is independent of those for another `purpose` or `position` with the same seed."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key)))


def splitmix64(numbers: Array) -> Array:
    """SplitMix64's mixing step, in place: distinct uint64s stay distinct, and look random."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers ^= numbers >> np.uint64(shift)
        numbers *= np.uint64(factor)
    numbers ^= numbers >> np.uint64(31)
    return numbers
