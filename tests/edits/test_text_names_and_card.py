"""What `set` says of fields and datasets, and how every edit carries that on."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import replaycli
from replaycli import InputError, UsageError
from replaycli.cli.views.history import history_commands
from replaycli.labels import texts_of
from replaycli.schema import Field
from replaycli.store.metadata import Metadata, history_step
from tests.support import make_rows, run, write_blocks

NAMES, TASKS = ("x", "inlet temp", "speed"), ("close", "open", "wait")
SPACES, SCORES = {"observation_space", "action_space"}, {"ref_min_score", "ref_max_score"}
CARD = {"env_id": "Plant-v0", **{key: {"type": "Box"} for key in SPACES}, "ref_min_score": 0, "ref_max_score": 9}
ROWS = make_rows()
STEP = np.arange(33)
ROWS |= {"task": (STEP % 3).astype(np.uint8), "next_task": ((STEP + 1) % 3).astype(np.uint8), "gear": STEP % 2}
ROWS |= {"infos/n": STEP * (STEP > 1), "infos/next_n": STEP + 1, "infos/n_known": STEP > 1, "next_known": STEP < 32}
TEXT = [TASKS[code] for code in ROWS["task"]]


def write(path, rows, **options):
    fields = {name: Field.of(values) for name, values in rows.items()}
    for name, field in fields.items():
        names = NAMES if name.endswith("observations") else None
        fields[name] = replace(field, labels=TASKS if name.endswith("task") else None, names=names)
    attributes = {"infos": {"by": "me"}, "infos/n": {"unit": "m"}, "rewards": {"unit": "$"}}
    metadata = Metadata(card=CARD, attributes=attributes, partition_rule="infos.n > 9 and task != 'wait'")
    return write_blocks(path, fields, [rows], metadata.after(history_step("test", {}, [])), rows=33, **options).path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("words") / "a.h5", ROWS)


class Made(NamedTuple):
    fields: dict
    rows: dict
    metadata: Metadata
    notes: str
    warnings: str

    def text(self, name):
        return texts_of(self.rows[name], self.fields[name].labels).tolist()


@pytest.fixture
def edit(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def made(command="set", given=source, output="out.h5", **options):
        result = getattr(replaycli, command)(given, output, force=True, **options)
        result = result[0] if command == "split" else result
        with replaycli.open(result.path) as buffer:
            return Made(buffer.fields, buffer.read(), buffer.metadata, *map("\n".join, (result.notes, result.warnings)))

    return made


def test_text_is_assigned_and_old_codes_stay(edit):
    made = edit(assignments=["task = 'idle'", "next_task = 'off'", "gear = gear + 0.5"], where="task == 'open'")
    assert made.fields["task"].labels == made.fields["next_task"].labels == (*TASKS, "idle", "off")
    assert made.text("task") == [one.replace("open", "idle") for one in TEXT]
    assert made.text("next_task")[:3] == ["open", "off", "close"]
    assert made.rows["gear"][:5].tolist() == [0, 1.5, 0, 1, 0.5]


@pytest.mark.campaign
def test_text_is_made_copied_and_turned_into_codes(edit):
    texts = [
        "sign = where(rewards > 0, 'gain', 'loss')",
        "copy = task",
        "task = int(task)",
        "next_task = int(next_task)",
    ]
    made = edit(assignments=texts)
    assert made.text("sign") == np.where(ROWS["rewards"] > 0, "gain", "loss").tolist()
    assert made.text("copy") == TEXT and made.fields["task"].labels is None
    assert "does not fit the output's fields" in made.warnings


@pytest.mark.campaign
def test_codes_widen_when_the_table_outgrows_them(edit):
    edit(labels={"task": [*TASKS, *map(str, range(253))]}, output="full.h5")
    made = edit(given="full.h5", assignments="task = 'last'", where="gear == 1")
    assert made.text("task")[:3] == ["close", "last", "wait"]
    assert made.fields["task"].dtype == made.fields["next_task"].dtype == np.int32


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("formula", "names"),
    [("{}[:2]", NAMES[:2]), ("{} * 2", NAMES), ("0", NAMES), ("[{0}[1], {0}[0], {0}[2]]", None), ("sum({})", None)],
)
def test_names_are_kept_remade_or_dropped(edit, formula, names):
    made = edit(assignments=[f"{name} = {formula.format(name)}" for name in ("obs", "next_obs")])
    assert made.fields["observations"].names == made.fields["next_observations"].names == names
    assert CARD.keys() - made.metadata.card.keys() == {"observation_space"}


def test_all_flags_together_and_their_history(edit, source):
    words = ["pos = obs['a,b', 'c']", "--names", 'obs="a,b", c,d', "--names", "at=p,q", "--rename", "pos=at"]
    words += ["--labels", "gear=low,high", "--meta", "fps=30", "--meta", "env_id=", "--meta", "seeds=1=2"]
    assert run("set", source, *words, "-o", "out.h5", "--strict").exit_code == 0
    with replaycli.open("out.h5") as buffer:
        assert buffer.fields["next_observations"].names == ("a,b", "c", "d")
        assert (buffer.fields["at"].names, buffer.fields["gear"].labels) == (("p", "q"), ("low", "high"))
        assert buffer.card == {key: CARD[key] for key in SPACES | SCORES} | {"fps": 30, "seeds": "1=2"}
        command = shlex.split(history_commands(list(buffer.metadata.history), "out.h5")[-1])
    assert run("set", source, *command[3:-1], "again.h5").exit_code == 0
    assert Path("again.h5").read_bytes() == Path("out.h5").read_bytes()


@pytest.mark.campaign
def test_names_and_labels_are_removed(edit):
    made = edit(names={"next_obs": None}, labels="task=", assignments="n = task + 1")
    assert not any(field.labels or field.names for field in made.fields.values())
    assert made.metadata.card == CARD
    assert "the labels of next_task, task are dropped; they were 'close', 'open', 'wait'" in made.notes


def test_all_that_knows_a_name_follows_it(edit):
    edit("normalize", fields="gear", output="scaled.h5")
    made = edit(given="scaled.h5", rename={"infos": "`my log`", "task": "job", "gear": "costs", "costs": "gear"})
    assert made.text("job") == TEXT and made.fields["next_job"].labels == TASKS
    assert made.rows["gear"].tolist() == ROWS["costs"].tolist()
    assert made.rows["my log/n_known"].tolist() == ROWS["infos/n_known"].tolist()
    assert made.metadata.partition_rule == "`my log/n` > 9 and job != 'wait'"
    assert made.metadata.attributes == {"my log": {"by": "me"}, "my log/n": {"unit": "m"}, "rewards": {"unit": "$"}}
    assert set(made.metadata.values) == {"normalization/costs/mean", "normalization/costs/std"}
    assert made.metadata.card == CARD and not made.warnings


@pytest.mark.campaign
def test_an_extra_takes_over_a_role(edit):
    made = edit(drop="rewards", rename={"gear": "rewards", "infos/n": "count"})
    assert made.rows["rewards"].dtype == np.float64 and made.rows["rewards"].tolist() == ROWS["gear"].tolist()
    assert {"count", "next_count", "count_known"} <= made.fields.keys()
    assert "rewards" not in made.metadata.attributes and not SCORES & made.metadata.card.keys()
    assert "absent in 2 rows" in edit(rename={"infos/n": "priorities"}).warnings


@pytest.mark.campaign
def test_observations_move_into_a_group_and_out_again(edit):
    made = edit(rename={"obs": "obs/state", "task": "obs.task"}, output="group.h5")
    assert made.fields["next_observations/state"].names == NAMES and "observation_space" not in made.metadata.card
    assert "text is not normalized" in (scaled := edit("normalize", "group.h5")).notes
    assert scaled.text("observations/task") == edit("noise", "group.h5", std=9, linked=True).text("observations/task")
    made = edit(given="group.h5", rename={"next_obs.task": "next_job"})
    assert made.text("job") == TEXT
    assert made.rows["next_job_known"].tolist() == made.rows["next_known"].tolist() == ROWS["next_known"].tolist()


@pytest.mark.campaign
def test_other_observations_keep_the_placeholders_marked(edit):
    made = edit(assignments=["s = obs[:1]", "next_s = next_obs[:1]"], rename={"obs": "raw", "s": "obs"})
    assert made.fields["next_observations"].names == ("x",) and made.fields["next_raw"].names == NAMES
    assert made.rows["next_known"].tolist() == made.rows["next_raw_known"].tolist() == ROWS["next_known"].tolist()


@pytest.mark.campaign
def test_a_stored_rule_on_the_costs_follows_them_unless_others_take_their_place(edit):
    edit(partition="costs > 0", output="ruled.h5")
    assert edit(given="ruled.h5", rename="costs=harm").metadata.partition_rule == "harm > 0"
    assert edit(given="ruled.h5", rename=["costs=harm", "gear=costs"]).metadata.partition_rule == "costs > 0"


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"names": "obs=a,b"}, "3 dimensions, but --names gives it 2"),
        ({"names": "obs=a,b,a"}, "'a' more than once"),
        ({"names": "obs=a,,b"}, "empty name"),
        ({"names": 'obs=a,"b,c'}, "open quote"),
        ({"names": "obs"}, "takes FIELD=a,b,c"),
        ({"names": "rewards=a"}, "field of vectors"),
        ({"names": "infos=a"}, "is a group"),
        ({"names": {"obs": [1, 2, 3]}}, "list of texts"),
        ({"names": ["obs=a,b,c", "next_obs=c,b,a"]}, "two lists"),
        ({"labels": "gear=low"}, "gear is 1 in row 1"),
        ({"labels": "act=a,b"}, "field of integers"),
        ({"labels": "episode_ids=a,b,c,d"}, "can't hold text"),
        ({"labels": "task=open,close,wait"}, "other rows"),
        ({"meta": "fps=fast"}, "fps takes a finite number"),
        ({"meta": "fps=0"}, "above 0"),
        ({"meta": "env_spec=Hopper"}, "JSON object"),
        ({"meta": ["a=1", "a=2"]}, "twice"),
        ({"rename": "act=moves"}, "every dataset has actions"),
        ({"rename": "gear=rewards"}, "--drop rewards"),
        ({"rename": ["gear=x", "costs=x"]}, "different names"),
        ({"rename": "task=costs", "drop": "costs"}, "task is text"),
        ({"rename": "gear=partition"}, "one flag a row"),
        ({"rename": "episode_ids=unit"}, "can't be renamed"),
        ({"rename": "gear=mask"}, "reserved"),
        ({"rename": "gear="}, "--drop"),
        ({"assignments": "task = 1"}, "its partner task numbers"),
        ({"assignments": "rewards = task"}, "this is text"),
        ({"assignments": "new = 1", "where": "gear == 1"}, r"where\(gear == 1, 1, OTHERWISE\)"),
        ({"assignments": "gear = 'a'", "where": "gear == 1"}, "text in some rows"),
        ({"assignments": "task = 'a'", "where": "gear"}, "true or false"),
        ({"rename": "obs.speed=v"}, "one dimension of observations"),
        ({"where": "gear == 1"}, "replaycli filter"),
    ],
)
def test_refusals(edit, options, problem):
    with pytest.raises((UsageError, InputError, replaycli.ExpressionError), match=problem):
        edit(**options)
    assert not Path("out.h5").exists()


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"meta": {"license": "MIT"}}, "did you mean licence?"),
        ({"meta": {"env-id": None}}, "no env-id to remove; did you mean env_id?"),
        ({"meta": {"ref_max_score": np.float32(-1)}}, "not below"),
        (
            {"labels": {"task": ["wait!", "wait?", "wait"]}, "assignments": "gear = 0", "where": "False"},
            "matches no row",
        ),
        ({"labels": {"task": ["a", "b", "c"]}}, "the partition"),
    ],
)
def test_warnings(edit, options, warning):
    assert warning in edit(**options).warnings


EDITS = [
    ("noise", {"std": 1, "fields": ["act", "rewards"]}, {"action_space", *SCORES}),
    ("normalize", {}, {"observation_space"}),
    ("noise", {"std": 0}, set()),
    ("filter", {"where": "task != 'wait' and obs.speed < 99"}, set()),
    ("split", {"fraction": 0.5, "rest": "rest.h5", "by": "rows", "group": "task"}, set()),
    ("subsample", {"size": 9}, set()),
    ("repair", {}, set()),
    ("set", {"drop": "gear", "assignments": "rewards = float32(rewards)"}, set()),
    ("set", {"assignments": "rewards = 1", "meta": {"ref_max_score": 20}}, {"ref_min_score"}),
    ("set", {"assignments": "act = float64(act)"}, {"action_space"}),
]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize(("command", "options", "lost"), EDITS)
def test_every_edit_carries_what_stays_true(edit, command, options, lost, shards):
    if shards:
        options = options | {"given": write(Path("shards"), ROWS, shard_size=12)}
        options |= (
            {"shard_size": 12, "output": "out"} if command in ("normalize", "split", "repair") else {"output": "out/"}
        )
    made = edit(command, **options)
    assert made.fields["task"].labels == made.fields["next_task"].labels == TASKS
    assert made.fields["observations"].names == made.fields["next_observations"].names == NAMES
    assert CARD.keys() - made.metadata.card.keys() == lost
    assert all(key in made.notes for key in lost)


@pytest.mark.campaign
def test_workers_set_text(edit):
    pytest.importorskip("distributed")
    shards = write(Path("shards"), ROWS, shard_size=12)
    made = edit(given=shards, output="out/", assignments="task = 'idle'", where="gear == 1", rename="task=job", jobs=2)
    assert made.text("job") == np.where(ROWS["gear"] == 1, "idle", TEXT).tolist()


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("command", "options"), [("noise", {"std": 1}), ("normalize", {})])
def test_text_is_no_quantity(edit, command, options):
    with pytest.raises(UsageError, match="holds text"):
        edit(command, fields="task", **options)


@pytest.mark.campaign
def test_statistics_of_other_dimensions_are_refused(edit):
    edit(names={"obs": NAMES[::-1]}, output="other.h5")
    with pytest.raises(InputError, match="they are speed, inlet temp, x"):
        edit("normalize", stats_from="other.h5")


def test_a_merge_does_not_bring_back_what_an_edit_made_untrue(edit, source):
    edit(output="scaled.h5", assignments=["rewards = rewards * 100"])
    card = edit("merge", [source, "scaled.h5"]).metadata.card
    assert card.keys() == CARD.keys() - SCORES


def test_a_merge_keeps_the_codes_that_the_action_space_is_about(edit):
    for name, labels, meta in (("log.h5", ["a", "b"], ""), ("env.h5", ["b", "a"], "Discrete(2)")):
        edit(output=name, assignments=["act = int32(gear)"], labels={"act": labels}, meta={"action_space": meta})
    assert edit("merge", ["log.h5", "env.h5"]).fields["actions"].labels == ("b", "a")
