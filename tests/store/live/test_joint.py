"""Rows of several agents, objectives or constraints, and values whose length varies."""

import pickle

import numpy as np
import pytest

import replaycli
from replaycli.schema import known_name
from tests.store.live.support import put, row
from tests.support import assert_same_rows

SIZES = {"red": 2, "blue": 3, "green": 3}
AGENTS = tuple(SIZES)
NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
SPACES = {
    "observations": {agent: ((size,), "float32") for agent, size in SIZES.items()},
    "actions": dict.fromkeys(AGENTS, "int64"),
}


def episode(lives, truncated=(), joins=None, seed=0):
    """The steps of a PettingZoo parallel loop, in which each agent leaves after its number of steps."""
    rng, joins = np.random.default_rng(seed), dict.fromkeys(lives, 0) | (joins or {})
    states = {agent: rng.random(SIZES[agent], np.float32) for agent in lives if not joins[agent]}
    for step in range(max(lives.values())):
        acting = [agent for agent in lives if joins[agent] <= step < lives[agent]]
        seen = [*acting, *(agent for agent in lives if joins[agent] == step + 1)]
        after = {agent: rng.random(SIZES[agent], np.float32) for agent in seen}
        leaving = {agent: lives[agent] == step + 1 for agent in seen}
        yield (
            states,
            {agent: int(rng.integers(1, 5)) for agent in acting},
            {agent: rng.normal() for agent in seen},
            after,
            {agent: leaves and agent not in truncated for agent, leaves in leaving.items()},
            {agent: leaves and agent in truncated for agent, leaves in leaving.items()},
        )
        states = dict(after)


def lasting(steps, **options):
    return list(episode(dict.fromkeys(AGENTS, steps), **options))


def play(live, steps):
    for step in steps:
        live.add(*step)
    return live


def assert_holds(buffer, steps):
    """Each row against its step, one agent at a time."""
    assert len(buffer) == len(steps)
    assert buffer.card["agents"] == list(AGENTS)
    assert buffer.fields["reward_parts"].names == buffer.fields["terminal_parts"].names == AGENTS
    for number, step in enumerate(steps):
        found, given = buffer[number], dict(zip(NAMES, step, strict=True))
        for group in ("observations", "actions", "next_observations"):
            for agent in AGENTS:
                assert (found[f"{group}/{agent}"] == given[group].get(agent, 0)).all()
                assert found.get(known_name(f"{group}/{agent}"), True) == (agent in given[group])
        assert found["reward_parts"].tolist() == [given["rewards"].get(agent, 0) for agent in AGENTS]
        assert found["rewards"] == pytest.approx(sum(given["rewards"].values()))
        ended, late = given["terminals"], given["timeouts"]
        assert found["terminal_parts"].tolist() == [ended.get(agent, True) for agent in AGENTS]
        assert found["terminals"] == all(ended.values())
        assert found["timeouts"] == (any(late.values()) and all(ended[agent] or late[agent] for agent in late))
        stored = found.get("timeout_parts", [found["timeouts"]] * len(AGENTS))
        assert list(stored) == [late.get(agent, found["timeouts"]) for agent in AGENTS]


