"""Streams episodes into a LeRobot dataset's numbered files: the rows, the videos, and the table of episodes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.images import encoded
from replaycli.schema import Array, Block
from replaycli.sinks.lerobot.features import ENCODER, IMAGE, PIXEL_FORMAT, STRING, VIDEO, Feature
from replaycli.sinks.lerobot.stats import MOST_PIECES, FeatureStats
from replaycli.sinks.text import Strings
from replaycli.sources import lerobot_keys as keys

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH, VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
EPISODES_PATH = f"{keys.EPISODES_FOLDER}/{_FILE}.parquet"
FILES_PER_CHUNK, MOST_MB = 1000, 100
# Some of LeRobot's releases compare times as float32, which soon misses their tolerance of 0.1 ms.
MOST_VIDEO_SECONDS = 500
GROUP_BYTES = 1 << 22
# A key frame at every second one, as LeRobot has it, since learners read at random.
ENCODER_OPTIONS = {"g": "2", "bf": "0", "crf": "20", "preset": "veryfast", "threads": "2"}


class DatasetWriter:
    """Takes each episode in pieces. All its files end together, at the first episode's end that finds one full."""

    def __init__(self, folder: Path, features: Sequence[Feature], tasks: Sequence[str], fps: float, rows: int) -> None:
        self._folder, self._features, self._tasks, self._fps = folder, features, tasks, fps
        self._strings = Strings({one.key: one.field for one in features if one.storage == STRING})
        self._stats = {one.key: FeatureStats(one, rows) for one in features if one.storage != STRING}
        # A large array's statistics would outweigh a short episode.
        self._by_episode = {one.key for one in features if one.is_camera or len(one.field.shape) < 2}
        self._open_files, self._files = ExitStack(), 0
        self._paths: list[Path] = []
        self._task_codes: dict[int, None] = {}
        self.episodes = self._row = self._episode_start = self._file_start = 0

    def add(self, rows: Block, *, ends: bool) -> None:
        """Rows of one episode, by their keys."""
        if not self._paths:
            self._start_files()
        for one in self._features:
            if one.storage == VIDEO:
                self._videos[one.key].add(one.pictures(rows[one.key]))
        self._data.add({one.key: self._column(one, rows[one.key]) for one in self._features if one.storage != VIDEO})
        for key, stats in self._stats.items():
            stats.add(rows[key])
        self._task_codes |= dict.fromkeys(rows[keys.TASK_INDEX].tolist())
        self._row += len(rows[keys.TASK_INDEX])
        if ends:
            self._end_episode()

    def stats(self) -> dict[str, Any]:
        return {key: stats.of_all() for key, stats in self._stats.items()}

    def close(self) -> None:
        self._open_files.close()
        self._paths = []

    def _start_files(self) -> None:
        self._place = dict(zip(("chunk_index", "file_index"), divmod(self._files, FILES_PER_CHUNK), strict=True))
        self._files, self._file_start, enter = self._files + 1, self._row, self._open_files.enter_context

        def path(template: str, key: str = "") -> Path:
            self._paths.append(self._folder / template.format(video_key=key, **self._place))
            self._paths[-1].parent.mkdir(parents=True, exist_ok=True)
            return self._paths[-1]

        self._data, self._listing = (enter(_table_file(path(template))) for template in (DATA_PATH, EPISODES_PATH))
        cameras = (one for one in self._features if one.storage == VIDEO)
        self._videos = {one.key: enter(_video_file(path(VIDEO_PATH, one.key), one, self._fps)) for one in cameras}

    def _end_episode(self) -> None:
        import pyarrow

        start, stop = self._episode_start, self._row
        times = {
            "from_timestamp": (start - self._file_start) / self._fps,
            "to_timestamp": (stop - self._file_start) / self._fps,
        }
        groups: dict[str, dict[str, Any]] = {"data": self._place, "meta/episodes": self._place}
        groups |= {f"videos/{key}": self._place | times for key in self._videos}
        stats = {key: stats.end_episode() for key, stats in self._stats.items()}
        groups |= {f"stats/{key}": own for key, own in stats.items() if key in self._by_episode}
        entry = {
            keys.EPISODE: self.episodes,
            "tasks": [self._tasks[code] for code in self._task_codes],
            "length": stop - start,
            "dataset_from_index": start,
            "dataset_to_index": stop,
            **{f"{group}/{key}": value for group, own in groups.items() for key, value in own.items()},
        }
        self._listing.add({key: pyarrow.array([value]) for key, value in entry.items()})
        self.episodes, self._episode_start, self._task_codes = self.episodes + 1, stop, {}
        is_long = bool(self._videos) and times["to_timestamp"] > MOST_VIDEO_SECONDS
        if is_long or any(path.stat().st_size > MOST_MB << 20 for path in self._paths):
            self.close()

    def _column(self, feature: Feature, rows: Array) -> Any:
        import pyarrow

        if feature.storage == IMAGE:
            files = [{"bytes": encoded(picture, lossy=False)[0]} for picture in feature.pictures(rows)]
            return pyarrow.array(files, pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()}))
        column, shape = pyarrow.array(self._strings.of(feature.key, rows).reshape(-1)), feature.field.shape
        if len(shape) < 2:
            return column if feature.field.size == 1 else pyarrow.FixedSizeListArray.from_arrays(column, *shape)
        for size in reversed(shape):
            column = pyarrow.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
        return column


class _TableFile:
    """A Parquet file whose row groups are a few megabytes, however small the pieces."""

    def __init__(self, file: Any) -> None:
        self._file, self._size = file, 0
        self._pieces: list[Any] = []
        self.writer: Any = None

    def add(self, columns: dict[str, Any]) -> None:
        import pyarrow

        self._pieces.append(piece := pyarrow.table(columns))
        self._size += piece.get_total_buffer_size()
        if len(self._pieces) > MOST_PIECES:
            self._pieces = [pyarrow.concat_tables(self._pieces).combine_chunks()]
        if self._size >= GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        import pyarrow.parquet

        if self._pieces:
            self.writer = self.writer or pyarrow.parquet.ParquetWriter(self._file, self._pieces[0].schema)
            self.writer.write_table(pyarrow.concat_tables(self._pieces))
            self._pieces, self._size = [], 0


@contextmanager
def _table_file(path: Path) -> Iterator[_TableFile]:
    with path.open("wb") as file:
        table = _TableFile(file)
        try:
            yield table
            table.flush()
        finally:
            if table.writer:
                table.writer.close()


class _VideoFile:
    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream, self._count = container, stream, 0

    def add(self, pictures: Array) -> None:
        import av

        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts, self._count = self._count, self._count + 1
            self._container.mux(self._stream.encode(frame))


@contextmanager
def _video_file(path: Path, camera: Feature, fps: float) -> Iterator[_VideoFile]:
    import av

    with av.open(str(path.absolute()), "w", format="mp4") as container:
        stream = container.add_stream(ENCODER, Fraction(fps).limit_denominator(10_000), ENCODER_OPTIONS)
        (stream.height, stream.width, _), stream.pix_fmt = camera.entry(fps)["shape"], PIXEL_FORMAT
        yield _VideoFile(container, stream)
        container.mux(stream.encode())


def write_tasks(path: Path, tasks: Sequence[str]) -> None:
    """LeRobot reads this with pandas, and takes the text from the index."""
    import pandas as pd

    with path.open("wb") as file:
        pd.DataFrame({keys.TASK_INDEX: range(len(tasks))}, pd.Index(tasks, name=keys.TASK)).to_parquet(file)
