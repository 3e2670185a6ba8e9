"""What a live buffer keeps of the rows that it is given, against a model made of lists."""

from itertools import pairwise

import numpy as np
import pytest

import replaycli
from tests.sampling.reference import random_rows
from tests.support import assert_same_rows, make_rows

ROW = {"observations": np.zeros(2, np.float32), "actions": 1, "rewards": 0, "terminals": False}
ROW["next_observations"] = ROW["observations"]


class Model:
    """A row is (environment, episode, step, serial, fields). An early eviction leaves None in its ring."""

    def __init__(self, capacity, partition_capacity=None, evict="rows", admit=None):
        self.capacities, self.evict, self.admit = (capacity or 10**9, partition_capacity), evict, admit
        self.rings, self.lanes, self.serial = ([], []), {}, 0

    def add(self, row, environment=0):
        episode, step = self.lanes.get(environment, (0, 0))
        self.lanes[environment] = (episode + 1, 0) if row["terminals"] or row["timeouts"] else (episode, step + 1)
        if not self.admit or row["costs"] > 0 or not row["terminals"]:
            marked = bool(self.capacities[1] and row["costs"] > 0)
            self.rings[marked].append((environment, episode, step, self.serial, row))
            self.serial += 1

    def commit(self):
        main, marked = self.rings
        del marked[: -(self.capacities[1] or 1)]
        while len(main) > self.capacities[0] or (main and main[0] is None):
            oldest = main.pop(0)
            if self.evict == "episodes" and oldest:
                running = self.lanes[oldest[0]][0] == oldest[1] or oldest[:2] == (main[-1] or ())[:2]
                main[:] = [None if not running and row and row[:2] == oldest[:2] else row for row in main]

    def check(self, buffer, serials):
        rows = sorted(filter(None, self.rings[0] + self.rings[1]), key=lambda row: row[:3])
        assert serials.tolist() == [row[3] for row in rows]
        found = buffer[:]
        assert found["episode_steps"].tolist() == [row[2] for row in rows]
        apart = [min(b[1] - a[1], 2) if a[0] == b[0] else 2 for a, b in pairwise(rows)]
        assert np.minimum(np.diff(found["episode_ids"]), 2).tolist() == apart
        for name in rows[0][4] if rows else ():
            assert (found[name] == [row[4][name] for row in rows]).all(), name


@pytest.mark.sweep(1)
@pytest.mark.parametrize("way", ["add", "extend", "next_step", "same_step"])
@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 1},
        {"capacity": 17},
        {"capacity": None},
        {"capacity": 17, "evict": "episodes"},
        {"capacity": 12, "partition_capacity": 7, "admit": "costs > 0 or not terminals"},
        {"capacity": None, "partition_capacity": 3},
    ],
    ids=str,
)
def test_against_the_model(tmp_path, monkeypatch, options, way):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 2000)
    rng, model, resetting = np.random.default_rng(0), Model(**options), [False] * 3
    with replaycli.create(tmp_path / "a.h5", **options) as live:
        for _ in range(60):
            block = random_rows(rng, {"add": 1, "extend": rng.integers(1, 12)}.get(way, 3))
            rows = [{name: values[row] for name, values in block.items()} for row in range(len(block["task"]))]
            for number, row in enumerate(rows):
                if way in ("add", "extend"):
                    model.add(row)
                elif way == "next_step" and resetting[number]:
                    resetting[number] = False
                else:
                    model.add(row, number)
                    resetting[number] = row["terminals"] or row["timeouts"]
            model.commit()
            if way == "add":
                live.add(**rows[0])
            elif way == "extend":
                live.extend(**block)
            else:
                live.add_step(**block, autoreset=way)
            model.check(live, live.serials)
        serials = live.serials
        assert_same_rows(live.by_serial(serials), live[:])
        with replaycli.open(live.path) as snapshot:
            model.check(snapshot, serials)
            expected = snapshot[:]
    closed = replaycli.open(live.path)[:]
    assert_same_rows(closed, expected)
    assert ("serial" in closed) == (serials.tolist() != list(range(model.serial - len(serials), model.serial)))
    assert (closed.get("serial", serials) == serials).all()
    with replaycli.open(live.path, "a") as again:
        model.check(again, again.serials)


