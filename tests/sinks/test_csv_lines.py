"""The lines of a CSV export, against Python's own `str`."""

import numpy as np
import pytest

from replaycli.sinks.csv_lines import lines_of

COUNT = 20_000
INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]


def assert_spelled(*columns):
    rows = np.hstack([column.astype(object) for column in columns]).tolist()
    assert lines_of(columns).split("\n") == [*(",".join(map(str, row)) for row in rows), ""]


def with_neighbours(values):
    return np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])


FLOATS = {
    "any float64": lambda rng: rng.integers(2**64, size=COUNT, dtype=np.uint64).view(np.float64),
    "any float32": lambda rng: rng.integers(2**32, size=COUNT, dtype=np.uint32).view(np.float32),
    "every float16": lambda rng: np.arange(2**16, dtype=np.uint16).view(np.float16),
    "usual float64": lambda rng: rng.standard_normal(COUNT) * 10.0 ** rng.integers(-8, 20, COUNT),
    "usual float32": lambda rng: (rng.standard_normal(COUNT) * 10.0 ** rng.integers(-8, 20, COUNT)).astype(np.float32),
    "few digits": lambda rng: with_neighbours(rng.integers(10**4, size=COUNT) / 10.0 ** rng.integers(-20, 22, COUNT)),
    "few bits": lambda rng: np.ldexp(rng.integers(2 ** rng.integers(1, 54, COUNT)), rng.integers(-60, 20, COUNT)),
    "powers of two": lambda rng: with_neighbours(np.ldexp(1.0, np.arange(-1074, 1024))),
    "powers of ten": lambda rng: with_neighbours(np.array([float(f"1e{power}") for power in range(-323, 309)])),
    "no digits": lambda rng: np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf]),
}


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("case", FLOATS)
def test_floats(case):
    assert_spelled(FLOATS[case](np.random.default_rng(0)).reshape(-1, 1))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, 999, dtype) >> rng.integers(limits.bits, size=999).astype(dtype)
    round_ones = [10**power for power in range(20) if 10**power < limits.max]
    assert_spelled(np.append(values, np.array([limits.min, limits.max, 0, *round_ones], dtype)).reshape(-1, 1))


def test_columns_of_all_kinds_keep_their_places():
    texts = np.array([["100%", "%s"], ["", '"é,"']], object)
    flags, numbers = np.array([[True], [False]]), np.array([[0.1, -2.0], [np.nan, 1e-7]])
    assert_spelled(texts, numbers, numbers.astype(">f4"), flags, numbers.astype(np.longdouble), flags, texts[::-1])
    assert_spelled(np.asfortranarray(numbers), np.asfortranarray(numbers) + 1)
