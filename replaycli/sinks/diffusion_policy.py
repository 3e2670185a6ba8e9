"""Diffusion Policy's replay buffer: a store in zarr's format 2, as a folder or a zip archive.

The format is JSON and compressed chunks. Writing those directly gives the same bytes whichever zarr is installed.
"""

import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from replaycli.episodes.succession import ended
from replaycli.errors import OutputError
from replaycli.optional import required
from replaycli.reporting import counted, listed
from replaycli.schema import Array, Field, members, root_of
from replaycli.sinks.gaps import NUMBERING
from replaycli.sinks.plan import ExportPlan, Slot, slot_fields, slot_values
from replaycli.sources.descriptions import description_texts
from replaycli.sources.files.zarr_stores import ARRAY, ATTRIBUTES, ENDS, GROUP, KEYS_KEY, ZarrFiles
from replaycli.sources.names import HISTORY_KEY, unused_name
from replaycli.store.atomic import already_exists, check_parent, writing
from replaycli.store.buffer import Buffer

KEYS = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "costs": "cost",
}
CHUNK_BYTES = 1 << 20
COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}

_Put = Callable[[str, bytes], object]
"""Writes one file of the store."""


def write_zarr(path: Path, plan: ExportPlan) -> None:
    """One pass. `path` is an empty folder, or else the file for a zip archive."""
    fields = slot_fields(plan.slots, plan.buffer.fields)
    held = {name for slot in plan.slots for name in slot.inputs}
    with _store_at(path) as put:
        arrays = {key: _ArrayWriter(put, f"data/{key}", field, plan.rows) for key, field in fields.items()}
        ends, start, terminals = [], 0, 0
        for block in plan.blocks(fields=held):
            for key, values in slot_values(plan.slots, block).items():
                arrays[key].add(values)
            ends.append(start + np.flatnonzero(ended(block)) + 1)
            start, terminals = start + len(block["terminals"]), terminals + int(block["terminals"].sum())
        all_ends = np.concatenate(ends).astype(np.int64)
        _ArrayWriter(put, ENDS, Field.of(all_ends), len(all_ends)).add(all_ends)
        for group in ("", "data/", "meta/"):
            put(group + GROUP, _json({"zarr_format": 2}))
        own = {HISTORY_KEY: json.dumps(plan.history), KEYS_KEY: json.dumps({one.key: one.role for one in plan.slots})}
        put(ATTRIBUTES, _json(own | description_texts(fields, plan.buffer.card, always=True)))
    plan.reporter.note(f"the keys in data/ are {listed(fields, 20)}")
    if terminals and "terminals" not in held:
        plan.reporter.warn(
            f"{counted(terminals, 'terminal')} can't be told from time limits; --map can give done a slot"
        )
    if texts := [key for key, field in fields.items() if field.labels is not None]:
        plan.reporter.note(f"the text of {listed(texts)} is written as codes; the store's attributes have the labels")


def implied_fields(buffer: Buffer) -> list[str]:
    """The fields that say nothing beyond the observations and the episodes' ends."""
    terminals = both = False
    has_finals = "next_known" not in buffer.fields or bool(buffer.read(-1, fields=["next_known"])["next_known"].any())
    for block in buffer.blocks([name for name in NUMBERING if name in buffer.fields]):
        terminals |= bool(block["terminals"].any())
        both |= bool((block["terminals"] & block["timeouts"]).any())
        has_finals = has_finals or bool((block["next_known"] & ended(block)).any())
    later = [] if has_finals else ["next_known", *members("next_observations", buffer.fields)]
    return ["episode_ids", "episode_steps", *["terminals"] * (not terminals), *["timeouts"] * (not both), *later]


def flat_slots(slots: list[Slot], *, chosen: bool) -> list[Slot]:
    """A slot for each array, since the buffer takes no groups. Keys that are not `chosen` are its usual ones."""
    found: dict[str, Slot] = {}
    # The actions keep their key, even from an observation that is called `action`.
    for slot in sorted(slots, key=lambda slot: slot.key not in KEYS):
        for column, name in ({slot.key: slot.role} if slot.is_derived else slot.copied).items():
            key = re.sub(r"[^\w.-]|^\.", "_", column if chosen else _usual_key(column))
            # Some file systems ignore case.
            key = unused_name(key, lambda one: one.lower() in found)
            found[key.lower()] = Slot(key, name, slot.inputs if slot.is_derived else (name,))
    return list(found.values())


def require_numcodecs() -> None:
    required("numcodecs", "zarr stores need zarr", OutputError)


def check_store_folder(path: Path, *, force: bool) -> None:
    """Only an empty folder or one that holds nothing but such a store is ever replaced."""
    check_parent(path)
    with writing(path):
        if not path.exists():
            return
        way_out = "name a new folder with -o, such as NAME.zarr"
        if not path.is_dir() or Path.cwd().is_relative_to(path.resolve()):
            raise OutputError(f"can't write a zarr store to {path}: {way_out}")
        if not (entries := sorted(entry.name for entry in path.iterdir())):
            return
        files = ZarrFiles(path)
        arrays = [folder for folder in files.nodes("")[0] if root_of(folder) in ("data", "meta")]
        others = files.strays(arrays) if f"{ENDS}/" in arrays else entries
        if others := others or [name for name in entries if name[0] == "." and (path / name).is_dir()]:
            raise OutputError(
                f"can't write a zarr store to {path}: it holds {others[0]}, which even --force won't remove; {way_out}"
            )
        if not force:
            raise already_exists(path)


def _usual_key(name: str) -> str:
    """`action` for `actions`, `img` for `observations/img`, and `next_img` for its partner."""
    root, slash, rest = name.partition("/")
    if rest and root.endswith("observations") and root in KEYS and not rest[0].isdigit():
        return root.removesuffix("observations") + rest
    return KEYS.get(root, root) + slash + rest


class _ArrayWriter:
    """Writes each chunk as soon as its rows have come. Blank ones too, so that a lost one shows."""

    def __init__(self, put: _Put, name: str, field: Field, rows: int) -> None:
        import numcodecs

        self._put, self._name, self._left = put, name, rows
        self._codec = numcodecs.get_codec(dict(COMPRESSOR))
        self._chunk = field.empty(min(max(CHUNK_BYTES // max(field.row_bytes, 1), 1), rows))
        self._count = self._filled = 0
        stated = {"shape": (rows, *field.shape), "chunks": self._chunk.shape, "dtype": field.dtype.str, "order": "C"}
        coding = {"compressor": COMPRESSOR, "filters": None, "fill_value": field.dtype.type(0).item()}
        put(f"{name}/{ARRAY}", _json({"zarr_format": 2, **stated, **coding}))

    def add(self, values: Array) -> None:
        while count := min(len(values), len(self._chunk) - self._filled):
            self._chunk[self._filled : self._filled + count], values = values[:count], values[count:]
            self._filled, self._left = self._filled + count, self._left - count
            if self._filled == len(self._chunk) or not self._left:
                self._chunk[self._filled :] = 0
                self._put(f"{self._name}/{self._count}" + ".0" * (values.ndim - 1), self._codec.encode(self._chunk))
                self._count, self._filled = self._count + 1, 0


@contextmanager
def _store_at(path: Path) -> Iterator[_Put]:
    def put_file(name: str, data: bytes) -> None:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)

    if path.is_dir():
        yield put_file
        return
    with zipfile.ZipFile(path, "w") as archive:
        # With no time of day, the same rows give the same bytes.
        yield lambda name, data: archive.writestr(zipfile.ZipInfo(name), data)


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()
