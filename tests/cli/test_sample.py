"""`replaycli sample`, and the function beneath it."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import replaycli
from tests.support import assert_same_rows, make_rows, run, write_rows

# `np.savez` would take this name for its own argument.
ROWS = make_rows() | {"file": np.arange(33), "infos/x": np.ones((33, 2))}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("a.h5", ROWS)


def load(file):
    with np.load(file) as archive:
        return dict(archive)


def test_the_batch_is_the_sampler_s_first():
    result = run("sample", "a.h5", "--batch-size", 64, "--seed", 5)
    assert (result.exit_code, result.stdout) == (0, "")
    assert result.stderr.startswith("wrote a.sample.npz: 64 rows")
    assert_same_rows(load("a.sample.npz"), replaycli.UniformSampler(replaycli.open("a.h5"), seed=5).sample(64))


def test_a_drawn_seed_is_shown_and_recorded_and_makes_the_same_file():
    seed = re.search(r"--seed (\d+)", run("sample", "a.h5", "--batch-size", 8, "-o", "first").stderr)[1]
    again = replaycli.sample("a.h5", "second", batch_size=8, seed=int(seed))
    assert Path("first").read_bytes() == again.path.read_bytes()
    with zipfile.ZipFile("first") as archive:
        assert json.loads(archive.comment)["seed"] == again.seed == int(seed)


def test_options_and_pipes():
    wanted = np.flatnonzero(ROWS["costs"] > 0).tolist()
    options = [
        "--batch-size",
        len(wanted),
        "--no-replace",
        "--where",
        "costs > 0",
        "--field",
        "obs",
        "--field",
        "infos",
    ]
    result = run("sample", "-", *options, "-o", "-", stdin=Path("a.h5").read_bytes())
    batch = load(io.BytesIO(result.stdout_bytes))
    assert list(batch) == ["observations", "infos/x", "indices"]
    assert sorted(batch["indices"]) == wanted
    assert f"{len(wanted)} of the 33 rows of standard input" in result.stderr


def test_an_existing_output_needs_force():
    Path("b.npz").write_text("old")
    assert run("sample", "a.h5", "--batch-size", 1, "-o", "b.npz").exit_code == 1
    assert Path("b.npz").read_text() == "old"
    assert run("sample", "a.h5", "--batch-size", 1, "-o", "b.npz", "--force").exit_code == 0
    assert len(load("b.npz")["indices"]) == 1


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--batch-size", 0], 2, "--batch-size"),
        (["--batch-size", 34, "--no-replace"], 1, "a.h5 has 33 rows"),
        (["--batch-size", 10**18], 1, "memory"),
        (["--batch-size", 10**30], 1, "memory"),
        (["--batch-size", 1, "--where", "costs > 9"], 1, "nothing to sample"),
        (["--batch-size", 1, "--where", "cots > 0"], 2, "costs"),
        (["--batch-size", 1, "--field", "reward_"], 2, "rewards"),
        (["--batch-size", 1, "-o", "no/b.npz"], 1, "no folder"),
        (["--batch-size", 1, "-o", "no/"], 1, "names a folder"),
        (["--batch-size", 1, "-o", "a.h5", "--force"], 2, "would replace"),
    ],
)
def test_a_failure_leaves_nothing(arguments, code, words):
    before = Path("a.h5").read_bytes()
    result = run("sample", "a.h5", *arguments)
    assert (result.exit_code, words in result.stderr) == (code, True), result.stderr
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a.h5": before}


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("flags", "kind", "options"),
    [
        ("--strategy prioritized", "PrioritizedSampler", {}),
        ("--alpha 1 --beta 1 --normalize batch", "PrioritizedSampler", {"alpha": 1, "beta": 1, "normalize": "batch"}),
        ("--strategy partitioned --partition-fraction 0.29", "PartitionedSampler", {"fraction": 0.29}),
        ("--partition rewards>1 --alpha 0.5", "PartitionedSampler", {"partition": "rewards>1", "alpha": 0.5}),
        ("--window steps:4,pad", "UniformSampler", {"window": replaycli.Steps(4, pad=True)}),
        ("--window nstep:3,gamma=0.9", "UniformSampler", {"window": replaycli.NStep(3, gamma=0.9)}),
        ("--window frames:2 --strategy prioritized", "PrioritizedSampler", {"window": replaycli.FrameStack(2)}),
        (
            "--window episodes:2 --no-replace --allow-short",
            "UniformSampler",
            {"window": replaycli.Episodes(2), "replace": False, "allow_short": True},
        ),
    ],
)
def test_every_strategy_and_window(tmp_path, flags, kind, options):
    path = write_rows(tmp_path / "p.h5", make_rows() | {"priorities": np.arange(33.0) + 1})
    result = run("sample", path, "--batch-size", 100, "--seed", 3, "--strict", *flags.split())
    assert result.exit_code == 0, result.stderr
    expected = getattr(replaycli, kind)(replaycli.open(path), seed=3, **options).sample(100)
    with np.load(tmp_path / "p.sample.npz") as batch:
        assert_same_rows(dict(batch), expected)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--strategy best", 2, "one of uniform"),
        ("--strategy uniform --partition-fraction 0.5", 2, "--partition-fraction"),
        ("--strategy partitioned --beta 1", 2, "need --alpha"),
        ("--partition-fraction 2", 2, "from 0 to 1"),
        ("--window steps", 2, "not a window"),
        ("--window steps:99", 1, "no window"),
        ("--strategy prioritized --strict", 1, "no priorities"),
        ("--partition costs>9 --partition-fraction 0.5 --strict", 1, "has 0 from it, not 5"),
    ],
)
def test_strategies_that_cannot_be_followed(tmp_path, flags, code, words):
    result = run("sample", write_rows(tmp_path / "p.h5", make_rows()), "--batch-size", 10, *flags.split())
    assert (result.exit_code, words in " ".join(result.stderr.split())) == (code, True), result.stderr
    assert not (tmp_path / "p.sample.npz").exists()
