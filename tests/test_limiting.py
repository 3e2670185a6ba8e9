"""Limits are changed for a block or a command, and no longer."""

import pickle

import pytest
from typer.testing import CliRunner

import replaycli
from replaycli.cli.app import app
from replaycli.limiting import Limits, current_limits, parse_limits


def test_changes_nest_and_end():
    with replaycli.limits(sharing=5), replaycli.limits(nesting=7) as inner:
        assert inner == current_limits() == Limits(sharing=5, nesting=7)
    assert current_limits() == Limits()


def test_flags_are_parsed():
    assert parse_limits(["memory=8GB", "expression-length=9"]) == {"memory": 8 * 10**9, "expression_length": 9}


@pytest.mark.parametrize(
    ("setting", "code", "message"),
    [
        ("nesting=1", 1, "--limit nesting=VALUE raises the limit from 1"),
        ("depth=1", 2, "the limits are nesting, "),
        ("nesting=0", 2, "above 0"),
        ("nesting", 2, "NAME=VALUE"),
    ],
)
def test_the_flag(tmp_path, setting, code, message):
    (tmp_path / "old.pkl").write_bytes(pickle.dumps({(((1,),),): 1}))
    result = CliRunner().invoke(app, ["convert", str(tmp_path / "old.pkl"), "--limit", setting])
    assert result.exit_code == code and message in " ".join(result.output.split())
