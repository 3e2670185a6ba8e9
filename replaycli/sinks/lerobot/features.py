"""Which of LeRobot's features each field becomes: its key, and whether it is numbers, text, pictures or a video."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.images import is_picture
from replaycli.optional import installed
from replaycli.reporting import listed
from replaycli.schema import FLAG, Array, Field, root_of
from replaycli.sinks.gaps import NUMBERING, USE_NPZ
from replaycli.sinks.plan import ExportPlan
from replaycli.sinks.text import as_strings, is_writable
from replaycli.sources import lerobot_keys as keys
from replaycli.store.buffer import Buffer

NUMBERS, STRING, IMAGE, VIDEO = "numbers", "string", "image", "video"
_WHOLE = Field(np.dtype(np.int64))
COUNTERS = {
    keys.TIMESTAMP: Field(np.dtype(np.float32)),
    **dict.fromkeys(("frame_index", keys.EPISODE, "index", keys.TASK_INDEX), _WHOLE),
}
# LeRobot gives these a meaning, so no other field may have their keys.
RESERVED = (*COUNTERS, keys.TASK, keys.REWARD, keys.DONE, keys.TRUNCATED, keys.TERMINATED, "action")
MOST_AXES = 5
ENCODER, PIXEL_FORMAT = "libx264", "yuv420p"


@dataclass(frozen=True)
class Feature:
    """One column or video. LeRobot's own columns have no `field_name`."""

    key: str
    field: Field
    storage: str = NUMBERS
    field_name: str | None = None

    @property
    def is_camera(self) -> bool:
        return self.storage in (IMAGE, VIDEO)

    def pictures(self, rows: Array) -> Array:
        """A camera's rows as (N, height, width, channels)."""
        pixels = rows.reshape(len(rows), *(size for size in self.field.shape if size != 1))
        return pixels[..., None] if pixels.ndim == 3 else pixels if pixels.shape[3] == 3 else np.moveaxis(pixels, 1, 3)

    def entry(self, fps: float) -> dict[str, Any]:
        """As `meta/info.json` has it."""
        if not self.is_camera:
            dtype = STRING if self.storage == STRING else self.field.dtype.name
            return {"dtype": dtype, "shape": self.field.shape or (1,), "names": self.field.names}
        axes, shape = ("height", "width", "channels"), self.pictures(self.field.empty(0)).shape[1:]
        video = {**dict(zip(axes, shape, strict=True)), "codec": "h264", "pix_fmt": PIXEL_FORMAT, "fps": fps}
        info = {f"video.{key}": value for key, value in video.items()} | {"has_audio": False, "is_depth_map": False}
        return {"dtype": self.storage, "shape": shape, "names": axes} | (
            {"info": info} if self.storage == VIDEO else {}
        )


def has_tasks(buffer: Buffer) -> bool:
    field = buffer.fields.get(keys.TASK)
    return field is not None and bool(field.labels) and not field.shape


def features_for(plan: ExportPlan, repeated: Collection[str]) -> list[Feature]:
    """The `repeated` fields need none, since LeRobot's own columns hold the same."""
    buffer, reporter = plan.buffer, plan.reporter
    held = {*NUMBERING, *repeated, *([keys.TASK] if has_tasks(buffer) else [])}
    fields = {
        name: field
        for name, field in buffer.fields.items()
        if name not in held and root_of(name) != "next_observations"
    }
    if deep := [name for name, field in fields.items() if len(field.shape) > MOST_AXES]:
        raise InputError(f"LeRobot holds arrays of up to {MOST_AXES} axes, and {deep[0]} has more; {USE_NPZ}")

    def is_exact(name: str, label: str) -> bool:
        return not fields[name].shape and is_writable(name, label)

    strings = as_strings(fields, reporter, for_learners=True, is_exact=is_exact).tables
    # H.264 halves the colours' resolution.
    sides = {name: [size for size in field.shape if size != 1] for name, field in fields.items() if is_picture(field)}
    videos = [name for name, own in sides.items() if not plan.lossless and [size for size in own if size % 2] == [3]]
    if videos and not _can_encode():
        reporter.note(f"wrote {listed(videos)} as pictures, since videos need av: pip install 'replaycli[formats]'")
        videos = []
    features: dict[str, Feature] = {}
    for name, field in fields.items():
        key = wanted = _key_for(name, field)
        # LeRobot's policies take in every key that starts so.
        if key.startswith(("observation", "action")) and root_of(name) not in ("observations", "actions"):
            key = f"source_{key}"
        while key in features or (key in RESERVED and name not in ("actions", "rewards")):
            key = f"source_{key}"
        if key != wanted:
            reporter.note(f"{name} is written as {key}, since LeRobot gives {wanted} a meaning")
        storage = VIDEO if name in videos else IMAGE if name in sides else STRING if name in strings else NUMBERS
        features[key] = Feature(key, field, storage, name)
    # Beside these two, a terminal is lost only where it is a timeout too.
    flags = [keys.DONE, keys.TRUNCATED, *([keys.TERMINATED] if plan.counts["both"] else [])]
    return [
        *features.values(),
        *(Feature(key, field) for key, field in (dict.fromkeys(flags, FLAG) | COUNTERS).items()),
    ]


def _can_encode() -> bool:
    return (av := installed("av")) is not None and ENCODER in av.codecs_available


def _key_for(name: str, field: Field) -> str:
    """A key names a folder too, and can't have a slash."""
    root, *path = name.replace("\\", "_").split("/")
    if root == "observations" and not path:
        path = ["image" if is_picture(field) else "state"]
    return ".".join(
        [{"observations": "observation", "actions": "action", "rewards": keys.REWARD}.get(root, root), *path]
    )
