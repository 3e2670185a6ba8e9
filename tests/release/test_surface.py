"""Every name, parameter, command, flag and JSON key of each release is still there.

The records are tests/data/release_*/surface.json. A failure here is a fault in the package: never change a record.
"""

import dataclasses
import inspect
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pytest
import typer

import replaycli
from tests.release import stored, surface
from tests.support import make_rows, write_rows


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_nothing_of_a_release_is_lost():
    found = surface.describe_package()
    for release in stored.releases():
        lost = surface.losses(release.surface("surface.json"), found)
        assert not lost, "\n".join([f"programs written against {release.folder.name} would break:", *lost])


# The keywords that go through `**`.


def storage_of(path):
    with replaycli.open(path) as buffer:
        return buffer.compression, Path(path).is_dir()


@pytest.mark.parametrize("name", surface.EDITS)
def test_an_edit_takes_the_keywords_for_its_output(name):
    write_rows("packed.h5", make_rows(), compression="lzf")
    assert storage_of(surface.edit(name, "packed.h5", "out.h5").path) == ("lzf", False)
    with pytest.raises(replaycli.OutputError):
        surface.edit(name, "packed.h5", "out.h5")
    assert storage_of(surface.edit(name, "packed.h5", "out.h5", compression="gzip", force=True).path) == ("gzip", False)
    assert storage_of(surface.edit(name, "packed.h5", "cut", shard_size=99).path) == ("lzf", True)


def test_convert_many_takes_the_keywords_of_convert():
    def options_of(outcome):
        with replaycli.open(outcome.output) as buffer:
            return buffer.metadata.history[-1]["options"]

    def convert(folder, source="checkpoint.pkl", **options):
        return replaycli.convert_many([source], folder, **options)[0]

    surface.write_inputs()
    assert convert("out", dry_run=True).conversion.written is None
    plain = convert("out")
    assert (options_of(plain), storage_of(plain.output)) == ({}, ("none", False))
    assert isinstance(convert("out", **surface.MAPPED).error, replaycli.OutputError)
    forced = convert("out", **surface.MAPPED, compression="gzip", force=True)
    assert options_of(forced).items() >= surface.MAPPED.items()
    assert storage_of(forced.output) == ("gzip", False)
    assert storage_of(convert("cut", shard_size=99).output) == ("none", True)
    assert options_of(convert("out", surface.SCALED_SOURCE, unscale_actions=True)) == {"unscale_actions": True}


def test_open_takes_the_rules_of_a_live_buffer():
    with replaycli.create("run.h5", 50) as live:
        live.extend(**make_rows())
    with replaycli.open("run.h5", "a", **surface.LIVE_RULES) as live:
        assert live.metadata.history[-1]["options"] == surface.LIVE_RULES


@pytest.mark.parametrize("name", surface.LIMITS)
def test_limits_takes_each_limit(name):
    with replaycli.limits(**{name: 77}) as limits:
        assert getattr(limits, name) == 77


# The comparison itself.


def changes(describe, before, after):
    return surface.losses(describe(before), describe(after))


@pytest.mark.parametrize(
    ("after", "lost"),
    [
        (lambda a, b=1, *, c=2, d: 0, None),
        (lambda a, b=1, new=0, *, newer=0, d, c=2, **more: 0, None),
        (lambda a=0, b=1, c=2, d=0: 0, None),
        (lambda a, b=1, *, d: 0, "c is gone"),
        (lambda a, renamed=1, *, c=2, d: 0, "b is gone"),
        (lambda a, new=0, b=1, *, c=2, d: 0, "b had position 1, and has 2"),
        (lambda a, *, b=1, c=2, d: 0, "b had position 1, and has None"),
        (lambda a, /, b=1, *, c=2, d: 0, "a had keyword True, and has None"),
        (lambda a, b=1, *, c=3, d: 0, "c had default 2, and has 3"),
        (lambda a, b=1, *, c, d: 0, "c is now required"),
        (lambda a, b=1, *, c=2, d, new: 0, "new is now required"),
    ],
)
def test_changes_to_a_signature(after, lost):
    found = changes(lambda function: {"f": surface.parameters_of(function)}, lambda a, b=1, *, c=2, d: 0, after)
    assert f"f: {lost}" in found if lost else found == []


def test_a_forwarded_keyword_may_be_spelled_out():
    def describe(function):
        return {"f": surface.parameters_of(function, {"force": False})}

    assert changes(describe, lambda **writing: 0, lambda *, force=False: 0) == []
    assert changes(describe, lambda **writing: 0, lambda *, force=True: 0) == [
        "f: force had default False, and has True"
    ]
    assert changes(describe, lambda **writing: 0, lambda: 0) == ["f: force is gone"]