def test_eight_rows_into_five(tmp_path):
    rows = make_rows((8,))
    with replaycli.create(tmp_path / "a.h5", 5) as live:
        live.extend(**rows)
        assert_same_rows(live.episode(0), {name: values[3:] for name, values in rows.items()})
        with pytest.raises(replaycli.RowIndexError, match="by_serial"):
            live[[7]]
        with pytest.raises(replaycli.RowIndexError, match="serial number 2"):
            live.by_serial([7, 2])
        live.clear()
        live.extend(**make_rows((2,)))
        assert live.serials.tolist() == [8, 9]


def test_rows_from_another_buffer_keep_their_gaps_and_seams(tmp_path):
    rows = make_rows((4, 3, 5))
    rows["episode_ids"][7:] += 1
    kept = {name: np.delete(values, [1, 6], 0) for name, values in rows.items()}
    with replaycli.create(tmp_path / "a.h5") as live:
        live.extend(**{name: values[:2] for name, values in kept.items()})
        live.add(**{name: values[2] for name, values in kept.items()})
        live.extend(**dict(reversed([(name, values[3:]) for name, values in kept.items()])), serial=np.arange(7))
        assert_same_rows(live[:], kept)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("method", ["extend", "add_step"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rewards", [0.5, 2**53 + 1]),
        ("rewards", (np.float32(0.5), np.int64(-(2**53) - 1))),
        ("rewards", [1.0, 2**53 + 1]),
        ("rewards", [np.nan, 2**53 + 1]),
        ("actions", [-1, 2**63 + 1]),
        ("observations", [[0.5, 2**53 + 1], [0, 0]]),
        ("observations", [np.array([0.5, 0]), np.array([2**53 + 1, 0])]),
    ],
)
def test_a_mixed_list_is_not_rounded(tmp_path, method, name, values):
    fields = {"observations": ((2,), "float64"), "actions": "float64", "rewards": "float64"}
    with replaycli.create(tmp_path / "a.h5", 4, fields=fields) as live:
        with pytest.raises(replaycli.UsageError, match=f"{name} .* nothing was added"):
            getattr(live, method)(**{key: [value] * 2 for key, value in ROW.items()} | {name: values})
        assert not len(live)


def test_a_mixed_list_keeps_what_its_field_can_hold(tmp_path):
    exact = {"actions": [1.0, 2**53 + 1], "rewards": [0.5, 2**60], "next_observations": [[np.inf, 1], [1e30, 0.5]]}
    fields = {"observations": ((2,), "float64"), "actions": "int64", "rewards": "float64"}
    with replaycli.create(tmp_path / "a.h5", 4, fields=fields) as live:
        live.extend(**{key: [value] * 2 for key, value in ROW.items()} | exact)
        with pytest.raises(replaycli.UsageError, match="observations mixes"):
            live.add(**ROW | {"observations": [0.5, 2**53 + 1]})
        assert {name: live[:][name].tolist() for name in exact} == exact


def test_fields_from_the_first_row(tmp_path):
    state = {"position": np.zeros(2, np.float32), "parts": (3, np.ones((2, 2), np.uint8))}
    with replaycli.create(tmp_path / "a.h5", 4) as live:
        assert (len(live), live.fields) == (0, {})
        for reward in (0, 0.5):
            row = ROW | {"observations": state, "next_observations": state, "rewards": reward, "terminals": 1.0}
            live.add(**row, costs=False, infos={"dt": 0.1})
        assert live[:]["rewards"].tolist() == [0, 0.5]
        types = {name: str(field) for name, field in live.fields.items()}
    assert (types["costs"], types["terminals"], types["infos/dt"]) == ("float64", "bool", "float64")
    assert types["next_observations/parts/1"] == "uint8 (2, 2)"