def stacked(steps):
    """Steps that have the same agents, as arrays with a leading axis."""
    return {
        name: {agent: np.array([step[place][agent] for step in steps]) for agent in steps[0][place]}
        for place, name in enumerate(NAMES)
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def test_agents_that_stay_need_no_further_fields(path):
    steps = lasting(3) + lasting(2, truncated=AGENTS)
    with replaycli.create(path) as live:
        for step in steps:
            live.add(**dict(zip(NAMES, step, strict=True)), infos={agent: {} for agent in AGENTS})
    with replaycli.open(path) as buffer:
        assert_holds(buffer, steps)
        assert buffer[:]["episode_ids"].tolist() == [0, 0, 0, 1, 1]
        assert not [name for name in buffer.fields if name.endswith("_known") or name == "timeout_parts"]


@pytest.mark.parametrize(
    ("truncated", "differ"), [((), False), (("green",), False), (("red",), True), (("red", "green"), True)]
)
def test_agents_that_leave(path, truncated, differ):
    steps = lasting(2, truncated=AGENTS) + list(episode({"red": 2, "blue": 3, "green": 5}, truncated)) + lasting(2)
    with replaycli.create(path, 20) as live:
        assert_holds(play(live, steps), steps)
    with replaycli.open(path) as buffer:
        assert_holds(buffer, steps)
        assert buffer[:]["episode_ids"].tolist() == [0] * 2 + [1] * 5 + [2] * 2
        assert ("timeout_parts" in buffer.fields) == differ
    assert replaycli.validate(path)["errors"] == 0


@pytest.mark.parametrize("options", [{"card": {"agents": AGENTS}}, {"fields": SPACES | {"rewards": "float64"}}])
def test_an_agent_that_was_named_may_join_later(path, options):
    steps = list(episode({"red": 5, "blue": 5, "green": 4}, joins={"green": 2}))
    with replaycli.create(path, 20, **options) as live:
        sampler = replaycli.UniformSampler(play(live, steps[:1]), replace=False)
        follower = pickle.loads(pickle.dumps(live))
        assert len(sampler.sample(1)["rewards"]) == 1
        assert_holds(play(live, steps[1:]), steps)
        assert_holds(follower, steps)
        batch = sampler.sample(5)
        assert_same_rows({name: batch[name] for name in live.fields}, live.by_serial(batch["indices"]))


@pytest.mark.parametrize("rewards", ["float64", ((3,), "float64"), dict.fromkeys(AGENTS, "int32")])
@pytest.mark.parametrize("closed", [True, False])
def test_declared_fields_and_resuming(path, rewards, closed):
    steps = list(episode({"red": 1, "blue": 3, "green": 2}))
    fields = SPACES | {"rewards": rewards}
    with replaycli.create(path, 20, fields=fields) as live:
        play(live, steps)
        (unclosed := path.with_name("killed.h5")).write_bytes(path.read_bytes())
    with replaycli.create(path if closed else unclosed, fields=fields, resume=True) as live:
        backwards = [[dict(reversed(value.items())) for value in step] for step in steps]
        assert_holds(play(live, backwards), steps * 2)


def test_extend_and_add_step_store_what_add_does(path):
    steps = lasting(4, truncated=("red",))
    with replaycli.create(path) as live:
        live.extend(**stacked(steps))
        assert_holds(live, steps)
    other = lasting(4, seed=1)
    with replaycli.create(path, force=True) as live:
        for pair in zip(steps, other, strict=True):
            live.add_step(**stacked(pair))
        assert_holds(live, steps + other)


def test_an_agent_may_be_absent_from_a_block(path):
    steps = list(episode({"red": 2, "blue": 4, "green": 4}))
    del steps[2][0]["red"]
    with replaycli.create(path) as live:
        live.extend(**stacked(steps[:2]))
        live.extend(**stacked(steps[2:]))
        assert_holds(live, steps)


def test_the_rows_of_another_buffer_keep_their_agents(path):
    steps = list(episode({"red": 1, "blue": 3, "green": 2}, truncated=("red",)))
    with replaycli.create(path) as first, replaycli.create(path.with_name("copy.h5")) as second:
        second.extend(play(first, steps))
        assert_same_rows(second[:], first[:])
        second.add(**first[0])
        assert_holds(play(second, steps), steps + steps[:1] + steps)


def test_an_absent_agent_has_fillers_in_all_of_its_fields(path):
    with replaycli.create(path, card={"agents": ["red", "team/blue"]}) as live:
        for agent in ("red", "team/blue"):
            states = {agent: {"place": [0.5, 1.5], "legal": [True, True]}}
            live.add(states, {agent: "up"}, {agent: 1}, states, {agent: False})
        rows, labels = live[:], live.fields["actions/team/blue"].labels
    assert rows["observations/team/blue/place"].tolist() == [[0, 0], [0.5, 1.5]]
    assert rows["observations_red_legal_known"].tolist() == [True, False]
    assert [labels[code] for code in rows["actions/team/blue"]] == ["", "up"]


def test_alike_agents_are_the_first_axis(path):
    states = np.ones((3, 6), np.float32)
    with replaycli.create(path) as live:
        live.add(states, [1, 2, 3], [0, 1, 2], states, [False, True, False], costs=[-5, 1, 2])
        live.add(states, [1, 2, 3], [0.5, 1, 2], states, True, costs=[-1, 0, 0])
        live.extend(**{name: live[:][name] for name in live.fields if not name.startswith("episode_")})
        assert live.card["agents"] == list(live.fields["cost_parts"].names) == ["agent_0", "agent_1", "agent_2"]
        rows = live[:2]
        assert (rows["rewards"].tolist(), rows["costs"].tolist(), len(live)) == ([3, 3.5], [3, 0], 4)
        assert rows["terminal_parts"].tolist() == [[False, True, False], [True] * 3]
        assert rows["terminals"].tolist() == [False, True]


def test_a_list_of_unlike_agents_is_a_group(path):
    states = [np.ones(2), np.ones(3)]
    with replaycli.create(path) as live:
        for _ in range(2):
            live.add(states, [0, 1], [1.0, 2.0], states, [False, False])
        assert live[:]["observations/1"].tolist() == [[1, 1, 1]] * 2


def test_tuples_of_a_block_have_a_member_for_each_agent(path):
    states, rewards = (np.ones((2, 4)), np.ones((2, 5))), (np.array([1.0, 2.0]), np.array([10.0, 20.0]))
    with replaycli.create(path) as live:
        live.extend(
            observations=states, actions=[0, 1], rewards=rewards, next_observations=states, terminals=[False, True]
        )
        assert live[:]["reward_parts"].tolist() == [[1, 10], [2, 20]]


def test_declared_flags_take_one_for_all(path):
    with replaycli.create(
        path, fields={"observations": ((3,), "f4"), "actions": "i8", "terminals": ((2,), bool)}
    ) as live:
        live.add(observations=[0, 0, 0], actions=0, next_observations=[0, 0, 0], terminals=True)
        assert live[0]["terminal_parts"].tolist() == [True, True]


def test_objectives_and_constraints_are_no_agents(path):
    with replaycli.create(path, 10, partition_capacity=5) as live:
        for number, heat in enumerate([-2, 3]):
            live.add(**row(number) | {"rewards": np.float32([1, 2]), "costs": {"heat": heat, "speed": -4}})
        assert "agents" not in live.card
        assert live.fields["reward_parts"].names == ("reward_0", "reward_1")
        assert live.fields["cost_parts"].names == ("heat", "speed")
        assert (live[:]["rewards"].tolist(), live[:]["costs"].tolist()) == ([3, 3], [0, 3])
        assert replaycli.UniformSampler(live, where="costs > 0").sample(1)["cost_parts"].tolist() == [[3, -4]]
        with pytest.raises(replaycli.UsageError, match="its parts in this buffer are heat, speed"):
            live.add(**row(2) | {"rewards": [1, 2], "costs": {"heat": 0}})


def test_only_the_flag_for_all_ends_an_episode_of_turns(path):
    both, red, goes_on = {"red": 1.0, "blue": 1.0}, {"red": 1.0}, {"__all__": False}
    with replaycli.create(path) as live:
        live.add(both, both, both, red, goes_on, goes_on)
        live.add(red, red, red, red, goes_on | {"red": True}, goes_on)
        live.add(red, {}, {}, {"blue": 1.0}, {"__all__": True}, goes_on)
        assert live[:]["terminal_parts"].tolist() == [[False, True], [True, False], [True, True]]
        assert live[:]["terminals"].tolist() == [False, False, True]


def test_a_step_with_no_agent_left_is_terminal(path):
    with replaycli.create(path) as live:
        first, second = lasting(2)
        play(live, [first]).add(second[0], {}, {}, {}, {}, {})
        assert live[1]["terminals"]
        assert live[1]["observations/red"].tolist() == second[0]["red"].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"rewards": {"pink": 1.0}},
            "rewards has pink, but this buffer's agents are red, blue, green.*possible_agents",
        ),
        ({"terminals": {"pink": False}}, "terminals has pink"),
        ({"actions": {"red": 1, "pink": 1}}, "actions has pink"),
        ({"rewards": 1.0}, r"rewards needs a vector or a dict.*3 parts \(red, blue, green\)"),
        ({"rewards": [1.0, 2.0]}, r"a value for each of red, blue, green, so the shape \(3,\), not \(2,\)"),
        ({"rewards": {"red": [1.0, 2.0]}}, r"rewards\['red'\] must be one number"),
        ({"rewards": {"red": None}}, r"rewards\['red'\] must hold numbers"),
        ({"terminals": {"red": 0.5}}, "terminals is bool, which can't hold 0.5"),
        ({"reward_parts": [1, 2, 3]}, "give only one of them"),
        ({"costs": {"red": 1.0}}, "has costs/red, which this buffer does not"),
        ({"actions": {"red": 0.5}}, "actions/red is int64, which can't hold 0.5"),
    ],
)
def test_a_row_that_does_not_fit_changes_nothing(path, change, message):
    steps = lasting(3)
    with replaycli.create(path) as live:
        fields = dict(play(live, steps[:1]).fields)
        with pytest.raises(replaycli.UsageError, match=message):
            live.add(**dict(zip(NAMES, steps[1], strict=True)) | change)
        assert live.fields == fields
        assert_holds(play(live, steps[1:]), steps)


