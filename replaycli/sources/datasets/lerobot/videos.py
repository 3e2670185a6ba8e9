"""A camera whose frames lie in videos beside the rows. They are decoded on use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, SelectedRows, constant, slices, spans_of
from replaycli.sources.datasets.lerobot.decoder import DEPTH_FORMAT, DEPTH_LEVELS, Video, open_video
from replaycli.sources.datasets.lerobot.frames import BY_COUNT, Frames, NoFrameError, camera_slot, checked_frame, naming
from replaycli.sources.datasets.lerobot.meta import Meta, why_absent
from replaycli.sources.datasets.lerobot.rows import Rows
from replaycli.sources.files.opened import Loading
from replaycli.sources.lerobot_keys import EPISODE
from replaycli.sources.tables.table import Slot


@dataclass(frozen=True, slots=True)
class _Clip:
    """An episode's seconds in a video. The file has no name if the camera is absent."""

    episode: int
    name: str | None
    start: float = 0.0
    stop: float = np.inf


def video_slot(key: str, meta: Meta, rows: Rows, clock: Column | None, loading: Loading) -> Slot:
    """`clock` has each row's seconds into its episode. Without one, frames are counted."""
    clips, why = _clips(key, meta, rows)
    if (first := next((clip.name for clip in clips if clip.name), None)) is None:
        return Slot(key, unusable=why)
    if loading.named([key]) and not find_spec("av"):
        # The user may only be leaving it out.
        return Slot(key, unusable="videos need av; install it with: pip install 'replaycli[formats]'")

    @contextmanager
    def opened(name: str) -> Iterator[Video]:
        path = meta.folder / name
        with (
            loading.spool.watch.loading(path),
            naming(path),
            open_video(path, meta.fps, counted=clock is None) as video,
        ):
            yield video

    with opened(first) as video:
        stored, has_sound, is_depth = video.frame, video.has_sound, video.format == DEPTH_FORMAT
    depths = _depths(meta.features[key]) if is_depth else None
    frame = stored if depths is None else Field(depths.dtype, stored.shape)
    if has_sound:
        loading.note("not_kept", column=f"the sound of {key}", why="only pictures are decoded")
    if depths is not None:
        loading.note("millimetres", column=key)
    if clock is None:
        loading.note("counted_frames")
        _compare_counts(key, clips, rows, opened, loading)

    def times(place: int, start: int) -> Iterator[float]:
        first, stop = rows.bounds[place : place + 2].tolist()
        if clock is None:
            return ((row - first) / meta.fps for row in range(max(first, start), stop))
        pieces = slices(spans_of(clock, [(max(first, start), stop)]))
        return (time for _, values in pieces for time in values.ravel().tolist())

    def clip_frames(video: Video, clip: _Clip, times: Iterator[float]) -> Frames:
        for time in times:
            # The file has frames there, but they are another episode's.
            if not -video.tolerance <= time < clip.stop - clip.start - video.tolerance:
                raise NoFrameError(f"episode {clip.episode} has a row at {time:.4f} s, outside its part of the video")
            pixels = checked_frame(video.at(clip.start + time), stored)
            yield pixels if depths is None else depths.take(pixels, mode="clip")

    def frames_from(start: int) -> Frames:
        if rows.misnamed:
            raise InputError(
                f"{meta.folder}: {rows.misnamed}, so it is not clear which videos are theirs; mend its name or that "
                f"column, or leave the camera out with --map=-={key}"
            )
        if clock is not None and (still := _still_episode(clock, rows)) is not None:
            raise InputError(
                f"{meta.folder}: all rows of episode {still} have one timestamp, and so one frame{BY_COUNT}"
            )
        places = range(int(np.searchsorted(rows.bounds, start, "right")) - 1, len(clips))
        for name, own in groupby(places, lambda place: clips[place].name):
            if name is None:
                yield from (constant(0, frame.dtype, frame.shape) for place in own for _ in times(place, start))
                continue
            with opened(name) as video:
                yield from (one for place in own for one in clip_frames(video, clips[place], times(place, start)))

    absent = np.array([clip.name is None for clip in clips])
    return camera_slot(key, frames_from, frame, rows.bounds, absent, why, loading)


