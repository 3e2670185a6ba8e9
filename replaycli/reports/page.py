"""Puts the page's HTML, style and scripts together with a report's data, as one file that may fetch nothing."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from replaycli.reports.packing import as_base64

MARK = b'<meta name="generator" content="replaycli report"'
_STYLE = re.compile(r'<link rel="stylesheet" href="([\w.]+)">')
_SCRIPT = re.compile(r'<script type="module" src="([\w.]+)"></script>')
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def write_page(path: Path, title: str, data: Iterable[tuple[str, bytes]]) -> None:
    """`data` is JSON, each under the id of its element. The page parses each only when it needs it."""
    start, main, end = _SCRIPT.split(page := _asset("page.html"))
    script, styles = "".join(_modules(main, set())), {name: _asset(name) for name in _STYLE.findall(page)}
    start = Template(start).substitute(title=escape(title), styles=_allowed(styles.values()), script=_allowed([script]))
    with path.open("wb") as file:
        file.write(_STYLE.sub(lambda link: f"<style>{styles[link[1]]}</style>", start).encode())
        for name, text in data:
            file.writelines([f'<script type="application/json" id="{name}">'.encode(), text, b"</script>\n"])
        file.write(f'<script type="module">{script}</script>{end}'.encode())


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK in file.read(1024)


def _modules(name: str, seen: set[str]) -> Iterator[str]:
    """A module after those that it imports. Inline modules can't import each other, so they become one."""
    if name not in seen:
        seen.add(name)
        source = _asset(name)
        for needed in _IMPORT.findall(source):
            yield from _modules(needed, seen)
        yield re.sub("^export ", "", _IMPORT.sub("", source), flags=re.MULTILINE)


def _asset(name: str) -> str:
    return files("replaycli.reports").joinpath("assets").joinpath(name).read_text("utf-8")


def _allowed(texts: Iterable[str]) -> str:
    """Their hashes, by which the page's policy lets only them apply."""
    return " ".join(f"'sha256-{as_base64(hashlib.sha256(text.encode()).digest())}'" for text in texts)
