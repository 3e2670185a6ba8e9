"""The expression language of `--where`, `--x`, `set` and partition rules: written for one row, run on whole blocks."""

from replaycli.expressions.expression import Expression
from replaycli.expressions.names import parse_assignment, resolve_name
from replaycli.expressions.source import MAX_LENGTH

__all__ = ["MAX_LENGTH", "Expression", "parse_assignment", "resolve_name"]
