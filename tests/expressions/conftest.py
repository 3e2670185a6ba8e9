"""One seeded block with every kind of field. It has 3 rows, as many as some rows have values, to expose mixed axes."""

import numpy as np
import pytest

from replaycli.schema import Field


@pytest.fixture(scope="session", params=[3])
def block(request):
    rows, random = request.param, np.random.default_rng(0)
    arrays = {
        "observations": random.normal(size=(rows, 3)).astype(np.float32),
        "next_observations": random.normal(size=(rows, 3)).astype(np.float32),
        "actions": random.integers(0, 4, rows),
        "rewards": random.normal(size=rows).astype(np.float32),
        "costs": random.integers(0, 2, rows).astype(np.float64),
        "terminals": random.random(rows) < 0.5,
        "timeouts": random.random(rows) < 0.5,
        "pixels": random.choice(np.array([0, 1, 200, 255], np.uint8), (rows, 2, 3)),
        "single": random.normal(size=(rows, 1)),
        "half": random.normal(size=rows).astype(np.float16),
        "seeds": random.integers(0, 2**62, rows).astype(np.uint64),
        "infos/qpos": random.normal(size=(rows, 2)),
        "infos/TimeLimit.truncated": random.random(rows) < 0.5,
        "pair/0": random.normal(size=(rows, 2)),
        "pair/1": random.integers(-128, 128, rows).astype(np.int8),
        "odd name": random.normal(size=rows),
    }
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


@pytest.fixture(scope="session")
def fields(block):
    return {name: Field.of(array) for name, array in block.items()}
