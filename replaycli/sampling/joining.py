"""Joins the batches of several samplers into one, and names what does not agree."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from replaycli.errors import UsageError
from replaycli.reporting import listed
from replaycli.sampling.fills import fills_of
from replaycli.sampling.goals import Goals, goal_keys, refuse_clash
from replaycli.sampling.population import with_floats_as
from replaycli.sampling.sampler import Sampler, windows_of
from replaycli.sampling.windows import Episodes
from replaycli.schema import Array, Block, Field, telling_names

# A batch that lacks one of these has it at 1. float16 lets the others decide the type.
IMPLIED = {"weights": np.float16, "next_known": np.bool_}
# These tell how a row was drawn, or how it is kept, and are left out unless every batch has them.
OPTIONAL = {"in_partition", "priorities"}


class Joiner:
    def __init__(self, samplers: Sequence[Sampler], dtype: str | None, first_keys: dict[int, list[str]]) -> None:
        """`first_keys` is given the keys of each sampler's first batch that agreed with the others."""
        self._samplers, self._dtype, self._first_keys = samplers, dtype, first_keys
        self._episodes = {
            number: one for number, own in enumerate(samplers) for one in windows_of(own) if isinstance(one, Episodes)
        }
        self._agreed: object = None
        self._keys: list[str] = []
        self._implied: list[str] = []
        self._texts: list[str] = []

    def join(self, parts: dict[int, Block]) -> tuple[Block, Array]:
        """From each sampler's batch, by its number: the batch, and a `source` that is not the caller's to change."""
        if self._episodes:
            self._lengthen(parts)
        each = parts.values()
        # Batches change their types only when a live buffer gains a field, or is widened.
        if (kind := (*parts, *map(len, each))) != self._agreed:
            self._check(parts)
            self._agreed = kind
        for key in self._texts:
            self._check_labels(key)
        source = _sources(tuple(parts), tuple([len(part["indices"]) for part in each]))
        for key in self._implied:
            shape = next(part[key] for part in each if key in part).shape[1:]
            for part in (part for part in each if key not in part):
                part[key] = np.ones((len(part["indices"]), *shape), IMPLIED[key])
                if key == "next_known" and "mask" in part:
                    part[key] &= part["mask"]
        try:
            batch = {key: np.concatenate([part[key] for part in each]) for key in self._keys}
        except ValueError:
            self._check(parts)
            raise
        batch["source"] = source.copy()
        return batch if self._dtype is None else with_floats_as(self._dtype, batch), source

    def _check(self, parts: Mapping[int, Block]) -> None:
        keys = list(dict.fromkeys(key for part in parts.values() for key in part))
        refuse_clash(["source"], keys, "MixedSampler")
        shared, problems = [key for key in keys if all(key in part for part in parts.values())], []
        # An info key that a live buffer meets late must not stop a run.
        firsts = {key for number, part in parts.items() for key in self._first_keys.get(number, part)}
        gained = [key for key in keys if key not in {*shared, *firsts, *OPTIONAL, *IMPLIED}]
        for number, part in parts.items():
            if lacking := [key for key in keys if key not in {*part, *OPTIONAL, *IMPLIED, *gained}]:
                problems.append(f"{self._name(number)} has no {listed(lacking, len(lacking))}")
        for key in shared:
            types = {number: Field.of(part[key]) for number, part in parts.items()}
            names = {number: own for number, one in self._stored(key).items() if (own := telling_names(one))}
            for found, kinds in ((types, map(_kind, types.values())), (names, names.values())):
                if len(set(kinds)) > 1:
                    problems.append(
                        f"{key} is " + " and ".join(f"{one} in {self._name(at)}" for at, one in found.items())
                    )
        if problems:
            raise UsageError(
                f"the samplers' batches don't agree: {'; '.join(problems)}. Give them the same window, and choose "
                "the same fields with fields="
            )
        if gained:
            warnings.warn(
                f"the mix leaves out {listed(gained)}, which only some of its buffers have gained", stacklevel=5
            )
        for number, part in parts.items():
            self._first_keys.setdefault(number, list(part))
        self._implied = [key for key in keys if key in IMPLIED and key not in shared]
        self._keys = [key for key in keys if key in shared or key in IMPLIED]
        self._texts = [key for key in shared if any(one.labels is not None for one in self._stored(key).values())]

    def _check_labels(self, key: str) -> None:
        """One table may go on from another, as that of a live buffer does when it meets new text."""
        tables = {number: field.labels for number, field in self._stored(key).items()}
        longest = max(tables.values(), key=lambda table: len(table or ())) or ()
        if any(table is None or table != longest[: len(table)] for table in tables.values()):
            raise UsageError(
                f"the samplers' batches don't agree: the codes of {key} stand for other text in each of "
                f"{listed(map(self._name, tables))}. Leave it out with fields=, or merge the files and use where="
            )

    def _lengthen(self, parts: dict[int, Block]) -> None:
        """Pad each batch of episodes to the longest of them all."""
        lengths = {number: part["mask"].shape[2] for number, part in parts.items() if number in self._episodes}
        for number, length in lengths.items():
            window, part, more = self._episodes[number], parts[number], max(lengths.values()) - length
            fills = fills_of(window.fill, self._samplers[number].buffer, part)
            for key, rows in part.items():
                if more and rows.ndim > 2:
                    filler = np.full((*rows.shape[:2], more, *rows.shape[3:]), fills.get(key, 0), rows.dtype)
                    part[key] = np.concatenate([rows, filler], 2)

    def _stored(self, key: str) -> dict[int, Field]:
        """The field that a key is read from, in each buffer that has it."""
        found: dict[int, Field] = {}
        for number, sampler in enumerate(self._samplers):
            fields = sampler.buffer.fields
            goals = [goal_keys(one, sampler.buffer) for one in windows_of(sampler) if isinstance(one, Goals) and fields]
            name = next((name for keys in goals for name, own in keys.items() if own == key), key)
            found |= {number: fields[name]} if name in fields else {}
        return found

    def _name(self, number: int) -> str:
        return f"sampler {number} ({self._samplers[number].buffer.path})"


@lru_cache(maxsize=16)
def _sources(numbers: tuple[int, ...], rows: tuple[int, ...]) -> Array:
    return np.repeat(numbers, rows)


def _kind(field: Field) -> object:
    """What must agree. Floats, or integers, of different widths are joined in the wider."""
    return field.shape, "uint64" if field.dtype == np.uint64 else field.dtype.kind.replace("u", "i")
