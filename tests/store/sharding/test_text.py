"""Files whose labels, names or cards differ, read as one dataset and merged."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import Field, InputError
from replaycli.inputs.fingerprints import Fingerprints
from replaycli.labels import Recoder, texts_of
from replaycli.spaces import parse_space
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.writer import write_buffer
from tests.support import assert_same_rows, make_rows, run, write_blocks

ROWS = 6
HOPPER = {"env_id": "Hopper-v5", "ref_min_score": -20.0, "ref_max_score": 3234.0}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *, seed=0, names=None, dtype=np.int32, metadata=None, compression=None, extra=None, **texts):
    """Two episodes. Each keyword is a field of text, as its table: the rows go round its codes."""
    block = make_rows((4, 2), seed=seed) | (extra or {})
    block |= {field: (np.arange(ROWS) % len(table)).astype(dtype) for field, table in texts.items()}
    fields = {field: replace(Field.of(rows), labels=texts.get(field)) for field, rows in block.items()}
    fields |= {field: replace(fields[field], names=names) for field in ("observations", "next_observations")}
    metadata = Metadata(**metadata or {}).after(history_step("test", {"name": name}, []))
    path = Path(name)
    return write_blocks(path, fields, [block], metadata, rows=ROWS, compression=compression).path


def text(source, name, rows=slice(None)):
    buffer = source if isinstance(source, replaycli.Buffer) else replaycli.open(source)
    return texts_of(buffer[rows][name], buffer.fields[name].labels).tolist()


def three_files(**options):
    tables = [("left", "right"), ("right", "stay", "left"), ("jump",)]
    paths = [write(f"part{n}.h5", seed=n, actions=table, **options) for n, table in enumerate(tables)]
    return paths, [label for table in tables for label in table * (ROWS // len(table))]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("mapped", "compression"), [(True, None), (True, "gzip"), (True, "lzf"), (False, None)])
def test_every_read_gives_codes_of_one_table(mapped, compression):
    paths, expected = three_files(compression=compression)
    opened = replaycli.open(paths, mapped=mapped)
    for buffer in (opened, pickle.loads(pickle.dumps(opened))):
        assert buffer.fields["actions"].labels == ("left", "right", "stay", "jump")
        assert text(buffer, "actions") == expected
        assert text(buffer, "actions", [[17, 6], [0, 7]]) == [["jump", "right"], ["left", "stay"]]
        batch = replaycli.UniformSampler(buffer, where="actions == 'left'", seed=0).sample(50)
        assert batch["actions"].dtype == np.int32 and not batch["actions"].any()
        assert set(batch["indices"].tolist()) == {0, 2, 4, 8, 11}


@pytest.mark.campaign
def test_checksums_rules_and_tasks_see_the_rows_as_read():
    paths, expected = three_files(metadata={"partition_rule": "actions == 'stay'"})
    buffer = replaycli.open(paths)
    assert buffer.partition_rows == 2
    whole = replaycli.convert(paths, "whole.h5")
    assert replaycli.open("whole.h5").checksum == buffer.checksum and not whole.warnings
    assert text("whole.h5", "actions") == expected
    assert not replaycli.filter(paths, "kept/", where="actions != 'right'").warnings
    assert text("kept", "actions") == [label for label in expected if label != "right"]


@pytest.mark.campaign
def test_workers_recode_their_shards():
    pytest.importorskip("distributed")
    paths, expected = three_files()
    replaycli.filter(paths, "kept/", where="actions != 'right'", jobs=2)
    assert text("kept", "actions") == [label for label in expected if label != "right"]


def test_a_code_without_a_label_takes_no_other():
    recoder = Recoder([("a",), ("c", "b")], ("a", "c", "b"))
    assert recoder.recoded(np.array([[0, 1], [1, -2]], np.int8), np.array([0, 1])).tolist() == [[0, -1], [2, -1]]


@pytest.mark.campaign
def test_equal_codes_for_other_text_are_other_data():
    one, other = write("one.h5", actions=("a", "b")), write("other.h5", actions=("c", "d"))
    assert not replaycli.convert([one, other], "both.h5").warnings
    assert not replaycli.merge([one, other], "merged.h5").warnings
    assert len(json.loads(replaycli.open("merged.h5").metadata.origins)) == 2
    for path in (one, other):
        replaycli.convert(path, path.stem, shard_size=3)
    assert len({label.set for label in replaycli.open(["one", "other"]).labels}) == 2


def test_equal_text_under_other_codes_is_a_duplicate():
    one = write("one.h5", actions=("a", "b"))
    block = make_rows((4, 2)) | {"actions": 1 - np.arange(ROWS, dtype=np.int32) % 2}
    fields = dict(replaycli.open(one).fields) | {"actions": Field(np.dtype(np.int32), labels=("b", "a"))}
    other = write_buffer(one.with_name("other.h5"), fields, [block], Metadata()).path
    assert "other.h5 repeats 2 episodes of one.h5" in replaycli.merge([one, other], "merged.h5").warnings[0]
    known = Fingerprints([one])
    assert known.match(ROWS, fields, iter([block])) == ((one,), True)
    assert known.match(ROWS, fields, iter([replaycli.open(one)[:]])) is None


def test_text_does_not_join_numbers():
    paths = [write("one.h5", task=("a",)), write("other.h5", seed=1, extra={"task": np.zeros(ROWS, np.int32)})]
    with pytest.raises(InputError, match=r"task is text \(int32\) in one.h5 but int32 in other.h5; .*--pin text="):
        replaycli.open(paths)
    assert "'task = int32(task)' drops the text" in run("merge", *paths, "-o", "merged.h5").stderr
    assert "task" not in replaycli.merge(paths, "merged.h5", common_fields=True).fields


@pytest.mark.campaign
def test_tables_that_outgrow_their_dtype_or_the_limit():
    paths = [write(f"{n}.h5", seed=n, dtype=np.int8, task=tuple(f"{n}.{k}" for k in range(100))) for n in range(2)]
    with pytest.raises(InputError, match="`replaycli merge` widens it"):
        replaycli.open(paths)
    with replaycli.limits(labels=150), pytest.raises(InputError, match="task has too much distinct text"):
        replaycli.merge(paths, "merged.h5")
    assert replaycli.merge(paths, "merged.h5").fields["task"].dtype == np.int32
    assert text("merged.h5", "task", [5, 6]) == ["0.5", "1.0"]


def test_merging_fills_text_and_gives_partners_one_table():
    one, other = write("one.h5", room=("hall",), next_room=("hall",)), write("other.h5", seed=1, room=("attic", "hall"))
    fields = replaycli.merge([one, other], "merged.h5", fill_fields=True).fields
    assert fields["room"].labels == fields["next_room"].labels == ("hall", "attic", "")
    assert text("merged.h5", "room", [0, 6, 7]) == ["hall", "attic", "hall"]
    assert text("merged.h5", "next_room") == ["hall"] * ROWS + [""] * ROWS
    assert replaycli.open("merged.h5")[:]["next_room_known"].tolist() == [True] * ROWS + [False] * ROWS


def test_names_in_another_order_are_merged_by_name():
    def described(order):
        space = parse_space(f"Box({order}, 9)")
        return {"card": {"observation_space": space}, "values": {"normalization/observations/mean": np.array(order)}}

    one = write("one.h5", names=("x", "y", "z"), metadata=described([1, 2, 3]))
    other = write("other.h5", seed=1, names=("z", "x", "y"), metadata=described([3, 1, 2]))
    with pytest.raises(InputError, match=r"other.h5 has the dimensions of observations in another order.*merge"):
        replaycli.open([one, other])
    merged = replaycli.merge([one, other], "merged.h5")
    assert not merged.warnings and any("joined by name" in note for note in merged.notes)
    buffer = replaycli.open("merged.h5")
    assert buffer.card["observation_space"]["low"] == [1, 2, 3]
    for name in ("observations", "next_observations"):
        assert buffer.fields[name].names == ("x", "y", "z")
        np.testing.assert_array_equal(buffer[ROWS:][name], replaycli.open(other)[:][name][:, [1, 2, 0]])


@pytest.mark.campaign
def test_other_names_are_dropped_and_lone_ones_kept():
    paths = [write(f"{n}.h5", seed=n, names=names) for n, names in enumerate([tuple("xyz"), None, tuple("pqr")])]
    assert replaycli.open(paths[:2]).fields["observations"].names == ("x", "y", "z")
    with pytest.warns(UserWarning, match=r'unlike names.*\["x", "y", "z"\] in 0.h5, \["p", "q", "r"\] in 2.h5'):
        assert replaycli.open(paths).fields["next_observations"].names is None
    assert len(replaycli.convert(paths, "all.h5").warnings) == 1
    assert replaycli.merge(["all.h5", paths[0]], "again.h5").fields["observations"].names is None


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("cards", "kept", "warning"),
    [
        ([HOPPER, HOPPER | {"ref_min_score": -20}], HOPPER, None),
        ([HOPPER | {"licence": "MIT"}, {}], HOPPER, None),
        ([HOPPER, {"env_id": "Walker2d-v5"}], {}, 'env_id is "Hopper-v5" in 0.h5, "Walker2d-v5" in 1.h5'),
        ([HOPPER, {"env_spec": {"id": "Walker2d-v5"}}], {}, None),
        ([{"fps": 30, "site": "a"}, {"fps": 30, "site": "b"}], {"fps": 30}, 'site is "a" in 0.h5, "b" in 1.h5'),
    ],
)
def test_cards_keep_what_agrees(cards, kept, warning):
    paths = [write(f"{n}.h5", seed=n, metadata={"card": card}) for n, card in enumerate(cards)]
    assert replaycli.open(paths).card == kept
    for join in (replaycli.merge, replaycli.convert):
        result = join(paths, "joined.h5", force=True)
        assert [warning in one for one in result.warnings] == [True] * bool(warning)
        metadata = replaycli.open("joined.h5").metadata
        assert metadata.card == kept
        for number, card in enumerate(cards):
            own = kept | json.loads(metadata.values.get(f"inputs/{number}/dataset_card", "{}"))
            assert {key: value for key, value in own.items() if value is not None} == card


@pytest.mark.campaign
def test_files_that_were_joined_without_source_ids_still_have_their_say():
    paths = [write(f"{n}.h5", seed=n, metadata={"card": {"env_id": env}}) for n, env in enumerate("ab")]
    replaycli.convert(paths, "both.h5")
    replaycli.merge(["both.h5", write("2.h5", seed=2, metadata={"card": HOPPER})], "merged.h5")
    assert replaycli.open("merged.h5").card == {}


@pytest.mark.campaign
@pytest.mark.parametrize("seed", range(40))
def test_merging_in_steps_is_as_merging_at_once(seed):
    rng = np.random.default_rng(seed)
    cards = [{}, HOPPER, {"env_id": "Hopper-v5", "licence": "MIT"}, {"env_id": "Ant-v5", "licence": "MIT", "fps": 20}]
    paths = [
        write(
            f"{n}.h5",
            seed=n,
            names=[None, tuple("xyz"), tuple("zyx"), tuple("pqr")][rng.integers(4)],
            metadata={"card": cards[rng.integers(4)]},
            **{"task": tuple(rng.permutation(list("abcde"))[:3].tolist())} if rng.random() < 0.7 else {},
        )
        for n in range(4)
    ]
    stepped = paths[0]
    for number, path in enumerate(paths[1:]):
        stepped = replaycli.merge([stepped, path], f"step{number}.h5", fill_fields=True).path
    found, expected = replaycli.open(stepped), replaycli.open(replaycli.merge(paths, "once.h5", fill_fields=True).path)
    assert_same_rows(found[:], expected[:])
    assert list(map(vars, found.fields.values())) == list(map(vars, expected.fields.values()))
    assert replace(found.metadata, history=()) == replace(expected.metadata, history=())
