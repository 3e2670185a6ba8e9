"""The expression language of `--where`, `--x`, `set` and partition rules: written for one row, run on whole blocks."""

from replaycli.expressions.expression import Expression
from replaycli.expressions.names import parse_assignment, resolve_name

__all__ = ["Expression", "parse_assignment", "resolve_name"]
