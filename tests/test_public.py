"""What the whole public library promises: types, checked arguments, results with their notes, and buffers as inputs."""

import ast
import inspect
import pickle
import typing
from pathlib import Path

import numpy as np
import pytest

import replaycli
from tests.support import ROOT, assert_same_rows, make_rows, write_rows

DOCS = ROOT / "docs"

PUBLIC = {name: getattr(replaycli, name) for name in dir(replaycli) if not name.endswith(("Error", "__"))}


def is_result(value):
    return value in (replaycli.Assignment, replaycli.FileBuffer)


def flags_of(function):
    """But for those that take some words too, and check them themselves."""
    found = inspect.signature(function).parameters.values()
    return [one.name for one in found if isinstance(one.default, bool) and one.annotation != bool | str]


FLAGS = [(name, flag) for name, value in PUBLIC.items() if not is_result(value) for flag in flags_of(value)]


@pytest.mark.parametrize(("name", "flag"), FLAGS)
def test_every_flag_refuses_text(name, flag):
    for text in ("false", "edge", "", b"no", np.str_("0")):
        with pytest.raises(replaycli.UsageError, match=f"{flag} must be True or False, not the text"):
            PUBLIC[name](**{flag: text})


def test_no_method_has_a_flag_that_goes_unchecked():
    classes = [value for value in PUBLIC.values() if isinstance(value, type)]
    methods = [method for kind in classes for name, method in inspect.getmembers(kind, inspect.isfunction)]
    assert [
        one for one in methods if flags_of(one) and not hasattr(one, "__wrapped__") and one.__name__[0] != "_"
    ] == []


@pytest.mark.parametrize("flag", [0, 1, None, np.False_, np.True_])
def test_numbers_and_none_are_still_flags(tmp_path, flag):
    source, output = write_rows(tmp_path / "a.h5", make_rows()), tmp_path / "b.h5"
    with replaycli.open(source) as buffer:
        batch = replaycli.UniformSampler(buffer, seed=0, window=replaycli.Steps(3, pad=flag)).sample(2)
    assert ("mask" in batch) == bool(flag)
    output.write_text("mine")
    with pytest.raises(replaycli.UsageError):
        replaycli.noise(source, output, std=1, force="false")
    if flag:
        assert replaycli.noise(source, output, std=1, force=flag).rows == 33
    else:
        with pytest.raises(replaycli.OutputError):
            replaycli.noise(source, output, std=1, force=flag)
        assert output.read_text() == "mine"


def test_public_names_keep_their_identity():
    for name, value in PUBLIC.items():
        assert pickle.loads(pickle.dumps(value)) is value
        assert value.__name__ == name
        assert value.__doc__
    assert pickle.loads(pickle.dumps(replaycli.Steps(2, pad=True))) == replaycli.Steps(2, pad=True)


OPERATIONS = {
    "convert": {},
    "export": {"to": "npz"},
    "filter": {"where": "rewards > 0"},
    "heatmap": {},
    "merge": {},
    "noise": {"std": 1, "seed": 0},
    "normalize": {},
    "plot": {},
    "repair": {},
    "report": {},
    "sample": {"batch_size": 4, "seed": 0},
    "set": {"assignments": "rewards = 1"},
    "split": {"fraction": 0.5, "seed": 0, "rest": "rest.h5", "force": True},
    "subsample": {"size": 9, "seed": 0},
}


def callables():
    """Every public function, class, method and property, by name."""
    for name, value in PUBLIC.items():
        yield name, value
        for member, found in inspect.getmembers(value) if isinstance(value, type) else ():
            found = getattr(found, "fget", getattr(found, "func", found))
            if inspect.isfunction(found) and (member[0] != "_" or member.endswith("__")):
                yield f"{name}.{member}", found


def classes_in(hint):
    return {hint} if isinstance(hint, type) else {kind for part in typing.get_args(hint) for kind in classes_in(part)}


