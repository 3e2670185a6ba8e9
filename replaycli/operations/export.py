"""`replaycli.export`: a buffer in the format that some trainer reads."""

from __future__ import annotations

from dataclasses import replace

from replaycli.errors import InputError, UsageError
from replaycli.operations.arguments import check_choice
from replaycli.operations.editing import recorded, require_rows
from replaycli.operations.files import open_input, output_path
from replaycli.reporting import Reporter, listed
from replaycli.schema import members, root_of
from replaycli.sinks.columns import require_pyarrow
from replaycli.sinks.d4rl import check_arrays
from replaycli.sinks.job import Job
from replaycli.sinks.minari import check_dataset_folder, dataset_folder
from replaycli.sinks.pickles import LAYOUTS, PARTITIONED, check_layout, default_map
from replaycli.sinks.slots import Slot, has_keys, mapped_slots, own_slots, slot_fields
from replaycli.sinks.succession import NUMBERING, Needs, check_succession, differ
from replaycli.sinks.targets import TARGETS, Target
from replaycli.store.atomic import atomic_output, check_output
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.opening import PathLike, Sources
from replaycli.store.writer import Written


def export(
    source: Sources,
    output: PathLike | None = None,
    *,
    to: str,
    layout: str | None = None,
    map: str | None = None,
    truncate: bool = False,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Written:
    """Write `source` as `d4rl`, `minari`, `npz`, `pickle`, `parquet` or `csv`: by default STEM.export.EXT, or STEM-v0.

    A pickle's `layout` is `list`, `deque`, `flags`, `pair` or `episodes`. `map` gives the slots or columns in the words
    of `convert`. What a target would get wrong is refused; `truncate` instead ends an episode at each gap, and leaves
    out the rows whose next observation is unknown.
    """
    reporter = reporter or Reporter()
    target = _checked_target(to, layout, map)
    path = output_path(source, output, target.ending)
    (check_dataset_folder if to == "minari" else check_output)(path, force=force)
    keyed = map is not None and has_keys(map)
    with open_input(source, reporter) as buffer:
        _check_fields(buffer, to, layout)
        names = default_map(buffer, layout) if map is None and to == "pickle" else map
        slots = own_slots(buffer.fields) if names is None else mapped_slots(names, buffer.fields)
        needs = target.needs if target.fixed else _needs_of(slots, layout)
        rows = check_succession(buffer, needs, target.title, reporter, truncate=truncate)
        _tell_losses(buffer, slots, to, layout, reporter, chosen=map is not None)
        history = recorded(buffer, "export", {"to": to, "layout": layout, "map": map, "truncate": truncate}).history
        job = Job(buffer, path, needs, rows, slots, layout, keyed, history, reporter)
        with (dataset_folder if to == "minari" else atomic_output)(path, force=force) as draft:
            target.write(draft, job)
            checksum = file_checksum(sorted(draft.glob("data/*")) if draft.is_dir() else [draft])
        return Written(path, rows, slot_fields(slots, buffer.fields), checksum)


def _checked_target(to: str, layout: str | None, names: str | None) -> Target:
    check_choice(to, "--to", *TARGETS)
    if layout is not None:
        check_choice(layout, "--layout", *LAYOUTS)
        if to != "pickle":
            raise UsageError("--layout is for --to pickle")
    if names is not None and TARGETS[to].fixed:
        raise UsageError(f"{TARGETS[to].title} has its own names for the fields, so --map does not apply")
    if to == "parquet":
        require_pyarrow()
    return TARGETS[to]


def _check_fields(buffer: Buffer, to: str, layout: str | None) -> None:
    require_rows(buffer)
    check_layout(buffer, layout)
    if to == "d4rl":
        check_arrays(buffer)
    if TARGETS[to].fixed and "rewards" not in buffer.fields:
        raise InputError(
            f"{TARGETS[to].title} needs rewards, and {buffer.path} has none; give it some, as with "
            "replaycli set FILE 'rewards = 0.0'"
        )


def _needs_of(slots: list[Slot], layout: str | None) -> Needs:
    held = {root_of(name) for slot in slots for name in slot.inputs}
    needs = Needs(known_next="next_observations" in held and "next_known" not in held)
    # Without next observations or steps, a reader has only the following row to go by.
    by_order = "observations" in held and not held & {"next_observations", "episode_steps"}
    return replace(needs, consecutive=by_order or layout == "episodes", closed=layout == "episodes")


def _tell_losses(
    buffer: Buffer, slots: list[Slot], to: str, layout: str | None, reporter: Reporter, *, chosen: bool
) -> None:
    held = {name for slot in slots for name in slot.inputs}
    if layout in PARTITIONED:
        held.add("partition")
    if "costs" in held and "rewards" in buffer.fields.keys() - held and _rewards_are_costs(buffer):
        held.add("rewards")
    if not chosen and to == "pickle":
        reporter.note(f"each row is ({', '.join(slot.key for slot in slots)}); --map gives another order, or a mask")
    if lost := list(
        dict.fromkeys(root_of(name) for name in buffer.fields if name not in held and name not in NUMBERING)
    ):
        (reporter.note if chosen else reporter.warn)(f"left out {listed(lost)}; --map can give each a slot")
    if layout == "pair":
        reporter.note("the two lists part the rows of an episode, so their order is lost")
    elif "timeouts" not in held and layout != "episodes":
        reporter.note("time limits show only where the states break off; --map can give timeout a slot")
    if to != "d4rl" and members("normalization", buffer.metadata.values):
        reporter.warn(f"{TARGETS[to].title} has no place for the statistics that normalize stored; keep {buffer.path}")


def _rewards_are_costs(buffer: Buffer) -> bool:
    return not any(differ(block["rewards"], block["costs"]).any() for block in buffer.blocks(["rewards", "costs"]))