@pytest.mark.parametrize("group", ["observations", "actions", "next_observations"])
def test_a_group_that_is_forgotten_is_not_taken_for_absent_agents(path, group):
    first, second = lasting(2)
    with replaycli.create(path) as live, pytest.raises(replaycli.UsageError, match=f"the row lacks {group}/"):
        play(live, [first]).add(**{name: value for name, value in zip(NAMES, second, strict=True) if name != group})


def test_a_first_row_that_is_refused_names_no_agents(path):
    with replaycli.create(path) as live:
        with pytest.raises(replaycli.UsageError, match="the row lacks next_observations/"):
            live.add(*lasting(1)[0][:3], terminals=dict.fromkeys(AGENTS, False))
        assert (len(put(live, range(3))), live.card) == (3, {})


@pytest.mark.parametrize("change", [{"rewards": [1.0, 2.0]}, {"rewards": {"a": 1.0}}, {"terminals": [True, False]}])
def test_parts_must_come_with_the_first_row(path, change):
    with replaycli.create(path) as live:
        with pytest.raises(replaycli.UsageError, match="keeps parts only if its first row has"):
            put(live, [0]).add(**row(1) | change)
        assert len(live) == 1


def test_keys_are_not_matched_with_parts_that_have_no_names(path):
    with replaycli.create(path) as live:
        live.add(**row(0), reward_parts=[0.5, 0.5], terminal_parts=[False, False])
        with pytest.raises(replaycli.UsageError, match="has no names to match its keys with"):
            live.add(**row(1) | {"rewards": {"a": 1, "b": 2}})
        with pytest.raises(replaycli.UsageError, match="terminals must hold numbers"):
            live.add(**row(1) | {"terminals": {"a": True, "b": False}})
        live.add(**row(1) | {"rewards": [1, 2], "terminals": [True, False]})
        assert (live[1]["rewards"], live[1]["terminal_parts"].tolist()) == (3, [True, False])


@pytest.mark.parametrize(("values", "keywords"), [([0] * 7, {}), ([0] * 5, {"rewards": 1})])
def test_each_value_has_one_place(path, values, keywords):
    with replaycli.create(path) as live, pytest.raises(replaycli.UsageError, match="by position, each once"):
        live.add(*values, **keywords)


@pytest.mark.parametrize("items", [[1, 2], [[1], [2, 3]]])
def test_a_length_that_varies_is_refused_with_the_way_out(path, items):
    with replaycli.create(path) as live:
        live.add(**row(0), items=[1, 2, 3], lengths={"items": 3})
        with pytest.raises(replaycli.UsageError, match=r'pad it with zeros .* pass lengths={"items": n}'):
            live.add(**row(1), items=items)
        live.add(**row(1), items=[1, 2, 0], lengths={"items": 2})
    found = pickle.loads(replaycli.export(path, to="pickle", map="items").path.read_bytes())
    assert [items.tolist() for (items,) in found] == [[1, 2, 3], [1, 2]]