def test_type_hints_resolve_and_what_is_returned_is_public():
    documented = (DOCS / "library.md").read_text("utf-8")
    for name, value in callables():
        hints = typing.get_type_hints(value)
        if isinstance(value, type):
            given = [hint for attribute, hint in hints.items() if attribute[0] != "_" and f"`{attribute}" in documented]
        else:
            given = [hints.get("return")] if f"`{name.rpartition('.')[2]}" in documented else []
        for kind in set().union(*map(classes_in, given)):
            assert not kind.__module__.startswith("replaycli") or getattr(replaycli, kind.__name__) is kind, name


def test_type_checkers_see_the_same_names():
    tree = ast.parse(inspect.getsource(replaycli))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    typed = {alias.asname: node.module for node in block.body for alias in node.names}
    assert typed == {name: f"replaycli.{module}" for name, module in replaycli._MODULES.items()}
    assert set(typed) ^ set(replaycli.__all__) == {"__version__", "open", "filter", "set"}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(value)])
def test_keywords_are_in_the_signature_and_a_mistyped_one_names_the_function(name):
    assert all(one.kind is not one.VAR_KEYWORD for one in inspect.signature(PUBLIC[name]).parameters.values())
    for error in (TypeError, replaycli.UsageError):
        with pytest.raises(error, match=rf"^{name}\(\) got an unexpected keyword argument 'forse'"):
            PUBLIC[name](forse=True)


def test_convert_many_has_the_keywords_of_convert():
    one, many = (inspect.signature(function).parameters for function in (replaycli.convert, replaycli.convert_many))
    assert [one[name] for name in list(one)[2:]] == [many[name] for name in list(one)[2:]]


def call(name, source, **options):
    output = "out.png" if name in ("heatmap", "plot") else "out"
    Path(output).unlink(missing_ok=True)
    result = PUBLIC[name]([source] if name == "merge" else source, output, **OPERATIONS[name], **options)
    return result[0] if name == "split" else result


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_result_has_the_notes_and_warnings_that_a_reporter_gets(name, tmp_path, monkeypatch):
    class Listener(replaycli.Reporter):
        note = warn = staticmethod((heard := []).append)

        def __init__(self):
            pass

    monkeypatch.chdir(tmp_path)
    first, second = (write_rows(f"{seed}.h5", make_rows(seed=seed)) for seed in (0, 1))
    # Several files get a note, and one that is named twice a warning.
    files = [first, second, first]
    source = [files] if name in ("heatmap", "plot", "report") else files
    result = call(name, source, reporter=Listener())
    assert result.notes and result.warnings
    assert sorted([*result.notes, *result.warnings]) == sorted(Listener.heard)
    if name == "convert":
        assert result.written.warnings == call(name, source).warnings == result.warnings


def test_reports_are_plain_dicts_with_their_notes(tmp_path):
    files = [write_rows(tmp_path / f"{seed}.h5", make_rows(seed=seed)) for seed in (0, 1)]
    inspected, validated = replaycli.inspect([[*files, files[0]]]), replaycli.validate(files)
    assert type(inspected) is type(validated) is dict
    assert "one dataset" in inspected["notes"][0] and "one dataset" in validated["notes"][0]
    assert len(inspected["warnings"]) == 1
    assert validated["warnings"] == len(validated["findings"]) - validated["errors"]


