"""Packs the chosen episodes of a file into the bytes that it has in a report."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaycli.plots.heatmap_counts import Plane
from replaycli.reporting import Reporter
from replaycli.reports.choosing import RANDOM, Choice
from replaycli.reports.frames import every, packed_frames
from replaycli.reports.listing import Listing
from replaycli.reports.packing import BASE64_GROWTH, as_json, packed, shown
from replaycli.schema import Array, root_of
from replaycli.stats.episode import Episode, contents_of, fewer_cameras, fewer_traces
from replaycli.store.buffer import Buffer

MOST_CAMERAS = 12
# Of a file's room, the share that is filled with further episodes. A smaller report is quicker to send and to open.
FILLED_SHARE = 0.5
# A value is a float64 until it is packed, so counting it as less would let an episode outgrow the memory.
LEAST_VALUE_BYTES = 4
# The step, the marks, the place and the point on the map.
ROW_BYTES = 18


class Held(NamedTuple):
    data: bytes
    thinned: bool
    """Whether some of its rows or frames are left out."""


class Packer:
    """Packs the cameras and at most `most` traces of the `wanted` fields, or of all. The buffer must stay open."""

    plane: Plane | None = None
    """The map on which episodes get a path."""
    marked: Sequence[int] = ()
    """Rows that thinning must keep."""

    def __init__(self, buffer: Buffer, wanted: Sequence[str], most: int, reporter: Reporter) -> None:
        self._buffer, self._reporter = buffer, reporter
        traces, cameras = contents_of(buffer, reporter, wanted)
        self._traces = fewer_traces(traces, most, reporter)
        self._cameras = fewer_cameras(cameras, MOST_CAMERAS, reporter)
        sizes = (max(own.expression.field.dtype.itemsize, LEAST_VALUE_BYTES) for own in self._traces)
        self._row_bytes = (sum(sizes) + ROW_BYTES) * BASE64_GROWTH
        self.contents = {
            "traces": [{"label": shown(own.label), "root": shown(root_of(own.field or ""))} for own in self._traces],
            "cameras": [{"label": shown(own.label), "shape": own.shape} for own in self._cameras],
            "left_out": {"traces": len(traces) - len(self._traces), "cameras": len(cameras) - len(self._cameras)},
        }

    def hold(self, listing: Listing, choice: Choice, room: int, *, exact: bool) -> dict[int, Held]:
        """By line, those that fit in `room` bytes. With `exact`, frames are lossless wherever that fits."""
        held, free = dict[int, Held](), max(room, 0)
        with self._reporter.progress("packing episodes", len(choice.first) + len(choice.others)) as advance:
            # What a short one leaves goes to the longer ones.
            for done, line in enumerate(sorted(choice.first, key=lambda line: len(listing.rows_of(line)))):
                own = self._thinned(self._episode(listing, line), free / (len(choice.first) - done), exact)
                if len(own.data) <= free:
                    held[line], free = own, free - len(own.data)
                advance(1)
            free -= round(room * (1 - FILLED_SHARE))
            for line in choice.others:
                whole = self._packed(self._episode(listing, line), free, exact=False, may_thin=False)
                if whole and len(whole.data) <= free:
                    held[line], free = whole, free - len(whole.data)
                elif choice.reasons[line] == [RANDOM]:
                    # To go on would fill the report with short episodes, and call them random.
                    break
                advance(1)
        return held

    def _episode(self, listing: Listing, line: int) -> Episode:
        """With a reporter of its own, whose guesses the page shows beside it."""
        return Episode(self._buffer, int(listing.lines["number"][line]), Reporter(), listing.rows_of(line))

    def _thinned(self, episode: Episode, room: float, exact: bool) -> Held:
        """Within `room`, unless even its first and last rows take more. Sizes of text and frames are only estimated."""
        aim, before = room, math.inf
        while True:
            held = self._packed(episode, aim, exact=exact, may_thin=True)
            assert held is not None
            if len(held.data) <= room or (len(held.data) >= before and aim < self._row_bytes):
                return held
            aim, before = aim * min(0.9 * room / len(held.data), 0.8), len(held.data)

    def _packed(self, episode: Episode, room: float, *, exact: bool, may_thin: bool) -> Held | None:
        step = math.ceil(len(episode) * self._row_bytes / max(room / (2 if self._cameras else 1), 1))
        if step > 1 and not may_thin:
            return None
        places = self._places(episode, step)
        found, frames = self._rows(episode, places), {}
        room -= len(as_json(found))
        # As with episodes, what a small one leaves goes to the larger ones.
        for done, camera in enumerate(sorted(self._cameras, key=lambda camera: math.prod(camera.shape))):
            share = room / (len(self._cameras) - done)
            if (own := packed_frames(episode, camera, places, share, exact=exact, may_thin=may_thin)) is None:
                return None
            frames[camera], room = own, room - sum(map(len, own["strips"]))
        cameras = [frames[camera] for camera in self._cameras]
        found |= {"id": str(episode.id), "ending": episode.ending, "cameras": cameras}
        found["notes"] = [shown(note, 400) for note in episode.reporter.notes]
        return Held(as_json(found), min([len(places), *(own["frames"] for own in cameras)]) < len(episode))

    def _places(self, episode: Episode, step: int) -> Array:
        """Every `step`th row, the marked ones, and the first violation from each of those to the next."""
        marked = [row - episode.rows.start for row in self.marked if row in episode.rows]
        kept, start = [every(step, len(episode)), np.array(marked, np.int64)], 0
        for block in episode.blocks([]) if step > 1 else ():
            violations = start + np.flatnonzero(block.violations)
            kept.append(violations[np.diff(violations // step, prepend=-1) > 0])
            start += len(block.steps)
        return np.unique(np.concatenate(kept))

    def _rows(self, episode: Episode, places: Array) -> dict[str, Any]:
        """The values at these places, and the marks that say what lies between them."""
        pieces, start, last, gaps, violations = [], 0, None, 0, 0
        for block in episode.blocks(self._traces):
            steps = block.steps
            counted = gaps + np.cumsum(np.diff(steps, prepend=steps[0] - 1 if last is None else last) != 1)
            own = _within(places, start, len(steps))
            pieces.append([part[own] for part in (*block, counted)])
            start, last, gaps = start + len(steps), steps[-1], counted[-1]
            violations += int(block.violations.sum())
        steps, values, missing, violating, counted = map(np.concatenate, zip(*pieces, strict=True))
        return {
            "places": packed(places),
            "steps": packed(steps),
            "gaps": packed(np.diff(counted, prepend=0) > 0),
            "violating": packed(violating),
            "violations": violations,
            "traces": [_trace(*own) for own in zip(values.T, missing.T, (t.labels for t in self._traces), strict=True)],
            "path": self.plane and _path(self.plane, episode, places),
        }


def _path(plane: Plane, episode: Episode, places: Array) -> list[str]:
    pieces, start = [], 0
    for block in plane.path(episode.rows):
        pieces.append(block[_within(places, start, len(block))])
        start += len(block)
    return [packed(axis) for axis in np.concatenate(pieces).T]


def _within(places: Array, start: int, count: int) -> Array:
    """Those of some ascending places that lie in a block, counted from its start."""
    return places[slice(*np.searchsorted(places, [start, start + count]))] - start


def _trace(values: Array, missing: Array, labels: Sequence[str] | None) -> dict[str, Any]:
    """Text has only the labels that occur, and their places as its values."""
    found: dict[str, Any] = {"missing": packed(missing)} if missing.any() else {}
    values = np.where(missing, 0, values)
    if labels is not None:
        codes = np.unique(values[~missing])
        found["labels"], values = [shown(labels[int(code)]) for code in codes], np.searchsorted(codes, values)
    return found | {"values": packed(values)}
