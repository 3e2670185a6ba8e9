"""The episode table against a plain loop, however the rows are cut into blocks."""

from itertools import groupby

import numpy as np
import pytest

from replaycli.episodes.table import EpisodeScanner
from replaycli.schema import Field
from tests.support import make_rows


def scan(rows, size):
    scanner = EpisodeScanner({name: Field.of(values) for name, values in rows.items()})
    starts = range(0, len(rows["terminals"]) + size, size)
    pieces = [scanner.add({name: rows[name][start : start + size] for name in scanner.inputs}) for start in starts]
    pieces.append(scanner.finish())
    table = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    assert {name: Field.of(column) for name, column in table.items()} == scanner.columns
    return table


def one_at_a_time(rows):
    for episode, group in groupby(range(len(rows["terminals"])), key=lambda row: rows["episode_ids"][row]):
        own = list(group)
        ended = rows["terminals"][own[-1]] or rows["timeouts"][own[-1]]
        yield {
            "id": episode,
            "first_row": own[0],
            "length": len(own),
            "complete": ended and rows["episode_steps"][own].tolist() == list(range(len(own))),
            "terminated": rows["terminals"][own[-1]],
            "total_reward": pytest.approx(sum(rows["rewards"][own])),
            "total_cost": sum(rows["costs"][own]),
        }


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_matches_a_loop_when_rows_are_missing(size):
    rng = np.random.default_rng(1)
    rows = make_rows(rng.integers(1, 9, 60))
    kept = rng.random(len(rows["terminals"])) < 0.88
    rows = {name: values[kept] for name, values in rows.items()}
    table = scan(rows, size)
    assert [dict(zip(table, line, strict=True)) for line in zip(*table.values(), strict=True)] == list(
        one_at_a_time(rows)
    )
    assert 0 < table["complete"].sum() < len(table["id"])


def test_steps_out_of_order_make_a_fragment():
    rows = make_rows([4, 4])
    rows["episode_steps"][:4] = [0, 2, 1, 3]
    assert scan(rows, 3)["complete"].tolist() == [False, True]


def test_totals_do_not_overflow_a_narrow_dtype_and_are_never_invented():
    rows = make_rows([300])
    rows["rewards"] = np.full(300, 100, np.int8)
    del rows["costs"]
    table = scan(rows, 64)
    assert table["total_reward"].tolist() == [30_000]
    assert "total_cost" not in table


def test_no_rows_give_no_lines():
    assert not len(scan({name: values[:0] for name, values in make_rows().items()}, 4)["id"])


@pytest.mark.parametrize("size", [1, 5, 1000])
def test_parts_are_summed_as_they_are(size):
    rows, random = make_rows(), np.random.default_rng(0)
    rows |= {"reward_parts": random.normal(size=(33, 2, 3)), "cost_parts": random.integers(-100, 100, (33, 2), np.int8)}
    table = scan(rows, size)
    for name in ("reward_parts", "cost_parts"):
        expected = [rows[name][rows["episode_ids"] == episode].sum(axis=0) for episode in range(4)]
        np.testing.assert_allclose(table[f"total_{name}"], expected)


def test_only_the_totals_that_are_wanted_are_read():
    fields = {name: Field.of(values) for name, values in (make_rows() | {"cost_parts": np.ones((33, 2))}).items()}
    assert "cost_parts" in EpisodeScanner(fields).inputs
    assert not {"cost_parts", "costs"} & {*EpisodeScanner(fields, ["total_reward"]).inputs}