def _compare_counts(
    key: str, clips: list[_Clip], rows: Rows, opened: Callable[[str], AbstractContextManager[Video]], loading: Loading
) -> None:
    """Warn of the first episode that has not one frame for each row. A recorder may have left one more."""
    for name, own in groupby(zip(clips, np.diff(rows.bounds).tolist(), strict=True), lambda pair: pair[0].name):
        if name is None:
            continue
        with opened(name) as video:
            for clip, length in own:
                frames = round((clip.stop - clip.start) * video.rate) if np.isfinite(clip.stop) else video.count
                if frames > length + 1:
                    return loading.note("unlike_counts", column=key, episode=clip.episode, rows=length, frames=frames)


def _still_episode(clock: Column, rows: Rows) -> int | None:
    """The first that has several rows, and no time between its first and its last."""
    firsts, lasts = (SelectedRows(clock, own)[:].ravel() for own in (rows.bounds[:-1], rows.bounds[1:] - 1))
    return next(iter(rows.numbers[(firsts == lasts) & (np.diff(rows.bounds) > 1)].tolist()), None)


def _clips(key: str, meta: Meta, rows: Rows) -> tuple[list[_Clip], str | None]:
    """One for each episode, and why the first that is absent is."""
    parts = [f"videos/{key}/{part}" for part in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]
    stated: dict[int, tuple[Any, ...]] = {}
    for number, own in meta.episodes(parts) if meta.is_packed else ():
        if stated.setdefault(number, own) != own:
            raise InputError(f"meta/episodes lists episode {number} twice, with other frames of {key}")
    clips, reasons = [], dict[str, str | None]()

    @cache
    def elsewhere() -> dict[tuple[int | None, str], list[str]]:
        """Other writers divide the episodes among the chunks in their own ways, but a video's name is its episode's."""
        names: dict[tuple[int | None, str], list[str]] = {}
        for path, number in meta.files("video_path", key).items():
            names.setdefault((number, path.name), []).append(meta.name_of(path))
        return names

    for number in rows.numbers.tolist():
        chunk, file, start, stop = stated.get(number, (None,) * 4) if meta.is_packed else (0, 0, 0.0, None)
        if chunk is None or file is None or start is None:
            reasons.setdefault("", f"meta/episodes does not say where the frames of episode {number} are")
            clips.append(_Clip(number, None))
            continue
        place = {"chunk_index": int(chunk), "file_index": int(file)} if meta.is_packed else {EPISODE: number}
        path = meta.path("video_path", video_key=key, **place)
        if not meta.is_packed and not path.exists() and len(found := elsewhere().get((number, path.name), [])) == 1:
            path = meta.folder / found[0]
        if (name := meta.name_of(path)) not in reasons:
            reasons[name] = (why := why_absent(path)) and f"{name} {why}"
        clips.append(_Clip(number, None if reasons[name] else name, start, np.inf if stop is None else stop))
    return clips, next(filter(None, reasons.values()), None)


def _depths(feature: Mapping[str, Any]) -> Array | None:
    """The millimetres that each level of a depth video stands for, if its feature says."""
    info = feature.get("info") or {}
    low, high, shift = (info.get(f"video.{key}") for key in ("depth_min", "depth_max", "shift"))
    if low is None or high is None:
        return None
    is_log = info.get("video.use_log")
    metres = (
        np.geomspace(low + shift, high + shift, DEPTH_LEVELS) - shift
        if is_log
        else np.linspace(low, high, DEPTH_LEVELS)
    )
    return np.asarray(1000 * metres, np.float32)
