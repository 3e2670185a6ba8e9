"""The table of the formats that `export` writes, with all that sets each apart."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from replaycli.sinks import columns, csv_table, d4rl, diffusion_policy, lerobot, minari, pickles
from replaycli.sinks.gaps import Requirements
from replaycli.sinks.plan import ExportPlan, Slot
from replaycli.store.buffer import Buffer


@dataclass(frozen=True)
class Target:
    """One format. A single file with named columns needs only the first three attributes."""

    title: str
    ending: str
    """Follows the input's stem in the default output."""
    write: Callable[[Path, ExportPlan], None]
    flags: tuple[str, ...] = ()
    """The flags of `export` that apply to it alone."""
    fixed: Requirements | None = None
    """What it assumes, if it has its own names for the fields. It then takes no --map."""
    needs_rewards: bool = False
    default_map: Callable[[Buffer, str | None], str] | None = None
    """The slots for a buffer and a layout, unless it takes every field."""
    kept_metadata: Callable[[Buffer], Collection[str]] = lambda buffer: ()
    holds_card: bool = True
    holds_ragged: bool = False
    """Whether each row of a padded field can have its own length."""
    check_installed: Callable[[], None] = lambda: None
    check_input: Callable[[Buffer], None] = lambda buffer: None
    check_folder: Callable[..., None] | None = None
    """If the output is a folder, this takes the place of `check_output`."""
    zips: bool = False
    """Whether an output that ends in .zip is one file, rather than that folder."""
    episodic: bool = False
    """Whether it holds whole episodes, whatever its slots."""
    implied: Callable[[Buffer], Collection[str]] = lambda buffer: ()
    """The fields that a reader can work out, which get no slot unless --map gives them one."""
    renamed: Callable[..., list[Slot]] = lambda slots, chosen: slots
    """The slots under the keys that it can hold."""


TARGETS = {
    "d4rl": Target(
        "D4RL",
        ".export.hdf5",
        d4rl.write_d4rl,
        fixed=Requirements(consecutive=True),
        needs_rewards=True,
        kept_metadata=lambda buffer: buffer.metadata.values,
        check_input=d4rl.check_arrays,
    ),
    "minari": Target(
        "Minari",
        "-v0",
        minari.write_minari,
        flags=("--dataset-id",),
        fixed=Requirements(consecutive=True, closed=True, known_next=True, chained=True),
        needs_rewards=True,
        kept_metadata=minari.kept_metadata,
        check_input=minari.check_names,
        check_folder=minari.check_dataset_folder,
    ),
    "lerobot": Target(
        "LeRobot",
        "-lerobot",
        lerobot.write_lerobot,
        flags=("--fps", "--lossless"),
        fixed=Requirements(consecutive=True, closed=True, chained=True, holds_next=False),
        kept_metadata=lerobot.kept_metadata,
        check_installed=columns.require_pyarrow,
        check_folder=lerobot.check_dataset_folder,
    ),
    "npz": Target("npz", ".export.npz", columns.write_npz),
    "pickle": Target(
        "a pickle of rows",
        ".export.pkl",
        pickles.write_pickle,
        flags=("--layout",),
        default_map=pickles.default_map,
        holds_card=False,
        holds_ragged=True,
    ),
    "parquet": Target(
        "Parquet", ".export.parquet", columns.write_parquet, holds_ragged=True, check_installed=columns.require_pyarrow
    ),
    "csv": Target("CSV", ".export.csv", csv_table.write_csv, holds_card=False),
    "zarr": Target(
        "Diffusion Policy's zarr",
        ".export.zarr",
        diffusion_policy.write_zarr,
        check_installed=diffusion_policy.require_numcodecs,
        check_folder=diffusion_policy.check_store_folder,
        zips=True,
        episodic=True,
        implied=diffusion_policy.implied_fields,
        renamed=diffusion_policy.flat_slots,
    ),
}
