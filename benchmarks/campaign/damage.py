"""Faults in an input: a file is cut short, or has a changed byte or a stretch of zeros.

In a dataset's folder, a file may also be lost, or its JSON may misstate a number.
"""

import faulthandler
import fnmatch
import re
import resource
import shlex
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import replaycli
from benchmarks.campaign.children import in_child, litter_in
from benchmarks.campaign.samples import copy
from benchmarks.campaign.stage import contents, files_in, run_in
from replaycli.sources.reader import UNFORESEEN

FAULTS = ("cut", "flipped", "zeroed", "lost", "misstated")
OUTCOMES = ("refused", "same rows", "warned", "unnoticed", "stuck in HDF5")
NO_CAUSES = ("fault in replaycli", UNFORESEEN, "not enough memory")
MOST_SECONDS = 10
MOST_BYTES = 500 << 20
# Threads reserve far more addresses than they use.
MOST_ADDRESSES = 4 << 30
ZEROED_BYTES = 64
# One of these also gets each damaged file of ours.
READERS = [
    "inspect {} --head 3",
    "validate {}",
    "diff {0} {0}",
    "sample {} --batch-size 64 -o batch.npz --force",
    "report {} --episodes 0 -o page.html",
]
# Headers and indexes lie at a file's ends.
END_BYTES = 256
NUMBER = re.compile(rb'(?<=[\s:\["])\d+(?=[\s,\]}"])')
ODD_NUMBERS = [b"0", b"-1", b"2.5", b"NaN", b"null", b"1e999", b"100000", b"2000000000", b"9" * 13, b"9" * 30]


class Rows(NamedTuple):
    count: int
    checksum: str


class Target:
    """One sample, which is damaged afresh for each trial."""

    def __init__(self, sample, inputs, folder):
        self.sample, self.folder, self._temporary = sample, folder / "work", folder / "tmp"
        self._stack = folder / "stack"
        self._words = ["convert", *shlex.split(sample.words), "-o", "out.h5"]
        self._inputs = [inputs / word for word in self._words if (inputs / word).exists()]
        self._lay_out()
        # In this process, so that the children find everything imported.
        status, self._message, self._rows = self._convert()
        assert status == 0, self._message
        self._readers = READERS if sample.name.endswith(".h5") else []
        for reader in self._readers:
            self._read(reader)
        path = inputs / sample.name
        self.faults = FAULTS[:3] if path.is_file() else FAULTS if _descriptions_in(path) else FAULTS[:4]

    def trial(self, fault, rng):
        """Gives one of `OUTCOMES`."""
        self._lay_out()
        files = (_descriptions_in if fault == "misstated" else files_in)(self.folder / self.sample.name)
        file = files[rng.integers(len(files))]
        done = f"{file.relative_to(self.folder)} {fault} at {_damage(file, fault, rng)}"
        try:
            outcome, rows = self._outcome(rng.permutation(self._readers)[:1])
            assert outcome != "unnoticed" or self._can_hide(file, fault, rows), "other rows were read, without a word"
        except AssertionError as harm:
            raise AssertionError(f"{done}: {harm}") from None
        return outcome

    def _can_hide(self, file, fault, rows):
        """Whether the format has nothing by which to notice the fault."""
        if fault in ("flipped", "zeroed"):
            return not fnmatch.fnmatch(file.name, self.sample.checked)
        # A description may be optional, but the number of rows must not depend on it.
        is_whole = fault != "cut" and rows.count == self._rows.count
        return is_whole or fnmatch.fnmatch(file.name, self.sample.open_ended)

    def _outcome(self, readers):
        before = contents(self.folder)
        ended = in_child(lambda: self._convert_capped(readers))
        if not ended:
            innermost = [line for line in self._stack.read_text().splitlines() if "File" in line][:1]
            assert "h5py" in str(innermost), f"it ran out of time: {innermost}"
            return "stuck in HDF5", None
        status, message, rows = ended
        assert not _is_vague(message), message[-300:]
        assert not litter_in(self._temporary), "a temporary file was left behind"
        after = contents(self.folder)
        assert bool(after.pop("out.h5", None)) == (status == 0), f"the status is {status}, but the output belies it"
        assert after == before, "an input was changed"
        if status:
            assert any(path.name in message for path in self._inputs), f"the file is not named: {message}"
            return "refused", rows
        if rows == self._rows:
            return "same rows", rows
        return "warned" if _warnings(message) - _warnings(self._message) else "unnoticed", rows

    def _convert_capped(self, readers):
        addresses, held = (int(n) * resource.getpagesize() for n in Path("/proc/self/statm").read_text().split()[:2])
        resource.setrlimit(resource.RLIMIT_AS, [addresses + MOST_ADDRESSES] * 2)
        resource.setrlimit(resource.RLIMIT_CPU, [MOST_SECONDS, MOST_SECONDS + 1])
        with self._stack.open("w") as stack:
            faulthandler.register(signal.SIGXCPU, stack)
            ended = self._convert()
            if vague := next(filter(_is_vague, map(self._read, readers)), None):
                return 1, vague, None
        taken = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - held
        return ended if taken < MOST_BYTES else (1, f"not enough memory: it took {taken:,} bytes", None)

    def _convert(self):
        """The exit status, standard error, and the rows that were written."""
        status, message = run_in(self.folder, self._temporary, self._words)
        if status:
            return status, message, None
        with replaycli.open(self.folder / "out.h5") as buffer:
            return status, message, Rows(len(buffer), buffer.checksum)

    def _read(self, reader):
        words = [word.format(self.folder / self.sample.name) for word in reader.split()]
        return f"{words[0]}: {run_in(self._temporary, self._temporary, words)[1]}"

    def _lay_out(self):
        for folder in (self.folder, self._temporary):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        for path in self._inputs:
            copy(path, self.folder / path.name)


def _descriptions_in(folder):
    return [file for file in files_in(folder) if (data := file.read_bytes())[:1] == b"{" and NUMBER.search(data)]


def _damage(file, fault, rng):
    """Gives the place of the first byte that is touched."""
    data = bytearray(file.read_bytes())
    from_end = rng.integers(min(END_BYTES, len(data)))
    place = int(rng.choice([rng.integers(len(data)), from_end, len(data) - 1 - from_end], p=[0.6, 0.2, 0.2]))
    file.unlink()
    if fault == "cut":
        del data[place:]
    elif fault == "flipped":
        data[place] ^= rng.choice([1 << rng.integers(8), rng.integers(1, 256)])
    elif fault == "misstated":
        numbers = list(NUMBER.finditer(data))
        place, end = numbers[rng.integers(len(numbers))].span()
        data[place:end] = ODD_NUMBERS[rng.integers(len(ODD_NUMBERS))]
    else:
        data[place : place + ZEROED_BYTES] = bytes(min(ZEROED_BYTES, len(data) - place))
    if fault != "lost":
        file.write_bytes(data)
    return place


def _is_vague(message):
    return any(words in " ".join(message.split()) for words in NO_CAUSES)


def _warnings(message):
    return {line for line in message.splitlines() if line.startswith("warning:")}
