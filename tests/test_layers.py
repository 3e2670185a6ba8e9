"""Imports go one way, and the heavy ones wait until they are needed."""

import ast
import graphlib
import pkgutil
import re
import subprocess
import sys
from functools import cache

import pytest

from replaycli.cli.app import COMMANDS
from tests.support import ROOT

# From the bottom up. A part may import from the layers below it, and from its own.
LAYERS = [
    {"errors", "version", "public", "old_pickles", "interrupts", "reporting", "limiting", "display", "optional"},
    {
        "schema",
        "labels",
        "card",
        "card_text",
        "parts",
        "padding",
        "images",
        "spaces",
        "spreadsheets",
        "dtypes",
        "arguments",
        "seeds",
        "moments",
        "quantiles",
        "episodes",
        "expressions",
        "parallel",
    },
    {"store"},
    {"sources", "sampling", "stats"},
    {"sinks", "inputs", "torch", "gym", "sb3"},
    {"edits", "plots"},
    {"validation", "operations", "reports"},
    {"__init__"},
    {"cli", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
PACKAGE = ROOT / "replaycli"


@cache
def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imports_of(path):
    """The dotted name of all that a file imports, inside functions too."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(tree_of(path)):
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


def dotted(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def module_named(name):
    """`replaycli.store.buffer` for `replaycli.store.buffer.Buffer`, and None outside the package."""
    return name if name in MODULES else module_named(name.rpartition(".")[0]) if name else None


def foreign_private_names(tree):
    """Each `other._name` that no class of this module defines. A subclass may use what it inherits, through `self`."""
    nodes, own = list(ast.walk(tree)), ("self", "cls", "super()")
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr)]
    defined = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in own}
    for member in (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body):
        targets = getattr(member, "targets", [getattr(member, "target", member)])
        defined |= {getattr(target, "id", getattr(target, "name", None)) for target in targets}
    defined |= {"_replace", "_asdict", "_make", "_fields", "_exit"}  # Public, in namedtuples and `os`.
    return [ast.unparse(node) for node in attributes if node.attr not in defined and ast.unparse(node.value) not in own]


FILES = sorted(PACKAGE.rglob("*.py"))
MODULES = set(map(dotted, FILES))


@cache
def all_imports():
    return [(path, name) for path in FILES for name in imports_of(path)]


def offenders(rule):
    return [f"{path.relative_to(ROOT)} imports {name}" for path, name in all_imports() if rule(part_of(path), name)]


def test_every_part_has_a_layer():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} <= set(LEVELS)


def test_nothing_imports_from_above():
    assert offenders(lambda part, name: LEVELS.get(part_named(name), 0) > LEVELS[part]) == []


@pytest.mark.parametrize("unit", [part_named, module_named], ids=["parts", "modules"])
def test_no_import_goes_in_a_circle(unit):
    """Imports inside functions, and those for type checkers, count too."""
    needs = {}
    for path, name in all_imports():
        own = unit(dotted(path))
        needs.setdefault(own, set()).update({unit(name)} - {own, None})
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index(unit("replaycli.store.buffer")) < order.index(unit("replaycli.cli.app"))


def test_only_the_command_line_uses_typer_and_rich():
    assert offenders(lambda part, name: part != "cli" and name.partition(".")[0] in ("typer", "click", "rich")) == []


def test_no_module_imports_a_private_name_of_another():
    assert offenders(lambda part, name: part_named(name) and re.search(r"\._[a-zA-Z]", name)) == []


def test_no_module_reaches_into_another_s_objects():
    assert foreign_private_names(ast.parse("class A:\n def f(self, b): self._x = b._x + b._y")) == ["b._y"]
    assert [f"{dotted(path)}: {name}" for path in FILES for name in foreign_private_names(tree_of(path))] == []


def test_only_the_store_writes_format_1():
    writers = ("replaycli.store.writer.write_file", "replaycli.store.metadata.write_metadata")
    assert all(map(pkgutil.resolve_name, writers))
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
