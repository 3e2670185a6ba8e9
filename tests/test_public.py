"""No public function or class takes text for a flag."""

import inspect
import pickle

import numpy as np
import pytest

import replaycli
from tests.support import make_rows, write_rows

PUBLIC = {name: getattr(replaycli, name) for name in dir(replaycli) if not name.endswith(("Error", "__"))}


def is_result(value):
    return value in (replaycli.Assignment, replaycli.FileBuffer)


def flags_of(function):
    return [name for name, one in inspect.signature(function).parameters.items() if isinstance(one.default, bool)]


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
