"""`replaycli.sample`: one batch from a file, saved as .npz."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import UsageError
from replaycli.operations.files import input_record, open_input, output_path
from replaycli.reporting import Reporter
from replaycli.sampling.checks import checked_count
from replaycli.sampling.sampler import describe_drawable
from replaycli.sampling.uniform import UniformSampler
from replaycli.schema import Block, Field
from replaycli.seeds import settle_seed
from replaycli.store.atomic import atomic_output, check_output
from replaycli.store.checksums import file_checksum
from replaycli.store.metadata import history_step
from replaycli.store.opening import PathLike
from replaycli.store.writer import Written


@dataclass(frozen=True)
class Sampled(Written):
    """A saved batch, and the seed that draws it again."""

    seed: int


def sample(
    source: PathLike,
    output: PathLike | None = None,
    *,
    batch_size: int,
    seed: int | None = None,
    replace: bool = True,
    where: str | None = None,
    fields: Iterable[str] | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Sampled:
    """Save the first batch of a `UniformSampler` with these options, by default as `STEM.sample.npz`.

    The archive has one array for each field, and `indices`. Its zip comment records the options, the seed and the
    input, as one step of history in JSON.
    """
    reporter = reporter or Reporter()
    batch_size = checked_count(batch_size, "batch_size", least=1)
    path = output_path(source, output, ".sample.npz")
    check_output(path, force=force)
    with open_input(source, reporter) as buffer:
        if path.exists() and path.samefile(source):
            raise UsageError(f"the batch would replace {path}, which it is drawn from; name another output with -o")
        seed = settle_seed(seed, reporter)
        sampler = UniformSampler(buffer, seed=seed, replace=replace, fields=fields, where=where)
        batch = sampler.sample(batch_size)
        if restriction := describe_drawable(sampler):
            reporter.note(restriction)
        options = {
            "batch_size": batch_size,
            "no_replace": not replace,
            "where": where,
            "fields": None if fields is None else [name for name in batch if name != "indices"],
        }
        step = history_step("sample", options, [input_record(buffer)], seed=seed)
    with atomic_output(path, force=force) as temporary:
        _write_npz(temporary, batch, step)
        checksum = file_checksum([temporary])
    return Sampled(path, batch_size, {name: Field.of(rows) for name, rows in batch.items()}, checksum, seed)


def _write_npz(path: Path, batch: Block, step: dict[str, Any]) -> None:
    # `np.savez` has no comment, and would take a field named `file` or `allow_pickle` for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps(step).encode()
        for name, rows in batch.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, rows, allow_pickle=False)
