"""How an output stores its rows: as the user asks, and otherwise like its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from replaycli.errors import UsageError
from replaycli.images import LEAST_SIDE, is_camera
from replaycli.reporting import Reporter, listed
from replaycli.schema import Block, Field
from replaycli.store.buffer import Buffer
from replaycli.store.codecs import JPEG, NONE, check_compression
from replaycli.store.frames.pools import Pool
from replaycli.store.frames.stacks import LEAST_ROW_BYTES, MOST_FRAMES, find_pools


@dataclass(frozen=True)
class Storage:
    """None stands for what nobody has asked for."""

    compression: str | None = None
    store_once: bool | None = None
    lossy: bool = False
    """Whether JPEG was asked for. Where it only comes from an input, a frame that has changed is kept as PNG."""

    @classmethod
    def asked(cls, compression: str | None, store_once: bool | None) -> Storage:
        """From a command's flags. Refuses what can't be written, so that callers can fail before they do the work."""
        check_compression(compression)
        if compression == JPEG and store_once is False:
            raise UsageError("--compression jpeg stores each frame once; leave out --no-store-once")
        return cls(JPEG, True, lossy=True) if compression == JPEG else cls(compression, store_once)

    @classmethod
    def of(cls, *buffers: Buffer) -> Storage:
        """The compression of the first compressed one, with frames stored once if any has them so."""
        compression = next((buffer.compression for buffer in buffers if buffer.compression != NONE), None)
        return cls(compression, any(buffer.store_once for buffer in buffers) or None)

    def or_else(self, default: Storage) -> Storage:
        store_once = default.store_once if self.store_once is None else self.store_once
        compression = self.compression or (default.compression if store_once or default.compression != JPEG else None)
        return replace(self, compression=compression, store_once=store_once)

    @property
    def filter(self) -> str:
        """What HDF5 compresses with."""
        return NONE if self.compression in (None, JPEG) else str(self.compression)

    @property
    def options(self) -> dict[str, str | bool]:
        """The flags that ask for it, for the history."""
        compression = self.compression if self.lossy or self.compression != JPEG else None
        options = {"compression": compression, "store_once": self.store_once}
        return {name: value for name, value in options.items() if value}

    def pools(self, fields: Mapping[str, Field], rows: Block | None = None) -> tuple[Pool, ...]:
        """Those of a file that starts with these rows."""
        return find_pools(fields, rows, encoded=self.compression == JPEG) if self.store_once else ()

    def report(self, fields: Mapping[str, Field], reporter: Reporter) -> None:
        """Say what JPEG will change, and what can't be done for these fields."""
        pools = self.pools(fields)
        pictures = [pool for pool in pools if pool.encoded]
        if self.lossy and not pictures:
            raise UsageError(
                f"--compression jpeg needs uint8 pictures of at least {LEAST_SIDE}x{LEAST_SIDE}, grey or in three "
                f"colours, alone or in stacks of up to {MOST_FRAMES}; no field holds any. replaycli set makes "
                "bytes of floats, as with uint8(round(255 * obs)), and zstd and gzip take any values"
            )
        if self.lossy and (cameras := [name for pool in pictures if is_camera(pool.names[0]) for name in pool.names]):
            reporter.note(f"JPEG is lossy: {listed(cameras)} may change a little, but for frames that came as JPEG")
        elif self.store_once and not pools:
            reporter.note(f"no field has {LEAST_ROW_BYTES} bytes a row to store once, so the output has format 1")


PLAIN = Storage()
