"""Decides whether an episode's last step is a row, or holds only the final observation.

By RLDS's rules a step with `is_last` or `is_terminal` has no action or reward. Many datasets put real ones there.
"""

from collections.abc import Sequence

import numpy as np

from replaycli.schema import Array, Field
from replaycli.sources.boundaries import mask_of
from replaycli.sources.columns import NO_ROWS, Column, SelectedRows, annotations_of
from replaycli.sources.files.opened import Loading
from replaycli.store.buffer import block_rows

FINAL, ROWS, BLANK = "final", "rows", "blank"
# Where fewer of the other steps are blank, one at an episode's end is no accident.
RARELY_BLANK = 0.01


def final_steps(outcomes: Sequence[Column], lasts: Array, flagged: Array, loading: Loading) -> tuple[Array, str]:
    """Flags for those of the steps `lasts` that hold only a final observation, and the layout's word for the rule.

    `outcomes` are the columns of the action and the reward, and `flagged` says which of `lasts` are marked as ends.
    """
    blank, others_blank = _blank_steps(outcomes, lasts)
    if not (rule := loading.pins.get("last_steps", "")):
        is_sure = blank[flagged].all() or others_blank < RARELY_BLANK
        rule = BLANK if is_sure and (blank & flagged).any() else ROWS
    final: Array = blank & flagged if rule == BLANK else np.full(len(lasts), rule == FINAL)
    counts = {
        "final_steps": final & blank,
        "dropped_steps": final & ~blank,
        "real_last_steps": ~final & flagged & ~blank,
        "blank_last_steps": ~final & flagged & blank,
        "unflagged_last_steps": ~final & ~flagged,
    }
    for kind, episodes in counts.items():
        if episodes.any():
            loading.note(kind, count=int(episodes.sum()))
    return final, rule


def _blank_steps(outcomes: Sequence[Column], lasts: Array) -> tuple[Array, float]:
    """Which of the last steps are blank in all these columns, and what share of the other steps is."""
    steps, size = int(lasts[-1]) + 1, block_rows(map(Field.of, outcomes))
    at_ends, count = [NO_ROWS.astype(bool)], 0
    for start in range(0, steps, size):
        stop = min(start + size, steps)
        blank = np.logical_and.reduce([np.ones(stop - start, bool), *(_is_blank(one[start:stop]) for one in outcomes)])
        is_last = mask_of(lasts, start, stop)
        at_ends.append(blank[is_last])
        count += int(blank[~is_last].sum())
    return np.concatenate(at_ends), count / max(steps - len(lasts), 1)


def says_more(column: Column, finals: Array) -> bool:
    """Whether some of these steps hold a value that is neither blank nor that of the step before."""
    lengths = annotations_of(column).lengths
    size = block_rows([Field.of(column)])
    for start in range(0, len(finals), size):
        rows = np.add.outer(finals[start : start + size], [-1, 0]).reshape(-1)
        values = SelectedRows(column, rows)[:].reshape(len(rows), -1)
        if ((values[1::2] != values[::2]).any(axis=1) & ~_is_blank(values[1::2])).any():
            return True
    return lengths is not None and says_more(lengths, finals)


def _is_blank(rows: Array) -> Array:
    """Flags for the rows that hold only zeros, NaN or empty text."""
    return np.asarray(((rows == 0) | (rows != rows)).reshape(len(rows), -1).all(axis=1))
