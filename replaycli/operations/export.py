"""`replaycli.export`: a buffer in the format that some trainer reads."""

from dataclasses import replace
from shlex import quote
from typing import Any

from replaycli.arguments import check_choice, checked_number
from replaycli.edits.output import metadata_with_step, open_rows
from replaycli.episodes.succession import equal_rows
from replaycli.errors import InputError, UsageError
from replaycli.inputs.outputs import output_path
from replaycli.parts import PARTS, TIMEOUT_PARTS
from replaycli.reporting import Reporter, listed, operation
from replaycli.schema import DEFAULT_PARTITION_RULE, members, root_of
from replaycli.sinks.gaps import NUMBERING, Requirements, check_succession, count_rows, report_changes
from replaycli.sinks.minari import check_dataset_id
from replaycli.sinks.pickles import LAYOUTS, PARTITIONED, check_layout
from replaycli.sinks.plan import ExportPlan, Slot, slot_fields, slots_for, with_lengths
from replaycli.sinks.shapes import made_of_parts, removable_padding
from replaycli.sinks.targets import TARGETS, Target
from replaycli.sources.user_map import UserMap
from replaycli.store.atomic import atomic_folder, atomic_output, check_output
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.joins import NORMALIZATION
from replaycli.store.paths import PathLike, Sources
from replaycli.store.verifier import verify_fields
from replaycli.store.writer import Written