@pytest.fixture(params=["file", "shards", "live", "closed live"])
def opened(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "live" not in request.param:
        buffer = replaycli.open(write_rows("a.h5", make_rows(), shard_size=10 if request.param == "shards" else None))
    else:
        (buffer := replaycli.create("a.h5")).extend(**make_rows())
    if request.param == "closed live":
        buffer.close()
    with buffer:
        yield buffer


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", [*OPERATIONS, "inspect", "validate"])
def test_an_open_buffer_does_as_its_path_and_stays_open(opened, name):
    def outcome(source):
        if name not in OPERATIONS:
            return PUBLIC[name](source) | {"notes": None}
        result = call(name, source)
        if name == "report":
            return result.episodes
        if name in ("heatmap", "plot", "sample", "export"):
            return next(Path().glob("out*png" if name in ("heatmap", "plot") else "out")).stat().st_size
        with replaycli.open("out") as written:
            return written.checksum

    assert outcome(opened) == outcome("a.h5")
    assert_same_rows(opened[:], make_rows())


def test_an_open_buffer_is_never_taken_for_the_file_that_replaced_it(tmp_path):
    other = write_rows(tmp_path / "b.h5", make_rows(seed=2))
    with replaycli.open(write_rows(tmp_path / "a.h5", make_rows())) as buffer:
        assert replaycli.inspect([[buffer, other]])["rows"] == 66
        write_rows(tmp_path / "a.h5", make_rows(seed=1), force=True)
        for source in (buffer, [buffer, other]):
            with pytest.raises(replaycli.InputError, match="has changed since it was opened"):
                replaycli.subsample(source, tmp_path / "out.h5", size=3)
        assert_same_rows(buffer[:], make_rows())


def test_an_open_buffer_of_some_shards_does_not_replace_them_all(tmp_path):
    folder = write_rows(tmp_path / "shards", make_rows(), shard_size=10)
    with replaycli.open(folder / "shard-00000.h5") as part, pytest.raises(replaycli.OutputError, match="only some"):
        replaycli.noise(part, folder, std=1, shard_size=10, force=True)
    with replaycli.open(folder) as whole:
        assert_same_rows(whole[:], make_rows())


def test_an_open_buffer_is_found_from_another_folder(opened, tmp_path, monkeypatch):
    other, size = write_rows(tmp_path / "b.h5", make_rows(seed=2)), replaycli.inspect("a.h5")["bytes"]
    (tmp_path / "else").mkdir()
    monkeypatch.chdir("else")
    write_rows("a.h5", make_rows((3, 4)))
    assert replaycli.inspect(opened)["bytes"] == size
    assert replaycli.subsample(opened, size=3).path.parent == tmp_path
    assert replaycli.validate([opened, other])["rows"] == 66
    assert [outcome.conversion.rows for outcome in replaycli.convert_many(opened, "converted")] == [33]
    with pytest.raises(replaycli.ReplayError, match=r"would replace|set of shards|being written|writer"):
        replaycli.sample(opened, tmp_path / opened.shards[0], batch_size=2, force=True)
    assert_same_rows(opened[:], make_rows())


def test_an_open_buffer_that_lacks_a_shard_gets_the_warning(tmp_path):
    (write_rows(tmp_path / "shards", make_rows(), shard_size=5) / "shard-00001.h5").unlink()
    with replaycli.open(tmp_path / "shards" / "*.h5") as buffer:
        assert "lacks shard-00001.h5" in replaycli.inspect(buffer)["warnings"][0]
        with pytest.raises(replaycli.UsageError, match="pass it to convert"):
            replaycli.convert_many([buffer])


@pytest.mark.parametrize(
    ("name", "keyword"),
    [("filter", "where"), ("trim", "keep"), ("inspect", "by"), ("report", "y"), ("heatmap", "x"), ("heatmap", "value")],
)
def test_an_expression_must_be_text(tmp_path, name, keyword):
    with pytest.raises(replaycli.UsageError, match=r"an expression must be text, .* not 0"):
        getattr(replaycli, name)(write_rows(tmp_path / "in.h5", make_rows()), **{keyword: 0})


def test_an_output_must_be_a_path(tmp_path):
    with pytest.raises(replaycli.UsageError, match="must be a path, not NoneType"):
        replaycli.create(None, capacity=3).snapshot(None)
    with pytest.raises(replaycli.UsageError, match="must be a path, not int"):
        replaycli.filter(write_rows(tmp_path / "in.h5", make_rows()), 1, where="rewards > 0")
