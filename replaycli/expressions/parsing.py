"""From an expression's text to a syntax tree, and from the tree's nodes back to their places in the text."""

import ast
import keyword
import re
import warnings
from collections.abc import Iterator, Mapping

from replaycli.expressions.errors import SpanError
from replaycli.expressions.names import expand, is_group, spelled
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Field, keys_of, members

MAX_DEPTH = 100
"""Operations inside one another. Checking and evaluation recurse this far."""

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(_QUOTED + r"|`[^`]+`|\.?\w+|\#")
_QUOTED_OR_SPACE = re.compile(rf"({_QUOTED})|\s")
# Python's own words that mean nothing here, and so are free for a column such as `yield` or `class`.
_FREE_KEYWORDS = set(keyword.kwlist) - {"and", "or", "not", "if", "else", "in", "is", "True", "False", "None"}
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
        one_line = re.sub(r"[\r\n]", " ", _mask_paths(text, fields))
        code = _QUOTED_OR_SPACE.sub(lambda match: match[1] or " ", one_line).strip()
        self._code = code.encode()
        self.root = self._parse(code, fields)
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

    def attribute_of(self, node: ast.Attribute) -> str:
        """The name after the dot as it was typed, since the tree's may be masked, and has `µ` as another letter."""
        return self._text[self.span(node.value)[1] : self.span(node)[1]].partition(".")[2].strip().strip("`")

    def _parse(self, code: str, fields: Mapping[str, Field]) -> ast.expr:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(code, mode="eval").body
        except (RecursionError, MemoryError):
            raise SpanError(_TOO_DEEP) from None
        except (SyntaxError, ValueError) as error:
            place = self._indent + min((getattr(error, "offset", 0) or len(code) + 1) - 1, len(code))
            bare = re.sub(_QUOTED, "''", code)
            hints = [hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, bare)]
            hints += _spelling_hints(bare, fields)
            problem = f"invalid syntax; {hints[0]}" if hints else error.args[0]
            raise SpanError(problem, (max(place, 0), place + 1)) from None


def _spelling_hints(code: str, fields: Mapping[str, Field]) -> Iterator[str]:
    """How to write each dimension or label in `code` that is more than a word."""
    for field in fields.values():
        for one in field.names or ():
            if f".{one}" in code and spelled(one) != one:
                yield f"write [{one!r}] for .{one}"
        for label in field.labels or ():
            if " " in label.strip() and label in code:
                yield f"put {label!r} in quotes"


def _mask_paths(text: str, fields: Mapping[str, Field]) -> str:
    """Overwrite each `group/key`, name in backticks and name such as `class` with a plain name of the same length.

    Left to Python's grammar, `2 * infos/qpos` would be `(2 * infos) / qpos`.
    """
    position = 0
    while match := _TOKEN.search(text, position):
        position = match.end()
        if match[0] == "#":
            raise SpanError("an expression can't hold a comment", match.span())
        if match[0][0] != "`":
            position = _end_of_path(text, expand(match[0], fields), position, fields)
        word = match[0].removeprefix(".")
        is_name = word in _FREE_KEYWORDS and (word != match[0] or bool(members(word, fields)))
        if match[0][0] == "`" or position > match.end() or is_name:
            start = match.end() - len(word)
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
