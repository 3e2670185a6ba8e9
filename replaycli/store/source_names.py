"""The names of the files that a merged dataset's `source_ids` stand for, as its history records them."""

import re
from collections.abc import Iterable, Mapping
from itertools import dropwhile
from typing import Any

from replaycli.store.buffer import Buffer
from replaycli.store.joins import SOURCE_IDS, source_range, stored_id_count, stored_origins
from replaycli.store.metadata import inputs_of, options_of

# The flags of `set` that give the field other values, as they are recorded.
_REWRITES = {"assignments": rf"\W*{SOURCE_IDS}\W*=.*", "rename": rf".*=\W*{SOURCE_IDS}\W*"}


def source_names(buffer: Buffer, ids: Iterable[int]) -> dict[int, str]:
    """The name of each of these sources that the history leaves in no doubt. Several may have the same."""
    steps = list(dropwhile(lambda step: step.get("command") != "merge", buffer.metadata.history))
    merges = [inputs_of(step) for step in steps if step.get("command") == "merge"]
    if not merges or any(map(_rewrites_ids, steps)):
        return {}
    last, origins = merges[-1], stored_origins(buffer.metadata)
    if not origins:
        # Release 0.1 stored only the inputs, whose places are the ids unless one of them had sources of its own.
        is_plain = len(merges) == 1 and source_range(buffer) == range(len(last))
        return {number: last[number][0] for number in ids} if is_plain else {}
    found: dict[int, str] = {}
    for number in ids:
        checksum = next((one.checksum for one in origins if any(number in run for run in one.ids)), None)
        # Files with the same rows have one checksum, and only their places in a merge tell them apart.
        in_place = [last[number]] if 0 <= number < len(last) == stored_id_count(buffer.metadata) else []
        for inputs in (in_place, [one for merge in merges for one in merge]):
            if len(names := {name for name, own in inputs if own == checksum}) == 1:
                found.setdefault(number, names.pop())
    return found


def _rewrites_ids(step: Mapping[str, Any]) -> bool:
    options = options_of(step)
    return any(
        re.fullmatch(pattern, str(text), re.DOTALL)
        for flag, pattern in _REWRITES.items()
        if isinstance(texts := options.get(flag), list)
        for text in texts
    )