@operation
def export(
    source: Sources,
    output: PathLike | None = None,
    *,
    to: str,
    layout: str | None = None,
    map: str | None = None,
    truncate: bool = False,
    dataset_id: str | None = None,
    fps: float | None = None,
    lossless: bool = False,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Written:
    """Write `source` as `d4rl`, `minari`, `zarr`, `npz`, `pickle`, `parquet` or `csv`: to STEM.export.EXT or STEM-v0.

    A pickle's `layout` is `list`, `deque`, `flags`, `pair` or `episodes`. `map` gives the slots or columns in the words
    of `convert`. What a target would get wrong is refused; `truncate` instead ends an episode at each gap, and leaves
    out the rows whose next observation is unknown. `dataset_id` is Minari's, such as `lab/walker-v0`.
    `lerobot` writes the folder STEM-lerobot, at the card's `fps` or this one, with cameras as videos unless `lossless`.
    """
    reporter = reporter or Reporter()
    target = _checked_target(to, layout, map, dataset_id)
    for flag in ["--fps"] * (fps is not None) + ["--lossless"] * lossless:
        _check_flag(flag, target)
    if fps is not None and not (fps := checked_number(fps, "--fps")):
        raise UsageError("--fps must be above 0")
    path = output_path(source, output, target.ending)
    target = replace(target, check_folder=None) if target.zips and path.suffix == ".zip" else target
    (target.check_folder or check_output)(path, force=force)
    keyed = bool(UserMap.parse(map).keys)
    with open_rows(source, reporter) as buffer:
        _check_fields(buffer, target, layout)
        names = target.default_map(buffer, layout) if map is None and target.default_map else map
        slots, ragged = _slots_of(buffer, target, names, reporter)
        implied, closed = target.implied(buffer), target.episodic or layout == "episodes"
        slots = target.renamed([slot for slot in slots if names or slot.key not in implied], chosen=map is not None)
        needs = target.fixed or _requirements_of(slots, closed=closed)
        counts, held = count_rows(buffer, needs, reporter), _held(slots) | {*ragged.values()}
        check_succession(buffer, counts, needs, target.title, truncate=truncate)
        shows_ends = closed or bool(held & {"timeouts", TIMEOUT_PARTS, "episode_ids"})
        report_changes(counts, needs, target.title, reporter, truncate=truncate, shows_ends=shows_ends)
        if map is None and names is not None:
            keys = ", ".join(slot.key for slot in slots)
            reporter.note(f"each row is ({keys}); --map gives another order, or a mask")
        _report_lost_fields(buffer, {*held, *implied}, layout, reporter, chosen=map is not None, shows_ends=shows_ends)
        _report_lost_metadata(buffer, target, reporter, whole=names is None)
        flags: dict[str, Any] = {"dataset_id": dataset_id, "fps": fps, "lossless": lossless}
        options = {"to": to, "layout": layout, "map": map, "truncate": truncate, **flags}
        read = [name for name in buffer.fields if name in held or name in NUMBERING]
        history = verify_fields(buffer, read, metadata_with_step(buffer, "export", options), reporter).history
        # Where all states chain, writing need not compare them again.
        needs = replace(needs, chained=needs.chained and counts["unchained"] > 0)
        plan = ExportPlan(buffer, path, needs, counts, slots, ragged, layout, keyed, history, reporter, **flags)
        return Written(path, plan.rows, slot_fields(slots, buffer.fields), _write(target, plan, force=force))


def _checked_target(to: str, layout: str | None, names: str | None, dataset_id: str | None) -> Target:
    check_choice(to, "--to", *TARGETS)
    target = TARGETS[to]
    if dataset_id is not None:
        _check_flag("--dataset-id", target)
        check_dataset_id(dataset_id)
    if layout is not None:
        check_choice(layout, "--layout", *LAYOUTS)
        _check_flag("--layout", target)
    if names is not None and target.fixed:
        raise UsageError(f"{target.title} has its own names for the fields, so --map does not apply")
    target.check_installed()
    return target


def _check_flag(flag: str, target: Target) -> None:
    if flag not in target.flags:
        raise UsageError(f"{flag} is for --to {listed(to for to, other in TARGETS.items() if flag in other.flags)}")


def _check_fields(buffer: Buffer, target: Target, layout: str | None) -> None:
    check_layout(buffer, layout)
    target.check_input(buffer)
    if target.needs_rewards and "rewards" not in buffer.fields:
        raise InputError(
            f"{target.title} needs rewards, and {buffer.path} has none; give it some, as with "
            "replaycli set FILE 'rewards = 0.0'"
        )


def _slots_of(
    buffer: Buffer, target: Target, names: str | None, reporter: Reporter
) -> tuple[list[Slot], dict[str, str]]:
    """The slots for a map, and `ExportPlan.ragged`. Lengths get a slot only beside a column that keeps its padding."""
    slots = slots_for(names, buffer.fields)
    unpadded = removable_padding(buffer, _held(slots), reporter) if target.holds_ragged else {}
    if names is None:
        slots = [slot for slot in slots if slot.key not in unpadded.values()]
    elif not target.default_map:
        # Not in a pickle, whose rows are unpacked by position.
        slots = with_lengths(slots, buffer.fields, unpadded)
    return slots, {column: unpadded[name] for slot in slots for column, name in slot.copied.items() if name in unpadded}


def _write(target: Target, plan: ExportPlan, *, force: bool) -> str:
    """Write the output atomically, and give its checksum."""
    path, check = plan.output, target.check_folder
    with atomic_folder(path, check, force=force) if check else atomic_output(path, force=force) as draft:
        target.write(draft, plan)
        return file_checksum(sorted(file for file in draft.rglob("*") if file.is_file()) if check else [draft])


def _held(slots: list[Slot]) -> set[str]:
    return {name for slot in slots for name in slot.inputs}


def _requirements_of(slots: list[Slot], *, closed: bool) -> Requirements:
    # A flag that is worked out from the steps, as is_first is, does not show their gaps.
    held = {root_of(slot.role) for slot in slots}
    known_next = "next_observations" in held and "next_known" not in held
    # Without next observations or steps, a reader has only the following row to go by.
    by_order = "observations" in held and not held & {"next_observations", "episode_steps"}
    holds_next = "next_observations" in held
    return Requirements(consecutive=by_order or closed, closed=closed, known_next=known_next, holds_next=holds_next)


def _report_lost_fields(
    buffer: Buffer, held: set[str], layout: str | None, reporter: Reporter, *, chosen: bool, shows_ends: bool
) -> None:
    """`chosen` is whether the user picked the slots."""
    held = held | {name for name in PARTS.keys() - held if PARTS[name] in held and made_of_parts(buffer, name)}
    if layout in PARTITIONED:
        held.add("partition")
    if "costs" in held and "rewards" in buffer.fields.keys() - held and _rewards_are_costs(buffer):
        held.add("rewards")
    if lost := dict.fromkeys(root_of(name) for name in buffer.fields if name not in held and name not in NUMBERING):
        (reporter.note if chosen else reporter.warn)(f"left out {listed(lost)}; --map can give each a slot")
    if layout == "pair":
        reporter.note("the two lists part the rows of an episode, so their order is lost")
    elif not shows_ends and "episode_steps" not in held:
        where = "only where the states break off" if members("next_observations", held) else "nowhere"
        reporter.note(f"time limits show {where}; --map can give timeout a slot")


def _report_lost_metadata(buffer: Buffer, target: Target, reporter: Reporter, *, whole: bool) -> None:
    """`whole` is whether every field is written."""
    kept, rule = target.kept_metadata(buffer), buffer.partition_rule
    values = [name for name in buffer.metadata.values if name not in kept]
    if statistics := set(members(NORMALIZATION, values)):
        reporter.warn(f"{target.title} has no place for the statistics that normalize stored; keep {buffer.path}")
    attributes = [f"the attribute {name}" for own in buffer.metadata.attributes.values() for name in own]
    if buffer.card and not target.holds_card:
        reporter.note(f"{target.title} has no place for the card: {listed(buffer.card, 4)}")
    if lost := [*(name for name in values if name not in statistics), *attributes]:
        reporter.note(f"left out the metadata {listed(lost, 4)}")
    if whole and rule not in (None, "partition", DEFAULT_PARTITION_RULE):
        advice = f"replaycli set FILE {quote(f'partition = {rule}')}"
        reporter.note(f"{target.title} has no place for the partition rule; {advice} makes it a field")


def _rewards_are_costs(buffer: Buffer) -> bool:
    return all(equal_rows(block["rewards"], block["costs"]).all() for block in buffer.blocks(["rewards", "costs"]))
