"""Checks an input against its stored checksums as it is read, so that a copy does not vouch for damaged rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import Reporter, listed, with_progress
from replaycli.schema import Block
from replaycli.store.buffer import Buffer, block_rows, compute_checksum
from replaycli.store.checksums import FieldChecksum
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.metadata import Metadata, amend_last_step
from replaycli.store.sharding.buffer import ShardedBuffer
from replaycli.store.sharding.tasks import shard_ranges


@dataclass
class Verifier:
    """Reads blocks, and remembers what did not match. It checks each file once, and can be pickled."""

    mismatches: dict[Path, list[str]] = field(default_factory=dict)
    """The fields that did not match, for each file that has been read to its end."""
    _warned: set[Path] = field(default_factory=set)

    def blocks(self, buffer: Buffer, names: Iterable[str] | None = None) -> Iterator[Block]:
        """All rows of these fields, as `Buffer.blocks` gives them."""
        wanted = list(buffer.fields if names is None else names)
        size = block_rows(buffer.fields[name] for name in wanted)
        return (block for _, block in self.read(buffer, range(len(buffer)), size, wanted, wanted))

    def read(
        self,
        buffer: Buffer,
        rows: range,
        size: int,
        names: list[str],
        checked: list[str],
        needs: Callable[[int, int], bool] = lambda start, stop: True,
    ) -> Iterator[tuple[int, Block]]:
        """Each block of `names` that is needed, with its first row. `rows` covers whole files.

        A checksum spans its file, so the `checked` fields of a file are read in full if any block of it is needed.
        """
        for number, own in enumerate(shard_ranges(buffer)):
            spans = [(start, min(start + size, own.stop)) for start in own[::size]] if own.start in rows else []
            if not any(needs(*span) for span in spans):
                continue
            file = buffer.open_shard(number) if isinstance(buffer, ShardedBuffer) else buffer
            stored = file.metadata.checksums if isinstance(file, FileBuffer) else {}
            unseen = file.path not in self.mismatches
            sums = {name: FieldChecksum() for name in checked if unseen and name in stored and name in file.fields}
            for span in spans:
                raise_if_interrupted()
                needed = needs(*span)
                block = buffer.read(*span, fields=names if needed else sums)
                for name, checksum in sums.items():
                    checksum.add(block[name])
                if needed:
                    yield span[0], block
            if unseen:
                # A dataset of several files shifts their ids, so a sum that differs is taken again from the file.
                differing = [name for name, checksum in sums.items() if str(checksum) != stored[name]]
                changed = [name for name in differing if compute_checksum(file, name) != stored[name]]
                self.mismatches[file.path] = changed + [name for name in stored if name not in file.fields]

    def final_metadata(self, metadata: Metadata, reporter: Reporter) -> Metadata:
        """Warn of what has not matched since the last call, and give the metadata with all of it on record."""
        fresh = [
            f"{listed(names)} in {path}"
            for path, names in self.mismatches.items()
            if names and path not in self._warned
        ]
        self._warned.update(self.mismatches)
        if fresh:
            reporter.warn(
                f"the stored checksum does not match {listed(fresh)}: that is damage, or a change by another program; "
                "an output takes the values as they are, right or wrong"
            )
        return with_mismatches(metadata, self.mismatches)


def verify_fields(buffer: Buffer, names: Iterable[str], metadata: Metadata, reporter: Reporter) -> Metadata:
    """`Verifier.final_metadata` after a pass over these fields, for a writer that needs its history first."""
    verifier = Verifier()
    for _ in with_progress(verifier.blocks(buffer, names), reporter, "checksums", len(buffer)):
        pass
    return verifier.final_metadata(metadata, reporter)


def with_mismatches(metadata: Metadata, mismatches: Mapping[Path, Sequence[str]]) -> Metadata:
    """The metadata, whose last step records the fields of each input file that did not match their checksums."""
    record = [{"name": path.name, "fields": list(names)} for path, names in mismatches.items() if names]
    return amend_last_step(metadata, mismatches=record) if record else metadata
