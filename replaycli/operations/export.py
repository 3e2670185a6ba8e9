"""`replaycli.export`: a buffer in the format that some trainer reads."""

from __future__ import annotations

from dataclasses import replace
from shlex import quote

from replaycli.arguments import check_choice
from replaycli.edits.output import recorded, require_rows
from replaycli.episodes.succession import equal_rows
from replaycli.errors import InputError, UsageError
from replaycli.inputs.opening import open_input, output_path
from replaycli.reporting import Reporter, listed, operation
from replaycli.schema import DEFAULT_PARTITION_RULE, members, root_of
from replaycli.sinks.columns import require_pyarrow
from replaycli.sinks.d4rl import check_arrays
from replaycli.sinks.gaps import NUMBERING, Needs, check_succession, survey, tell_changes
from replaycli.sinks.job import Job, Slot, has_keys, mapped_slots, own_slots, slot_fields
from replaycli.sinks.minari import check_dataset_folder, check_dataset_id, check_names, dataset_folder, source_entry
from replaycli.sinks.pickles import LAYOUTS, PARTITIONED, check_layout, default_map
from replaycli.sinks.targets import TARGETS, Target
from replaycli.store.atomic import atomic_output, check_output
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.paths import PathLike, Sources
from replaycli.store.verifier import verified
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
    force: bool = False,
    reporter: Reporter | None = None,
) -> Written:
    """Write `source` as `d4rl`, `minari`, `npz`, `pickle`, `parquet` or `csv`: by default STEM.export.EXT, or STEM-v0.

    A pickle's `layout` is `list`, `deque`, `flags`, `pair` or `episodes`. `map` gives the slots or columns in the words
    of `convert`. What a target would get wrong is refused; `truncate` instead ends an episode at each gap, and leaves
    out the rows whose next observation is unknown. `dataset_id` is Minari's, such as `lab/walker-v0`.
    """
    reporter = reporter or Reporter()
    target = _checked_target(to, layout, map, dataset_id)
    path = output_path(source, output, target.ending)
    (check_dataset_folder if to == "minari" else check_output)(path, force=force)
    keyed = map is not None and has_keys(map)
    with open_input(source, reporter) as buffer:
        _check_fields(buffer, to, layout)
        names = default_map(buffer, layout) if map is None and to == "pickle" else map
        slots = own_slots(buffer.fields) if names is None else mapped_slots(names, buffer.fields)
        needs = target.needs if target.fixed else _needs_of(slots, layout)
        found, held = survey(buffer, needs, reporter), _held(slots)
        check_succession(buffer, found, needs, target.title, truncate=truncate)
        shows_ends = layout == "episodes" or bool(held & {"timeouts", "episode_ids"})
        tell_changes(found, needs, target.title, reporter, truncate=truncate, shows_ends=shows_ends)
        _tell_lost_fields(buffer, slots, to, layout, reporter, chosen=map is not None, shows_ends=shows_ends)
        _tell_lost_metadata(buffer, to, reporter, whole=names is None)
        options = {"to": to, "layout": layout, "map": map, "truncate": truncate, "dataset_id": dataset_id}
        read = [name for name in buffer.fields if name in held or name in NUMBERING]
        history = verified(buffer, read, recorded(buffer, "export", options), reporter).history
        # Where all states chain, writing need not compare them again.
        needs = replace(needs, chained=needs.chained and found.counts["unchained"] > 0)
        rows = len(buffer) - found.counts["dropped"]
        job = Job(buffer, path, needs, rows, slots, layout, keyed, history, reporter, dataset_id)
        with (dataset_folder if to == "minari" else atomic_output)(path, force=force) as draft:
            target.write(draft, job)
            checksum = file_checksum(sorted(draft.glob("data/*")) if draft.is_dir() else [draft])
        return Written(path, rows, slot_fields(slots, buffer.fields), checksum)


def _checked_target(to: str, layout: str | None, names: str | None, dataset_id: str | None) -> Target:
    check_choice(to, "--to", *TARGETS)
    if dataset_id is not None:
        if to != "minari":
            raise UsageError("--dataset-id is for --to minari")
        check_dataset_id(dataset_id)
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
    if to == "minari":
        check_names(buffer)
    if TARGETS[to].fixed and "rewards" not in buffer.fields:
        raise InputError(
            f"{TARGETS[to].title} needs rewards, and {buffer.path} has none; give it some, as with "
            "replaycli set FILE 'rewards = 0.0'"
        )


def _held(slots: list[Slot]) -> set[str]:
    return {name for slot in slots for name in slot.inputs}


def _needs_of(slots: list[Slot], layout: str | None) -> Needs:
    # A flag that is worked out from the steps, as is_first is, does not show their gaps.
    held = {root_of(slot.role) for slot in slots}
    needs = Needs(known_next="next_observations" in held and "next_known" not in held)
    # Without next observations or steps, a reader has only the following row to go by.
    by_order = "observations" in held and not held & {"next_observations", "episode_steps"}
    return replace(needs, consecutive=by_order or layout == "episodes", closed=layout == "episodes")


def _tell_lost_fields(
    buffer: Buffer,
    slots: list[Slot],
    to: str,
    layout: str | None,
    reporter: Reporter,
    *,
    chosen: bool,
    shows_ends: bool,
) -> None:
    held = _held(slots)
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
    elif not shows_ends and "episode_steps" not in held:
        where = "only where the states break off" if members("next_observations", held) else "nowhere"
        reporter.note(f"time limits show {where}; --map can give timeout a slot")


def _tell_lost_metadata(buffer: Buffer, to: str, reporter: Reporter, *, whole: bool) -> None:
    """`whole` is whether every field is written."""
    title, values, rule = TARGETS[to].title, buffer.metadata.values, buffer.partition_rule
    statistics = members("normalization", values)
    if statistics and to != "d4rl":
        reporter.warn(f"{title} has no place for the statistics that normalize stored; keep {buffer.path}")
    kept = {*(values if to == "d4rl" else statistics), source_entry(buffer, "env_spec") if to == "minari" else None}
    attributes = [f"the attribute {name}" for own in buffer.metadata.attributes.values() for name in own]
    if lost := [*(name for name in values if name not in kept), *attributes]:
        reporter.note(f"left out the metadata {listed(lost, 4)}")
    if whole and rule not in (None, "partition", DEFAULT_PARTITION_RULE):
        advice = f"replaycli set FILE {quote(f'partition = {rule}')}"
        reporter.note(f"{title} has no place for the partition rule; {advice} makes it a field")


def _rewards_are_costs(buffer: Buffer) -> bool:
    return all(equal_rows(block["rewards"], block["costs"]).all() for block in buffer.blocks(["rewards", "costs"]))