FIELDS = {"observations": ((2,), "float32"), "actions": "int8", "rewards": np.float32}


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    "change",
    [
        {"observations": np.zeros(3, np.float32)},
        {"observations": np.zeros((1, 2), np.float32)},
        {"observations": 0.0},
        {"observations": [1e300, 0]},
        {"actions": 0.5},
        {"actions": 200},
        {"actions": np.nan},
        {"actions": "1"},
        {"rewards": 1e300},
        {"rewards": None},
        {"terminals": 2},
        {"priorities": -1},
        {"priorities": np.nan},
        {"reward": 1},
        {"episode_ids": 3},
    ],
    ids=str,
)
def test_a_bad_row_is_refused_whole(tmp_path, change):
    with replaycli.create(tmp_path / "a.h5", 1, fields=FIELDS) as live:
        live.add(**ROW | {"actions": 3.0, "observations": [0.1, 2]})
        before, bad = live[:], ROW | change | {"timeouts": True}
        with pytest.raises(replaycli.UsageError, match=next(iter(change))):
            live.add(**bad)
        for append in (live.extend, live.add_step):
            with pytest.raises(replaycli.UsageError, match=next(iter(change))):
                append(**{name: [ROW.get(name, 1), value] for name, value in bad.items()})
        assert_same_rows(live[:], before)
        live.add(**ROW)
        assert (live.serials.tolist(), live[0]["episode_steps"]) == ([1], 1)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("kind", [int, np.int64, np.uint64])
@pytest.mark.parametrize("declared", [False, True])
def test_an_integer_that_float64_would_round_is_refused(tmp_path, declared, kind):
    with replaycli.create(tmp_path / "a.h5", 9, fields=FIELDS | {"rewards": "float64"} if declared else None) as live:
        # Undeclared, the first time round is before the fields are known.
        for rows in range(2):
            bad = ROW | {"rewards": kind(2**53 + 1)}
            with pytest.raises(replaycli.UsageError, match="float64, which can't hold 9007199254740993"):
                live.add(**bad)
            for append in (live.extend, live.add_step):
                with pytest.raises(replaycli.UsageError, match="float64, which can't hold 9007199254740993"):
                    append(**{name: [value] for name, value in bad.items()})
            assert len(live) == rows
            live.add(**ROW | {"rewards": kind(2**53 + 2)})
        assert live[:]["rewards"].tolist() == [2**53 + 2] * 2


def test_a_refused_first_row_fixes_no_field(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 3) as live:
        for bad in ({"terminals": 0.5}, {"rewards": [1.0]}, {"weights": 1}, {"serial": 1}, {"priorities": -1}):
            with pytest.raises(replaycli.UsageError):
                live.add(**ROW | bad)
            assert not live.fields
        live.add(**ROW)


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 2.5},
        {"capacity": 10**15},
        {"evict": "oldest"},
        {"fields": {"observations": "float32"}},
        {"fields": FIELDS | {"actions": (2,)}},
        {"fields": FIELDS, "admit": "costs > 0"},
        {"fields": FIELDS, "partition_capacity": 3},
    ],
    ids=str,
)
def test_bad_options_leave_nothing_behind(tmp_path, options):
    with pytest.raises(replaycli.UsageError):
        replaycli.create(tmp_path / "a.h5", **options)
    assert not list(tmp_path.iterdir())


def test_the_number_of_environments_is_fixed(tmp_path):
    rng = np.random.default_rng(0)
    with replaycli.create(tmp_path / "a.h5", 9) as live:
        live.add_step(**random_rows(rng, 2))
        with pytest.raises(replaycli.UsageError, match="2 environments"):
            live.add_step(**random_rows(rng, 3))
        with pytest.raises(replaycli.UsageError, match="autoreset"):
            live.add_step(**random_rows(rng, 2), autoreset="later")
