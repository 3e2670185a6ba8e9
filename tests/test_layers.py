"""Imports go one way, and the heavy ones wait until they are needed."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from replaycli.cli.app import COMMANDS
from tests.support import ROOT

# From the bottom up. A part may import from the layers below it, and from its own.
LAYERS = [
    {
        "errors",
        "schema",
        "expressions",
        "episodes",
        "moments",
        "seeds",
        "reporting",
        "interrupts",
        "limiting",
        "version",
        "flags",
    },
    {"episode_table", "sharing"},
    {"store", "sources", "sinks", "transforms"},
    {"sampling", "stats"},
    {"operations", "plots", "torch"},
    {"__init__"},
    {"cli", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
PACKAGE = ROOT / "replaycli"


def imports_of(path):
    """The dotted name of all that a file imports, inside functions too."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


def part_named(name):
    """`store` for `replaycli.store.buffer`, `__init__` for a public name, and None outside the package."""
    top, _, rest = name.partition(".")
    part = rest.partition(".")[0]
    return None if top != "replaycli" else part if part in LEVELS else "__init__"


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


IMPORTS = [(path, name) for path in sorted(PACKAGE.rglob("*.py")) for name in imports_of(path)]


def offenders(rule):
    return [f"{path.relative_to(ROOT)} imports {name}" for path, name in IMPORTS if rule(part_of(path), name)]


def test_every_part_has_a_layer():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} <= set(LEVELS)


def test_nothing_imports_from_above():
    assert offenders(lambda part, name: LEVELS.get(part_named(name), 0) > LEVELS[part]) == []


def test_no_parts_import_each_other_in_a_circle():
    needs = {}
    for path, name in IMPORTS:
        needs.setdefault(part_of(path), set()).update({part_named(name)} - {part_of(path), None})
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("store") < order.index("cli")


def test_only_the_command_line_uses_typer_and_rich():
    assert offenders(lambda part, name: part != "cli" and name.partition(".")[0] in ("typer", "click", "rich")) == []


def test_no_module_imports_a_private_name_of_another():
    assert offenders(lambda part, name: part_named(name) and re.search(r"\._[a-zA-Z]", name)) == []


def test_only_the_store_writes_format_1():
    writers = ("replaycli.store.writer.Writer", "replaycli.store.metadata.write_metadata")
    assert offenders(lambda part, name: part != "store" and name in writers) == []


@pytest.mark.parametrize("library", ["pandas", "matplotlib", "numpy", "h5py"])
def test_help_does_not_import(library, modules_after_help):
    assert "typer" in modules_after_help
    assert library not in modules_after_help


@pytest.fixture(scope="module")
def modules_after_help():
    code = f"""
import sys
from replaycli.cli.app import app
for command in [[], *([name] for name in {list(COMMANDS)})]:
    assert app([*command, "--help"], standalone_mode=False) == 0
print(*sys.modules, file=sys.stderr)
"""
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stderr.split()
