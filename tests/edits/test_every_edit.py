"""What holds for all edits: one result in any blocks, refusals that write nothing, and warnings."""

import pickle
from pathlib import Path

import pytest

import replaycli
from replaycli import InputError, Reporter, UsageError
from replaycli.edits import output
from replaycli.store import buffer as buffer_module
from tests.edits.support import edit
from tests.support import assert_same_rows, run

pytestmark = pytest.mark.usefixtures("rows")


@pytest.mark.usefixtures("large_blocks")
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("subsample", {"size": 40, "seed": 1}),
        ("subsample", {"size": 4, "by": "episodes", "seed": 1}),
        ("subsample", {"size": 40, "strategy": "prioritized", "seed": 1}),
        ("noise", {"std": 1, "seed": 1, "linked": True, "rate": 0.5}),
        ("noise", {"uniform": 1, "seed": 1, "fields": ["rewards", "act"]}),
        ("filter", {"top": 0.5, "where": "rewards > 0"}),
        ("set", {"assignments": "x = obs[0] * 2"}),
        ("set", {"assignments": "x = to_go(row) - dataset_max(row)"}),
        ("trim", {"start": 2, "keep": "rewards > 0"}),
        ("noise", {"mode": "another", "fields": "row", "seed": 1, "rate": 0.5, "by": "episodes"}),
    ],
)
def test_neither_the_block_size_nor_pickling_the_plan_changes_a_result(command, options, monkeypatch):
    expected, applied = edit(command, **options), output._output_blocks
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 7)
    monkeypatch.setattr(output, "_output_blocks", lambda plan, *rest: applied(pickle.loads(pickle.dumps(plan)), *rest))
    assert_same_rows(edit(command, **options), expected)


@pytest.mark.parametrize(
    ("command", "options", "error", "words"),
    [
        ("filter", {"where": "rewards > 99"}, InputError, "--where `rewards > 99` matches no row"),
        ("filter", {"episodes_where": "length > 99"}, InputError, "--episodes-where `length > 99` matches none"),
        ("filter", {"where": "reward > 0"}, UsageError, "Fields: observations"),
        ("subsample", {"fraction": 0.001}, InputError, "would be empty"),
        ("split", {"fraction": 0.99}, InputError, "--rest would be empty"),
        ("split", {"fraction": 0.5, "group": "row"}, InputError, "within an episode in row 1,"),
        ("noise", {"std": 1, "fields": "terminals"}, UsageError, "flags or ids"),
        ("noise", {"std": 1, "fields": "episode_ids"}, UsageError, "flags or ids"),
        ("noise", {"std": 1, "uniform": 1}, UsageError, "either"),
        ("set", {"assignments": "priorities = -1"}, InputError, "not negative"),
        ("set", {"assignments": ["n = uint8(row)", "n = n * 3"]}, InputError, "258 in row 86"),
        ("set", {"drop": "actions"}, UsageError, "actions is missing"),
        ("set", {"assignments": "terminals = costs > 0"}, replaycli.StrictError, "middle of an episode"),
        ("set", {"assignments": "x = log(rewards)"}, replaycli.StrictError, "NaN or infinite"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(command, options, error, words):
    with pytest.raises(error, match=words):
        edit(command, reporter=Reporter(strict=True), **options)
    assert [path.name for path in Path().iterdir()] == ["a.h5"]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "words",
    [
        ["set", "rewards = rewards - mean(rewards)"],
        ["set", "--partition", "rewards > mean(rewards)"],
        ["heatmap", "--value", "rewards - mean(rewards)"],
        ["plot", "--kind", "fields", "--field", "rewards - mean(rewards)"],
        ["filter", "--where", "rewards >= max(rewards)"],
        ["filter", "--episodes-where", "length >= mean(length)"],
        ["sample", "--batch-size", 2, "--where", "rewards >= min(rewards)"],
        ["sample", "--batch-size", 2, "--partition", "any(terminals)"],
    ],
)
def test_reducing_a_single_value_warns(words):
    result = run(words[0], "a.h5", *words[1:])
    assert result.exit_code == 0 and result.stderr.count("reduces a single value") == 1
