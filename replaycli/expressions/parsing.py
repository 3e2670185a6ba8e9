"""From an expression's text to a syntax tree, and from the tree's nodes back to their places in the text."""

import ast
import re
import warnings
from collections.abc import Mapping

from replaycli.expressions.errors import SpanError
from replaycli.expressions.names import expand, is_group
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Field, keys_of

MAX_DEPTH = 100
"""Operations inside one another. Checking and evaluation recurse this far."""

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]+`|\.?\w+|\#""")
_WORD = re.compile(r"\w*")
_TOO_DEEP = f"the expression nests more than {MAX_DEPTH} operations"
_SYNTAX_HINTS = {
    r"(?<![=!<>])=(?!=)": "to compare, write ==",
    r"&&": "write 'and' for &&",
    r"\|\|": "write 'or' for ||",
    r"!(?!=)": "write 'not' for !",
}


class SyntaxTree:
    """One parsed expression. `root` is its syntax tree, in which `infos/qpos` is a single name."""

    def __init__(self, text: str, fields: Mapping[str, Field]) -> None:
        if len(text) > current_limits().expression_length:
            raise SpanError(f"the expression has {len(text):,} characters; {how_to_raise('expression_length')}")
        if not text.strip():
            raise SpanError("the expression is empty")
        for place, char in enumerate(text):
            if not char.isprintable() and not char.isspace():
                raise SpanError(f"the character {char!r} can't be part of an expression", (place, place + 1))
        self._text = text
        self._indent = len(text) - len(text.lstrip())
        code = re.sub(r"\s", " ", _mask_paths(text, fields)).strip()
        self._code = code.encode()
        self.root = self._parse(code)
        level: list[ast.AST] = [self.root]
        for _ in range(MAX_DEPTH + 1):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise SpanError(_TOO_DEEP)

    def span(self, node: ast.expr) -> tuple[int, int]:
        """Where a node lies in the text, in characters; the tree itself counts UTF-8 bytes."""
        start, end = (len(self._code[:offset].decode()) for offset in (node.col_offset, node.end_col_offset))
        return self._indent + start, self._indent + end

    def text_of(self, node: ast.expr) -> str:
        start, end = self.span(node)
        return self._text[start:end]

    def _parse(self, code: str) -> ast.expr:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(code, mode="eval").body
        except (RecursionError, MemoryError):
            raise SpanError(_TOO_DEEP) from None
        except (SyntaxError, ValueError) as error:
            place = self._indent + min((getattr(error, "offset", 0) or len(code) + 1) - 1, len(code))
            hints = [hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, code)]
            problem = f"invalid syntax; {hints[0]}" if hints else error.args[0]
            raise SpanError(problem, (max(place, 0), place + 1)) from None


def _mask_paths(text: str, fields: Mapping[str, Field]) -> str:
    """Overwrite each `group/key` and each name in backticks with a plain name of the same length.

    Left to Python's grammar, `2 * infos/qpos` would be `(2 * infos) / qpos`.
    """
    position = 0
    while match := _TOKEN.search(text, position):
        start, position = match.span()
        if match[0] == "#":
            raise SpanError("an expression can't hold a comment", match.span())
        if match[0][0] != "`":
            position = _end_of_path(text, expand(match[0], fields), position, fields)
        if match[0][0] == "`" or position > match.end():
            text = text[:start] + "_" * (position - start) + text[position:]
    return text


def _end_of_path(text: str, path: str, end: int, fields: Mapping[str, Field]) -> int:
    """Follow slashes for as long as `path`, which stops at `end`, is a group. After a field, a slash divides."""
    while text.startswith("/", end) and is_group(path, fields):
        rest = text[end + 1 :]
        # A known key may hold any character, as TimeLimit.truncated does. An unknown one is reported later.
        known = [key for key in keys_of(path, fields) if rest.startswith(key)]
        key = max([*known, *_WORD.findall(rest)[:1]], key=len)
        if not key:
            break
        path, end = f"{path}/{key}", end + 1 + len(key)
    return end
