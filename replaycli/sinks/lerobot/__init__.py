"""LeRobot's format 3.0: a folder of Parquet files with a row for each frame, beside videos and `meta/`."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.episodes.succession import ended
from replaycli.errors import InputError
from replaycli.reporting import counted, listed
from replaycli.schema import Block, Field
from replaycli.sinks.folders import check_folder
from replaycli.sinks.lerobot.features import COUNTERS, VIDEO, Feature, features_for, has_tasks
from replaycli.sinks.lerobot.files import DATA_PATH, FILES_PER_CHUNK, MOST_MB, VIDEO_PATH, DatasetWriter, write_tasks
from replaycli.sinks.plan import ExportPlan
from replaycli.sinks.text import UNWRITABLE, checked_codes
from replaycli.sources import lerobot_keys as keys
from replaycli.sources.descriptions import description_texts
from replaycli.sources.names import DERIVED_KEY, HISTORY_KEY
from replaycli.store.buffer import Buffer

ROBOT_TYPE = "source/robot_type"
# Beyond this, float32 rounds by more than LeRobot's tolerance of 0.1 ms.
MOST_EXACT_SECONDS = 2048
CONTENTS = re.compile(
    r"(data|meta|meta/episodes|videos|videos/[^/]+)(/chunk-\d+(/file-\d+\.(parquet|mp4))?)?"
    r"|meta/(info\.json|stats\.json|replaycli\.json|tasks\.parquet)"
)


def write_lerobot(folder: Path, plan: ExportPlan) -> None:
    """Fill an empty folder. A narrow pass compares the counters, and one pass writes."""
    buffer, fps = plan.buffer, _fps(plan)
    repeated = _repeated_counters(plan, fps)
    features, tasks = features_for(plan, repeated), _tasks(plan)
    read, finals = [one.field_name for one in features if one.field_name], 0
    longest = 0.0
    with closing(DatasetWriter(folder, features, tasks, fps, plan.rows)) as writer:
        for block, own in _with_own_columns(plan, fps, "writing", read):
            ends = ended(block)
            finals += int((ends & block.get("next_known", True)).sum())
            longest = max(longest, float(own[keys.TIMESTAMP].max()))
            columns = {one.key: block[one.field_name] if one.field_name else own[one.key] for one in features}
            for start, stop in pairwise(np.unique([0, *np.flatnonzero(ends) + 1, len(ends)]).tolist()):
                writer.add({key: values[start:stop] for key, values in columns.items()}, ends=bool(ends[stop - 1]))
    if finals:
        plan.reporter.warn(
            f"LeRobot has no place for an episode's final observation, so that of {counted(finals, 'episode')} is "
            "left out"
        )
    if videos := [str(one.field_name) for one in features if one.storage == VIDEO]:
        plan.reporter.note(f"wrote {listed(videos)} as H.264 video, which is lossy; --lossless keeps every pixel")
    if videos and longest > MOST_EXACT_SECONDS:
        plan.reporter.warn(
            f"an episode lasts {longest:,.0f} s, and LeRobot's times are float32, so LeRobotDataset finds its late "
            f"frames only with tolerance_s={0.25 / fps:.2g}"
        )
    robot = buffer.card.get("robot_type", buffer.metadata.values.get(ROBOT_TYPE))
    info = {
        "codebase_version": "v3.0",
        "robot_type": robot if isinstance(robot, str) else None,
        "fps": fps,
        "total_episodes": writer.episodes,
        "total_frames": plan.rows,
        "total_tasks": len(tasks),
        "splits": {"train": f"0:{writer.episodes}"},
        "chunks_size": FILES_PER_CHUNK,
        "data_files_size_in_mb": MOST_MB,
        "video_files_size_in_mb": MOST_MB,
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if videos else None,
        "features": {one.key: one.entry(fps) for one in features},
    }
    write_tasks(folder / keys.TASKS_PATH, tasks)
    files = {keys.INFO_PATH: info, "meta/stats.json": writer.stats(), keys.EXPORT_PATH: _note(plan, features, repeated)}
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, indent=2), encoding="utf-8")


def check_dataset_folder(path: Path, *, force: bool) -> None:
    check_folder(path, "a LeRobot dataset", "NAME-lerobot", CONTENTS.fullmatch, force=force)


def kept_metadata(buffer: Buffer) -> list[str]:
    return [] if "robot_type" in buffer.card else [ROBOT_TYPE]


def _fps(plan: ExportPlan) -> float:
    if (fps := plan.fps or plan.buffer.card.get("fps")) is None:
        raise InputError(
            f"LeRobot needs the steps a second, and the card of {plan.buffer.path} has no fps; give them, as with "
            "--fps 30"
        )
    return int(fps) if fps == int(fps) else float(fps)


def _tasks(plan: ExportPlan) -> list[str]:
    if not has_tasks(plan.buffer):
        plan.reporter.note(
            "LeRobot needs a task, and there is no text field called task, so it is empty; replaycli set FILE "
            "\"task = 'stack the cups'\" gives one, as does --rename FIELD=task"
        )
        return [""]
    tasks = list(plan.buffer.fields[keys.TASK].labels or ())
    if odd := next(filter(UNWRITABLE.search, tasks), None):
        raise InputError(f"LeRobot can't hold the task {odd!r}, which has a NUL or a lone surrogate")
    return tasks


def _with_own_columns(plan: ExportPlan, fps: float, label: str, names: list[str]) -> Iterator[tuple[Block, Block]]:
    """Blocks with these fields, each beside the columns that LeRobot has of its own."""
    tasks = plan.buffer.fields[keys.TASK].labels if has_tasks(plan.buffer) else None
    row = episode = episode_start = 0
    for block in plan.blocks(label, [*names, *([keys.TASK] if tasks else [])]):
        ends = ended(block)
        rows, before = row + np.arange(len(ends)), np.cumsum(ends) - ends
        starts = np.append(episode_start, rows[ends] + 1)
        steps = rows - starts[before]
        codes = checked_codes(keys.TASK, block[keys.TASK], len(tasks)) if tasks else np.zeros(len(ends))
        counters = (steps / fps, steps, episode + before, rows, codes)
        own = {key: values.astype(COUNTERS[key].dtype) for key, values in zip(COUNTERS, counters, strict=True)}
        yield block, own | {keys.DONE: ends, keys.TRUNCATED: block["timeouts"], keys.TERMINATED: block["terminals"]}
        row, episode, episode_start = row + len(ends), episode + int(ends.sum()), int(starts[-1])


def _repeated_counters(plan: ExportPlan, fps: float) -> set[str]:
    """The fields that are just the `COUNTERS` of their names, as in data that came from LeRobot."""
    fields = plan.buffer.fields
    same = {key for key, field in COUNTERS.items() if fields.get(key) == field and fields[key].labels is None}
    for block, own in _with_own_columns(plan, fps, "checking", list(same)) if same else ():
        same = {key for key in same if np.array_equal(block[key], own[key])}
    return same


def _note(plan: ExportPlan, features: list[Feature], repeated: set[str]) -> dict[str, Any]:
    """What `convert` needs to give the fields back."""
    fields: dict[str, Field] = {one.key: one.field for one in features if one.field_name}
    added = [key for key in COUNTERS if key not in repeated] + [keys.TASK] * (not has_tasks(plan.buffer))
    return {
        "roles": {one.key: one.field_name for one in features if one.field_name},
        "shapes": {key: field.shape for key, field in fields.items()},
        DERIVED_KEY: added,
        HISTORY_KEY: json.dumps(plan.history),
        **description_texts(fields, {**plan.buffer.card, "fps": _fps(plan)}),
    }
