"""Vectors, tensors and dicts as Python, numpy and torch print them. Nothing is evaluated."""

import json
import re
import warnings
from ast import literal_eval
from typing import Any

from replaycli.spreadsheets import MARK

MOST_DEPTH = 32
_WORDS = {"true": True, "false": False, "np.true_": True, "np.false_": False, "none": float("nan")}
_WRAPPER = re.compile(r"(?:(?:\w+\.)*(?:\w*array|tensor|matrix|list|(?:float|u?int|bool)_?\d*))?\(", re.IGNORECASE)
_KEYWORDS = re.compile(
    r",\s*(?:dtype|device|grad_fn|requires_grad|shape|weak_type)=(?:<[^<>]*>|\([^()]*\)|'[^']*'|[\w.]+)"
    r"|^<tf\.Tensor: shape=\([^()]*\), dtype=\w+, numpy=|(?<=[\d)])>$"
)
# What gymnasium's `reset` returns, where the whole of it was logged as the first state.
_RESET = re.compile(r"^\((.*), \{\}\)$", re.DOTALL)
_TOKEN = re.compile(r"[\[\]),]|[^\s\[\](),]*\(|[^\s\[\](),]+")
_FLAT = re.compile(r"\[[-+\d\s.e]*\]|(?:-?\d+\.\d+(?:e[-+]?\d+)?(?:(?: +|[,;] ?)(?=[-\d])|$)){2,}", re.ASCII)
_NOT_JSON = re.compile(r"[^-+\d\s.,e\[\]]")
_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_STRUCTURE = re.compile(rf"{_STRING}|[\[\](){{}},]")
_ENTRY = re.compile(rf"\s*({_STRING}|-?\d+)\s*:(.*)", re.DOTALL)


class ShortenedError(ValueError):
    """An array was printed with `...` in place of some of its values."""


def printed_value(text: str) -> Any:
    """The number, flag or nested lists in `[1, 2]`, `(1, 2)`, `[1. 2.]`, `np.float32(0.5)`, `tensor([1.], ...)`."""
    if "," in text and text[0] == "[" and not _NOT_JSON.search(text) and text.count("[") < MOST_DEPTH:
        try:
            return json.loads(text)
        except ValueError:
            pass
    if "..." not in text and _FLAT.fullmatch(text):
        words = text.strip("[]").replace(",", " ").replace(";", " ").split()
        return list(map(float if "." in text or "e" in text else int, words))
    tokens = _TOKEN.findall(_KEYWORDS.sub("", _RESET.sub(r"\1", text)))[::-1]
    try:
        value = _value(tokens, 0)
    except IndexError:
        raise ValueError(text) from None
    if tokens:
        raise ValueError(text)
    return value


def _value(tokens: list[str], depth: int) -> Any:
    """Take one value from the end of the reversed tokens."""
    opening = tokens.pop()
    if opening != "[" and not _WRAPPER.fullmatch(opening):
        if opening == "..." and depth:
            raise ShortenedError
        if opening.lower() in _WORDS:
            return _WORDS[opening.lower()]
        return int(opening) if opening.lstrip("+-").isdigit() else float(opening.replace("_", "?"))
    items, commas = [], 0
    while depth < MOST_DEPTH and tokens[-1] not in "])":
        items.append(_value(tokens, depth + 1))
        if tokens[-1] == ",":
            commas += bool(tokens.pop())
    # With commas between only some items, they may be decimal commas.
    if tokens.pop() != ("]" if opening == "[" else ")") or 0 < commas < len(items) - 1:
        raise ValueError(opening)
    return items[0] if opening != "[" and len(items) == 1 and not commas else items


def printed_members(text: str, depth: int = 0) -> dict[str, str]:
    """The text of each value in a printed dict or JSON object, by its path. Strings come with `MARK` before them."""
    if not (text.startswith("{") and text.endswith("}") and depth < MOST_DEPTH):
        raise ValueError(text)
    members: dict[str, str] = {}
    for entry in _entries(text[1:-1]):
        if not (match := _ENTRY.fullmatch(entry)):
            raise ValueError(text)
        key, value = _unquoted(match[1]), match[2].strip()
        if value.startswith("{"):
            members |= {f"{key}/{path}": inner for path, inner in printed_members(value, depth + 1).items()}
        elif value not in ("None", "null"):
            members[key] = MARK + _unquoted(value) if re.fullmatch(_STRING, value) else value
    return members


def _entries(text: str) -> list[str]:
    """What stands between the commas that are outside all brackets and strings."""
    entries, start, depth = [], 0, 0
    for match in _STRUCTURE.finditer(text):
        depth += (match[0] in "[({") - (match[0] in "])}")
        if depth < 0:
            raise ValueError(text)
        if match[0] == "," and not depth:
            entries.append(text[start : match.start()])
            start = match.end()
    return [*entries, text[start:]] if text[start:].strip() else entries


def _unquoted(text: str) -> str:
    if text[0] not in "'\"" or "\\" not in text:
        return text[1:-1] if text[0] in "'\"" else text
    if text[0] == '"' and not re.search(r'\\[^"\\/bfnrtu]', text):
        return str(json.loads(text))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return str(literal_eval(text))
    except SyntaxError:
        raise ValueError(text) from None
