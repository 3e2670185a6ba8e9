"""RLlib's recorded steps, whose `t` is no flag, and whose `prev_actions` and `prev_rewards` are only extras."""

from dataclasses import replace

import numpy as np

from replaycli.sources.columns import slices
from replaycli.sources.layout import ReadOptions
from replaycli.sources.names import DONES, EPISODE_LABELS
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.values import is_array

REQUIRED = ("eps_id", "obs", "new_obs", "actions")
ROLES = {
    **{"obs": "observations", "new_obs": "next_observations", "actions": "actions", "rewards": "rewards"},
    **{"terminateds": "terminals", "truncateds": "timeouts", "dones": DONES, "eps_id": EPISODE_LABELS},
}
AGENT_KEYS = ("agent_index", "agent_id")


def recognises(saved: Container) -> bool:
    ids = saved.get("eps_id")
    return saved.has(*REQUIRED) and is_array(ids) and len(ids.shape) == 1


def read(saved: Container, options: ReadOptions) -> Table:
    table = table_of_columns(saved.members, saved.where).described_as("an RLlib recording")
    roles = {key: (role, "its name") for key, role in ROLES.items() if key in table.slots}
    if "t" in table.slots:
        roles["t"] = ("t", "RLlib's step")
    table = replace(table, known_roles=roles)
    if not {"terminateds", "truncateds"} <= roles.keys() and "dones" in roles:
        table = table.with_fact("no_time_limits")
    agents = next((slot for key in AGENT_KEYS if (slot := table.slots.get(key)) and slot.is_scalar), None)
    return _with_episode_of_each_agent(table, agents) if agents and _varies(agents) else table


def _varies(slot: Slot) -> bool:
    return any((rows != slot.column[:1]).any() for _, rows in slices(slot.column))


def _with_episode_of_each_agent(table: Table, agents: Slot) -> Table:
    """Agents that share a policy share their episode's id too, though each has a trajectory of its own."""
    episode, agent = (np.unique(slot.column[:], return_inverse=True)[1] for slot in (table.slots["eps_id"], agents))
    table = replace(table, known_roles={**table.known_roles, "eps_id": ("eps_id", "shared by an episode's agents")})
    numbers = Slot("trajectory", {"": episode.reshape(-1) * (agent.max() + 1) + agent.reshape(-1)})
    return table.with_slot(numbers, EPISODE_LABELS, f"eps_id and {agents.label}")