def test_changes_to_an_object():
    def result(*fields, bases=(), **members):
        return dataclasses.make_dataclass("Result", fields, bases=bases, namespace=members)(*fields)

    def lost(after):
        before = result("rows", bases=(replaycli.Reporter,), read=lambda self, start=0: 0)
        return changes(lambda value: surface.describe_object("r", value), before, after)

    kept = {"bases": (replaycli.Reporter,), "read": lambda self, start=0: 0}
    assert lost(result("rows", "new", **kept)) == []
    assert lost(result("count", **kept)) == ["r: rows is gone"]
    assert lost(result(**kept, rows=property(lambda self: 0))) == ["r: rows had dataclass field True, and has None"]
    assert lost(result("rows", **kept | {"read": lambda self: 0})) == ["r.read(): start is gone"]
    assert lost(result("rows", **kept | {"read": 0})) == ["r: read had method True, and has False", "r.read() is gone"]
    assert "r: (type) had is a ['Reporter'], and has []" in lost(result("rows", read=kept["read"]))


def test_changes_to_a_module():
    def module(exported=("Error", "run"), **names):
        names = {"Error": type("Error", (ValueError,), {}), "run": lambda: 0} | names
        present = {name: value for name, value in names.items() if value}
        return SimpleNamespace(__name__="m", __all__=exported, **present)

    def lost(after):
        return changes(surface.describe_module, module(), after)

    assert lost(module(("Error", "run", "new"), new=lambda needed: 0, Error=UnicodeError)) == []
    assert lost(module(run=None)) == lost(module(("Error",))) == ["m: run is gone", "m.run() is gone"]
    (line,) = lost(module(Error=OSError))
    assert line.startswith("m: Error had is a ['BaseException', 'Exception', 'ValueError']")


def program(name="cut", **changed):
    """A program of two commands. `changed` replaces the first one's parameters: an annotation, and any default."""
    declared = {
        "file": (Annotated[list[str], typer.Argument()],),
        "output": (Annotated[str, typer.Option("--output", "-o")], "a"),
        "by": (Annotated[str, typer.Option(metavar="rows|episodes")], "rows"),
    }

    def command():
        pass

    command.__signature__ = inspect.Signature(
        inspect.Parameter(
            key,
            inspect.Parameter.KEYWORD_ONLY,
            annotation=value[0],
            default=value[1] if value[1:] else inspect.Parameter.empty,
        )
        for key, value in (declared | changed).items()
        if value
    )
    application = typer.Typer()
    application.command(name)(command)
    application.command("other")(lambda: None)
    return application


@pytest.mark.parametrize(
    ("changed", "lost"),
    [
        ({"new": (int, 0), "output": (Annotated[str, typer.Option("--output", "-o", "--to")], "a")}, None),
        ({"name": "trim"}, " is gone"),
        ({"by": None}, ": --by is gone"),
        ({"output": (Annotated[str, typer.Option("--output")], "a")}, ": -o is gone"),
        ({"by": (Annotated[bool, typer.Option("--by")], False)}, ": --by had values 1, and has 0"),
        ({"by": (Annotated[str, typer.Option(metavar="rows|episodes")], "episodes")}, ": --by had default 'rows'"),
        ({"by": (Annotated[str, typer.Option(metavar="rows|steps")], "rows")}, ": --by had choices"),
        ({"file": (Annotated[str, typer.Argument()],)}, ": argument 1 had repeats True"),
        ({"new": (Annotated[int, typer.Option()],)}, ": --new is now required"),
        ({"new": (Annotated[int, typer.Argument()],)}, ": argument 2 is now required"),
    ],
)
def test_changes_to_a_command(changed, lost):
    found = changes(surface.describe_commands, program(), program(**changed))
    assert any(line.startswith(f"$ replaycli cut{lost}") for line in found) if lost else found == []


def test_changes_to_json():
    def lost(after):
        before = {"findings": [{"count": 1}], "fields": {"rewards": {"min": 0}}}
        return changes(lambda document: {"j": surface.key_paths(document)}, before, after)

    fields = {"fields": {"costs": {"min": 0.5}}}
    assert lost({"findings": [{"count": 2, "new": 0}], "new": None, **fields}) == []
    assert lost({"findings": [{"number": 1}], **fields}) == ["j: findings[].count is gone"]
    assert lost({"findings": [{"count": "1"}], **fields}) == [
        "j: findings[].count had types ['number'], and has ['text']"
    ]
    assert lost({"findings": [{"count": 1}], "fields": {"rewards": {}}}) == ["j: fields.*.min is gone"]
