"""A layout as a short text that people can edit: one `key = value` a line, and then one line for each column."""

import codecs
import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from replaycli.errors import InputError, UsageError
from replaycli.sources.datasets import DATASETS
from replaycli.sources.layout import ALL, NESTINGS, NONBLANK, NONE, ORDERS, UNKNOWN, Axes, Layout
from replaycli.sources.libraries import LIBRARIES
from replaycli.sources.names import CONSTRAINT, DROPPED, SYNONYMS
from replaycli.sources.targets import QUOTED
from replaycli.sources.user_map import WORDS, role_named

AUTO, KEEP, SECTION = "auto", "keep", "[columns]"
_ROLES = (KEEP, *SYNONYMS, CONSTRAINT, DROPPED)
MOST_BYTES = 1 << 20
SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
# Text in double quotes, or anything up to a comment.
_LINE = re.compile(rf'({QUOTED}\s*|[^=#"]+)=((?:{QUOTED}|[^#"])*)(?:#.*)?')


def _name(text: str) -> str:
    return json.loads(text) if re.fullmatch(QUOTED, text) else "" if text.lower() == NONE else text


def _counter(*words: str) -> Callable[[str], str]:
    return lambda text: text.lower() if text.lower() in words else _name(text) or _one_of(*words)(text)


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"write one of {', '.join(words)}")
        return text.lower()

    return parse


def _yes(text: str) -> bool:
    return _one_of("yes", "no", "true", "false")(text) in ("yes", "true")


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text[:19]) < 2**31):
        raise ValueError("write a whole number from 1 up")
    return int(text)


def _encoding(text: str) -> str:
    try:
        "a".encode(name := _name(text))
    except LookupError:
        raise ValueError("write the name of an encoding, such as utf-8 or cp1251") from None
    return name


def _separator(text: str) -> str:
    if len(character := SEPARATOR_WORDS.get(text.lower()) or _name(text)) != 1:
        raise ValueError("write one character, tab or space")
    return character


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (_name(name.strip()) for name in re.findall(rf"\s*{QUOTED}|[^,]+", text))))


def _axes(text: str) -> Axes:
    axes = tuple(re.findall(r"[^\s,]+", text.lower()))
    if not axes or Layout(axes=axes).nesting not in NESTINGS:
        ways = "; ".join(", ".join(nesting) for nesting in NESTINGS)
        raise ValueError(f"write one of: {ways}. environments may stand for episodes, or come last")
    return axes


def _offsets(text: str) -> tuple[tuple[str, int], ...]:
    entries = re.findall(rf'(?:{QUOTED}|[^,"])+', text) if _name(text) else []
    pairs = [entry.strip().rsplit(maxsplit=1) for entry in entries]
    is_whole = not _name(text) or ",".join(entries) == text.removesuffix(",")
    if not is_whole or not all(len(pair) == 2 and re.fullmatch(r"[-+]?\d{1,6}", pair[1]) for pair in pairs):
        raise ValueError("write none, or columns with a number each, as in: reward +1, done +1")
    return tuple((_name(label), int(offset)) for label, offset in pairs)


# For each key: its parser, whether it is written even at its default, and the comment that explains it.
KEYS: dict[str, tuple[Callable[[str], Any], bool, str]] = {
    "encoding": (_encoding, False, "a text file's encoding, such as utf-8 or cp1251"),
    "separator": (_separator, False, "what stands between cells: one character, tab or space"),
    "header": (_count, False, "the line that names the columns, counting from 1"),
    "decimal": (_one_of("point", "comma"), False, "what stands before a number's fraction: point or comma"),
    "dates": (_one_of("day-first", "month-first"), False, "how to read 01/02/2024: day-first or month-first"),
    "text": (_names, False, "the columns to keep as text, whatever they look like"),
    "time_axis": (_one_of("first", "last"), False, "which axis of a MATLAB matrix runs over time: first or last"),
    "blank_chunks": (_yes, False, "whether the chunks that a zarr store lacks hold only the fill value"),
    "select": (_name, True, "the path to the steps in the file, or none for all of it"),
    "library": (lambda text: _name(_one_of(NONE, *LIBRARIES, *DATASETS)(text)), False, "whose format this is"),
    "axes": (_axes, True, "what each level runs over, outermost first: episodes, environments, time, fields"),
    "agents": (_name, False, "what holds several: values, file, episodes, time, fields, turns, or a column of names"),
    "inside": (_name, False, "the member of each episode, or of each agent, that holds its steps"),
    "partition": (_name, False, "a second list beside the rows, of those that are kept apart"),
    "parts": (_yes, False, "whether the files or batches are parts of one table, rather than episodes"),
    "grouped": (_yes, False, "whether the rows with one episode id belong together, wherever they stand"),
    "step": (_name, False, "the column of numbers or times that orders each episode's rows"),
    "written": (_counter(ALL, NONBLANK), True, "how many rows hold data: all, nonblank, N or a counter"),
    "lengths": (_name, False, "what gives each episode's length: a column, COLUMN - 1, or nonblank"),
    "cursor": (_counter(NONE, UNKNOWN), True, "a ring's oldest row: none, N, a counter, or COUNTER + 1"),
    "environments": (_count, True, "how many take turns, row by row"),
    "final_rows": (_yes, False, "whether each episode's last row holds only its final state"),
    "last_steps": (_one_of("final", "rows", "blank"), False, "RLDS's are final observations, rows, or final if blank"),
    "offsets": (_offsets, True, "values that are stored rows late, as in: reward +1, done +1"),
    "ragged": (_yes, False, "whether to pad states and actions even if few rows differ in length"),
    "unscale_actions": (_yes, False, "whether to map actions from [-1, 1] back to their space"),
    "bandit": (_yes, False, "whether each row is a whole episode"),
    "order": (_one_of(*ORDERS), True, "chained (a break is a reset), gapped, shuffled, or assumed (up to each flag)"),
    "time_limit": (lambda text: _count(text) if _name(text) else 0, True, "an end after this many steps is a timeout"),
    "ends": (_one_of("timeout", "terminal"), True, "what an end without a flag is: timeout or terminal"),
}


