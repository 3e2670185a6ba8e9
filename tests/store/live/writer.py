"""A busy writer: `python -m tests.store.live.writer PATH OPTIONS`.

It prints "ready", and then the number of rows after each flush. Now and then it closes the file and opens it again.
"""

import json
import sys

import numpy as np

import replaycli
from benchmarks.campaign.rows import rows_of


def write(path, options, say):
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
