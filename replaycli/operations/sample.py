"""`replaycli.sample`: one batch from a file, saved as .npz."""

import json
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.arguments import checked_count
from replaycli.errors import UsageError
from replaycli.expressions import Expression
from replaycli.inputs.opening import open_input
from replaycli.inputs.outputs import input_record, output_path
from replaycli.public import public
from replaycli.reporting import Reporter, listed, operation
from replaycli.sampling.combining import parse_window
from replaycli.sampling.partitioned import PartitionedSampler, quota_of
from replaycli.sampling.prioritized import PrioritizedSampler
from replaycli.sampling.sampler import Sampler, describe_drawable
from replaycli.sampling.uniform import UniformSampler
from replaycli.sampling.windows import Windows
from replaycli.schema import Array, Block, Field, telling_names
from replaycli.seeds import resolve_seed
from replaycli.sources.descriptions import description_texts
from replaycli.store.atomic import atomic_output, check_output
from replaycli.store.checksums import file_checksum
from replaycli.store.metadata import history_step
from replaycli.store.paths import PathLike, Sources
from replaycli.store.writer import Written

PRIORITY_OPTIONS = {"alpha", "beta", "normalize"}
# Each strategy's sampler, and the options that it takes.
STRATEGIES: dict[str, tuple[type[Sampler], set[str]]] = {
    "uniform": (UniformSampler, set()),
    "prioritized": (PrioritizedSampler, PRIORITY_OPTIONS),
    "partitioned": (PartitionedSampler, {"fraction", "partition", *PRIORITY_OPTIONS}),
}
FLAG_NAMES = {"fraction": "partition_fraction"}


@public
@dataclass(frozen=True)
class Sampled(Written):
    """A saved batch, and the seed that draws it again."""

    seed: int


@operation
def sample(
    source: Sources,
    output: PathLike | None = None,
    *,
    batch_size: int,
    seed: int | None = None,
    replace: bool = True,
    where: str | None = None,
    fields: Iterable[str] | None = None,
    strategy: str | None = None,
    partition_fraction: float | None = None,
    partition: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    normalize: str | None = None,
    window: Windows | str = None,
    allow_short: bool = False,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Sampled:
    """Save the first batch of a sampler with these options, by default as `STEM.sample.npz`.

    `strategy` is `uniform`, `prioritized` or `partitioned`: by default, the first that takes the options given. A
    window can be text, such as `steps:32`. The archive has the batch's arrays. Text is codes, and the member
    `replaycli_fields` then has the `labels` and `names` by field, as JSON. The zip comment records the options, the
    seed and the input, as one step of history in JSON.
    """
    reporter = reporter or Reporter()
    batch_size = checked_count(batch_size, "batch_size", least=1)
    window = parse_window(window) if isinstance(window, str) else window
    selection = {"fraction": partition_fraction, "partition": partition, "alpha": alpha, "beta": beta}
    given = {name: value for name, value in {**selection, "normalize": normalize}.items() if value is not None}
    strategy = _checked_strategy(strategy, given)
    path = output_path(source, output, ".sample.npz")
    check_output(path, force=force)
    with open_input(source, reporter) as buffer:
        # Not `check_output(inputs=...)`: that exits with 1, and this is a usage error, which exits with 2.
        if path.exists() and any(file.exists() and path.samefile(file) for file in buffer.shards):
            raise UsageError(f"the batch would replace {path}, which it is drawn from; name another output with -o")
        seed = resolve_seed(seed, reporter)
        make: Callable[..., Sampler] = STRATEGIES[strategy][0]
        common = {"replace": replace, "fields": fields, "where": where, "window": window, "allow_short": allow_short}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            sampler = make(buffer, seed=seed, **common, **given)
        for warning in caught:
            reporter.warn(str(warning.message))
        rule = (partition or buffer.partition_rule) if strategy == "partitioned" else None
        for text in filter(None, (where, rule)):
            Expression(text, buffer.fields).reported(reporter)
        batch = sampler.sample(batch_size)
        rows = len(batch["indices"])
        if (strategy == "prioritized" or alpha is not None) and "priorities" not in buffer.fields:
            reporter.warn(f"{buffer.path} has no priorities, so all count as 1; `replaycli set` can add them")
        if partition_fraction is not None:
            wanted, drawn = quota_of(rows, partition_fraction), int(batch["in_partition"].sum())
            if drawn != wanted:
                side = "in" if drawn < wanted else "outside"
                reporter.warn(f"too few rows are {side} the partition: the batch has {drawn:,} from it, not {wanted:,}")
        if restriction := describe_drawable(sampler):
            reporter.note(restriction)
        options = {
            "batch_size": batch_size,
            "no_replace": not replace,
            "where": where,
            "fields": None if fields is None else [name for name in batch if name in buffer.fields],
            "strategy": None if strategy == "uniform" else strategy,
            **{FLAG_NAMES.get(name, name): value for name, value in given.items()},
            "window": window and repr(window),
            "allow_short": allow_short,
        }
        step = history_step("sample", options, [input_record(buffer)], seed=seed)
        stored = {name: _described(rows, buffer.fields.get(name)) for name, rows in batch.items()}
    # Loaders take every member for an array of rows, so names alone don't earn one.
    has_text = any(field.labels is not None for field in stored.values())
    tables = {key: np.array(text) for key, text in description_texts(stored, {}).items() if has_text}
    with atomic_output(path, force=force) as temporary:
        _write_npz(temporary, batch | tables, step)
        checksum = file_checksum([temporary])
    return Sampled(path, rows, stored, checksum, seed)


def _described(rows: Array, field: Field | None) -> Field:
    """The type of a batch's array. Under a window it has more axes than its field, and the names are of the last."""
    own = Field.of(rows)
    return own if field is None else Field(own.dtype, own.shape, field.labels, telling_names(field))


def _checked_strategy(strategy: str | None, given: Mapping[str, object]) -> str:
    if strategy is None:
        strategy = next(name for name, (_, options) in STRATEGIES.items() if given.keys() <= options)
    if strategy not in STRATEGIES:
        raise UsageError(f"the strategy must be one of {listed(STRATEGIES)}, not {strategy!r}")
    if unused := given.keys() - STRATEGIES[strategy][1]:
        flag = FLAG_NAMES.get(min(unused), min(unused)).replace("_", "-")
        raise UsageError(f"--{flag} has no meaning for the {strategy} strategy; leave out one of the two")
    if strategy == "partitioned" and "alpha" not in given and given.keys() & PRIORITY_OPTIONS:
        raise UsageError("--beta and --normalize need --alpha, which draws each side of the partition by priority")
    return strategy


def _write_npz(path: Path, batch: Block, step: dict[str, Any]) -> None:
    # `np.savez` has no comment, and would take a field named `file` or `allow_pickle` for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps(step).encode()
        for name, rows in batch.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, rows, allow_pickle=False)
