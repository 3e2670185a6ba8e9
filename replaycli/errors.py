"""The errors that replaycli raises on purpose. Each message names the cause and, where there is one, the way out."""

import os
import re


class ReplayError(Exception):
    """The base of every error that replaycli raises on purpose."""


class UsageError(ReplayError, ValueError):
    """An argument is wrong whatever the data holds. The command line exits with 2 for these, and 1 for the rest."""


class ExpressionError(UsageError):
    """An expression can't be parsed, or does not fit the fields that it is given."""

    problem: str = ""
    """What is wrong, in one line: the message without the expression and the list of fields."""


class InputError(ReplayError):
    """An input is missing, damaged, or does not hold what was asked for."""


class FormatError(InputError):
    """A file is not a well-formed replaycli file of a version that this release reads."""


class LayoutError(InputError):
    """A file was read, but the evidence does not show which of its values are which fields."""


class OutputError(ReplayError):
    """An output can't be written. Whatever was at its path is unchanged."""


class ClusterError(ReplayError):
    """Dask is missing, or its cluster can't be reached or can't do the work."""


class SamplingError(ReplayError):
    """A sampler can't draw what was asked for."""


class RowIndexError(ReplayError, IndexError):
    """A row or an episode that the buffer does not have."""


class StrictError(ReplayError):
    """A warning, where warnings were asked to be failures."""


def cause_of(error: BaseException) -> str:
    """The operating system's words for a failure, without the rest of HDF5's long message."""
    quoted = re.search(r"errno = (\d+)", str(error))
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    words = os.strerror(number) if number else str(error)
    return words[:1].lower() + words[1:]
