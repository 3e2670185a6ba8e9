"""Makes a table of the episodes of an RLDS split, with the roles that its keys have."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.padding import lengths_name
from replaycli.reporting import counted, listed
from replaycli.schema import Array, root_of
from replaycli.sources.columns import NO_ROWS, Column, SelectedRows, annotations_of, apply_view, rows_where
from replaycli.sources.datasets.dataset import Dataset
from replaycli.sources.datasets.rlds.arrays import Decoder, UnkeptError, step_counts
from replaycli.sources.datasets.rlds.features import Feature, features_in
from replaycli.sources.datasets.rlds.folders import FEATURES, INFO, Split, chosen_split, json_in, present_shards
from replaycli.sources.datasets.rlds.last_steps import final_steps, says_more
from replaycli.sources.datasets.rlds.records import Records
from replaycli.sources.datasets.streams import Marks, Stretches
from replaycli.sources.files.opened import Loading
from replaycli.sources.layout import LayoutMismatchError
from replaycli.sources.names import EPISODE_ENDS, EPISODE_STARTS, safe_name
from replaycli.sources.row_sets import are_in, without
from replaycli.sources.tables.table import Slot, Table

STEPS = "steps/"
FLAGS = {"is_first": EPISODE_STARTS, "is_last": EPISODE_ENDS, "is_terminal": "terminals"}
ROLES = ("observations", "actions", "rewards", "costs")
# These describe an episode's course, and are neither observed nor done.
SIGNALS = (*FLAGS, "discount")


def read(path: Path, loading: Loading) -> Dataset:
    if loading.pins.get("final_rows"):
        raise LayoutMismatchError("for RLDS, write last_steps=final in place of final_rows", "final_rows")
    split = chosen_split(path, loading)
    features = _features(split.folder)
    of_steps = [one for one in features if one.key.startswith(STEPS)]
    records = _records(split, features, loading)
    steps = np.cumsum(np.append(0, step_counts(of_steps, records)))
    if not steps[-1]:
        raise InputError("its episodes have no steps")
    decoders = _decoders(of_steps, records, steps, loading)
    if jpegs := [path for path, decoder in decoders.items() if decoder.is_jpeg]:
        loading.note("jpeg_files", columns=jpegs)
    roots = set(map(root_of, decoders))
    keys = {role: key for role in ROLES for key in (role, role[:-1]) if key in roots}
    episodes = _Episodes(decoders, steps, keys, loading)
    table, observed = episodes.table(), {}
    for label in table.slots:
        if root_of(label) == keys.get("observations"):
            observed[label] = label.partition("/")[2]
    if is_guess := "observations" not in keys:
        observed = {label: label for label in table.slots if label not in {*table.known_roles, *SIGNALS}}
    details = _decoders([one for one in features if one not in of_steps], records, np.arange(len(steps)), loading)
    table = _with_details(table, details, episodes.records)
    values = _values(split.folder, features)
    name = f"the RLDS dataset {values['name']}" if values.get("name") else "an RLDS dataset"
    description = f"{name}, with {counted(len(episodes.records), 'episode')}"
    return Dataset(replace(table, description=description), observed, is_guess, values)


def _features(folder: Path) -> list[Feature]:
    if not (root := json_in(folder / FEATURES)):
        raise InputError(f"it has no {FEATURES}, which alone gives the shapes; put the dataset's beside its shards")
    try:
        features = list(features_in(root))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{FEATURES} is not as TFDS writes it ({type(error).__name__}: {error})") from error
    if not any(one.key.startswith(STEPS) and one.lists for one in features):
        keys = listed([one.key for one in features])
        raise InputError(f"it is a TFDS dataset with no sequence of steps, and so not RLDS; it has {keys or 'no keys'}")
    return features


def _records(split: Split, features: list[Feature], loading: Loading) -> Records:
    keys = (key for one in features for key in (one.values_key, one.shapes_key, one.lengths_key) if key)
    records = Records(shards := present_shards(split, loading), dict.fromkeys(keys), loading)
    for shard, count in zip(shards, records.counts, strict=True):
        if (stated := split.shards[shard]) not in (None, count):
            loading.note("shard_length", name=shard.name, count=count, stated=stated)
    prefixes = tuple(f"{one.key}/" for one in features)
    for key in (key for key in records.other_keys if not key.startswith(prefixes)):
        loading.note("not_kept", column=key, why=f"{FEATURES} does not describe it")
    return records


def _decoders(features: Iterable[Feature], records: Records, bounds: Array, loading: Loading) -> dict[str, Decoder]:
    """By their paths within a step or an episode. What can't be kept is named in a warning."""
    found = {}
    for feature in features:
        path = "/".join(map(safe_name, feature.key.removeprefix(STEPS).split("/")))
        try:
            found[path] = Decoder(feature, records, bounds, loading.spool, of_steps=feature.key.startswith(STEPS))
        except UnkeptError as error:
            loading.note("not_kept", column=path, why=str(error))
    return found


