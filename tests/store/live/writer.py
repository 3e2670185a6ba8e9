"""A writer to kill: `python writer.py PATH OPTIONS`. Every value in a row is the row's serial number.

It prints "ready", and then the number of rows after each flush. Now and then it closes the file and opens it again.
"""

import json
import sys

import numpy as np

import replaycli
from replaycli.store.live import settings

WIDTH = 600


def rows_of(serials):
    values = np.repeat(serials[:, None], WIDTH, 1)
    return {
        "observations": values,
        "actions": serials,
        "costs": serials % 5 == 0,
        "next_observations": values,
        "terminals": serials % 7 == 6,
    }


def write(path, options, say):
    settings.FIRST_GROWING_BYTES = 1 << 16
    rng = np.random.default_rng()
    while True:
        with replaycli.create(path, resume=True, **options) as live:
            say("ready")
            count = int(live.serials.max()) + 1 if len(live) else 0
            while rng.random() > 0.002:
                size = int(rng.integers(1, 9))
                rows = rows_of(np.arange(count, count + size))
                if size > 4:
                    live.extend(**rows)
                else:
                    for row in range(size):
                        live.add(**{name: values[row] for name, values in rows.items()})
                count += size
                if rng.random() < 0.02:
                    live.flush()
                    say(count)


if __name__ == "__main__":
    write(sys.argv[1], json.loads(sys.argv[2]), lambda word: print(word, flush=True))