def value_text(layout: Layout, key: str) -> str:
    """One field of a layout as a layout file or --pin spells it."""
    value = getattr(layout, key)
    if key == "offsets":
        return ", ".join(f"{_quoted(label)} {offset:+}" for label, offset in value) or NONE
    if isinstance(value, bool | tuple):
        return ", ".join(map(_quoted, value)) if isinstance(value, tuple) else "yes" if value else "no"
    is_none = not value or (key == "cursor" and value == NONE)
    return NONE if is_none else _quoted(str(value))


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"\w([\w./:+\[\] -]*[\w\]])?", text) and text.lower() not in (NONE, AUTO)
    return text if is_plain else json.dumps(text)


def layout_text(layout: Layout, title: str, columns: Mapping[str, str], guesses: Iterable[str] = ()) -> str:
    """A layout file's text. `columns` has a comment for each label, and `guesses` the keys to mark as guessed.

    Columns without a role in the layout are kept under their own names.
    """
    default, roles = Layout(), dict(layout.columns)
    keys = [key for key, (_, shown, _) in KEYS.items() if shown or getattr(layout, key) != getattr(default, key)]
    lines = [(f"{key} = {value_text(layout, key)}", "guess; " * (key in guesses) + KEYS[key][2]) for key in keys]
    words = "obs, action, reward, next_obs, done (1 ends), mask (0 ends), timeout, cost, keep, or -"
    lines += [("", ""), (SECTION, words)]
    for label, comment in columns.items():
        role = roles.get(label, KEEP)
        word = WORDS.get(role) or (role if role in _ROLES else f"{KEEP} as {role}")
        lines.append((f"{_quoted(label)} = {word}", " ".join(comment.split())))
    width = min(max(len(line) for line, _ in lines), 40)
    usage = f"For replaycli convert --layout. A value of {AUTO} is detected in each file."
    body = "\n".join(f"{line:{width}}  # {comment}" if comment else line for line, comment in lines)
    return f"# {' '.join(title.split())}\n# {usage}\n\n{body}\n"


def read_layout(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields that a layout file pins, and the line of each. A field that it leaves out has its default."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"can't read the layout {path}: {error.strerror}") from error
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file; --layout takes one that --save-layout wrote")
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} has over {MOST_BYTES:,} bytes, which is too long for a layout")
    pins = {field.name: field.default for field in fields(Layout)}
    lines: dict[str, str] = {}
    columns: dict[str, str] | None = None
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.removesuffix("\x1a")), 1):
        where, content = f"{path}, line {number}", line.partition("#")[0].strip()
        if content.lower() == SECTION:
            columns = columns or {}
        elif content:
            key, value = _setting(line, where) if columns is None else _column(line, where, columns)
            if key in lines:
                raise UsageError(f"{where}: {key} is set twice")
            lines[key] = where
            pins |= {key: value} if columns is None else {}
    pins["columns"] = tuple((label, role) for label, role in (columns or {}).items() if role != KEEP)
    if absent := [role for role in ("observations", "actions") if role not in (columns or {}).values()]:
        raise UsageError(f"{where}: the layout ends, but no line under {SECTION} says {WORDS[absent[0]]}")
    return {key: value for key, value in pins.items() if value is not None}, lines


def read_pin(text: str) -> tuple[str, Any]:
    """One line of a layout, from the command line. The value is None for `auto`."""
    return _setting(text, f"--pin {text}")


def _split(line: str, where: str) -> tuple[str, str]:
    if not (match := _LINE.fullmatch(line.strip())) or not match[2].strip():
        raise UsageError(f"{where}: expected KEY = VALUE, not {line.strip()[:60]!r}")
    return match[1].strip(), match[2].strip()


def _setting(line: str, where: str) -> tuple[str, Any]:
    name, text = _split(line, where)
    if (key := re.sub(r"[ -]", "_", name.lower())) not in KEYS:
        hint = "".join(f" did you mean {close}?" for close in difflib.get_close_matches(key, KEYS, 1))
        raise UsageError(f"{where}: there is no key {name};{hint or f' columns go under {SECTION}'}")
    try:
        return key, None if text.lower() == AUTO else KEYS[key][0](text)
    except ValueError as error:
        raise UsageError(f"{where}: {key} can't be {text!r}; {error}") from None


def _column(line: str, where: str, columns: dict[str, str]) -> tuple[str, str]:
    name, word = _split(line, where)
    renamed = re.fullmatch(rf"{KEEP}\s+as\s+(.+)", word, re.IGNORECASE)
    try:
        label = json.loads(name) if name[0] == '"' else name
        role = KEEP if word.lower() == KEEP else role_named(renamed[1] if renamed else word)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    if not (renamed or role in _ROLES):
        raise UsageError(f"{where}: {word} is no role; write one of {', '.join(WORDS.values())}, or {KEEP} as {word}")
    taken = {part for other in columns.values() for part in other.split("+")} - {KEEP, DROPPED}
    if taken & set(role.split("+")):
        raise UsageError(f"{where}: a second column is {word}")
    columns[label] = role
    return f"column {label}", role