class _Episodes:
    """Which of the steps are rows. `records` are the numbers of those that have any."""

    def __init__(
        self, decoders: Mapping[str, Decoder], steps: Array, keys: Mapping[str, str], loading: Loading
    ) -> None:
        self._decoders, self._keys, self._loading = decoders, keys, loading
        records = np.flatnonzero(np.diff(steps))
        firsts, lasts = steps[records], steps[records + 1] - 1
        flags = [name for name in FLAGS if name in decoders and decoders[name].field.size == 1]
        self._raised = {name: rows_where(decoders[name].column(), np.ravel) for name in flags}
        flagged = are_in(lasts, self._raised.get("is_last", NO_ROWS))
        flagged |= are_in(lasts, self._raised.get("is_terminal", NO_ROWS))
        self._outcomes = [key for role, key in keys.items() if role != "observations"]
        # Where no key is called the action, any may be.
        judged = (
            self._outcomes if "actions" in keys else {*map(root_of, decoders)} - {keys.get("observations"), *SIGNALS}
        )
        outcomes = [one.column() for path, one in decoders.items() if root_of(path) in judged]
        final, self._rule = final_steps(outcomes, lasts, flagged, loading)
        kept = lasts - final >= firsts
        self._edges = {"is_first": firsts, "is_last": lasts, "is_terminal": lasts}
        self.records, self._firsts, self._lasts, self._final = records[kept], firsts[kept], lasts[kept], final[kept]
        self._bounds = np.cumsum(np.append(0, self._lasts - self._firsts + ~self._final))
        if empty := len(steps) - 1 - len(self.records):
            loading.note("empty_episodes", count=empty)

    def table(self) -> Table:
        groups: dict[str, dict[str, Decoder]] = {}
        for path, decoder in self._decoders.items():
            # What is observed stays apart, so that --map can name or leave out each key.
            label = path if root_of(path) == self._keys.get("observations") else root_of(path)
            groups.setdefault(label, {})[path.removeprefix(label)] = decoder
        slots = {label: self._slot(label, parts) for label, parts in groups.items()}
        roles = {key: (role, "its format") for role, key in self._keys.items() if role != "observations"}
        table = Table(slots, self._bounds, "", True, True, known_roles=roles, library_layout={"last_steps": self._rule})
        for name in self._raised:
            table = self._with_flag(table, name)
        return table

    def _slot(self, label: str, decoders: Mapping[str, Decoder]) -> Slot:
        steps = Slot(label, {suffix: decoder.column() for suffix, decoder in decoders.items()})
        slot = steps.with_view(partial(Stretches, starts=self._firsts, bounds=self._bounds))
        if not self._final.any() or label in (*self._outcomes, *SIGNALS):
            return slot
        finals, is_observed = self._lasts[self._final], root_of(label) == self._keys.get("observations", root_of(label))
        if not (is_observed or any(one.is_picture or says_more(one.column(), finals) for one in decoders.values())):
            return slot
        return replace(slot, after=replace(steps.with_view(self._following), missing=self._unfollowed))

    def _following(self, column: Column) -> Column:
        """The step after each row's. A last step that is a row stands for its own successor."""
        return Stretches(column, *self._later_stretches)

    @cached_property
    def _later_stretches(self) -> tuple[Array, Array]:
        starts = np.column_stack([self._firsts + 1, self._lasts]).reshape(-1)
        return starts, np.append(0, np.column_stack([self._bounds[1:] - ~self._final, self._bounds[1:]]))

    @cached_property
    def _unfollowed(self) -> Array | None:
        return None if self._final.all() else Marks(self._bounds[1:][~self._final] - 1, int(self._bounds[-1]))[:]

    def _with_flag(self, table: Table, name: str) -> Table:
        """Records are episodes, so a flag counts only at their edges. If it is set elsewhere too, it is kept whole."""
        raised = self._raised[name]
        if name == "is_first":
            rows = self._bounds[:-1][are_in(self._firsts, raised)]
        else:
            rows = self._bounds[1:][are_in(self._lasts, raised)] - 1
        slot = Slot(name, {"": Marks(rows, table.rows)})
        if inner := len(without(raised, self._edges[name])):
            self._loading.note("inner_flags", column=name, count=inner)
            slot = replace(slot, label=f"{name} at the {'start' if name == 'is_first' else 'end'}")
        else:
            table = replace(table, slots={label: one for label, one in table.slots.items() if label != name})
        return table.with_slot(slot, FLAGS[name], "its format")


def _with_details(table: Table, decoders: Mapping[str, Decoder], records: Array) -> Table:
    """The table with what each episode holds besides its steps, for the metadata."""
    parts = {}
    for path, decoder in decoders.items():
        parts[f"/{path}"] = column = apply_view(decoder.column(), partial(SelectedRows, rows=records))
        if (lengths := annotations_of(column).lengths) is not None:
            parts[f"/{lengths_name(path)}"] = lengths
        if path.rpartition("/")[2] == "invalid" and column.dtype == bool and (count := int(column[:].sum())):
            table = table.with_fact("invalid_episodes", column=path, count=count)
    return table.with_details(Slot("episodes", parts))


def _values(folder: Path, features: list[Feature]) -> dict[str, Any]:
    info = json_in(folder / INFO)
    values: dict[str, Any] = {key: one for key, one in info.items() if isinstance(one, str) and key != "fileFormat"}
    values |= {"license": info.get("redistributionInfo", {}).get("license")}
    values |= {"features": "\n".join(f"{one.key}: {one.description}" for one in features if one.description) or None}
    values |= {file.stem: file.read_text("utf-8", "replace") for file in sorted(folder.glob("*.labels.txt"))}
    return values | {"metadata": json_in(folder / "metadata.json")}
