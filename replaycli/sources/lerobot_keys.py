"""LeRobot's keys and paths, and their usual roles. They lie apart from its reader, which `export` need not load."""

from collections.abc import Collection

from replaycli.sources.names import DONES, safe_name

INFO_PATH, TASKS_PATH, EPISODES_FOLDER = "meta/info.json", "meta/tasks.parquet", "meta/episodes"
EXPORT_PATH = "meta/replaycli.json"
"""What an export says of itself. Beside the usual keys, `roles` and `shapes` give each feature's field and shape."""

TIMESTAMP, EPISODE, TASK_INDEX, TASK = "timestamp", "episode_index", "task_index", "task"
REWARD, DONE, TRUNCATED, TERMINATED = "next.reward", "next.done", "next.truncated", "next.terminated"


def usual_roles(keys: Collection[str]) -> dict[str, str]:
    """For those that have one. That of a member of a group has its path, as in `observations/images/top`."""
    roles = {REWARD: "rewards", DONE: DONES, TRUNCATED: "timeouts", TERMINATED: "terminals"}
    action = next((key for key in ("action", "actions") if key in keys), None)
    roles |= {action: "actions"} if action else _group("actions", keys)
    return {key: role for key, role in roles.items() if key in keys} | _group("observations", keys)


def _group(name: str, keys: Collection[str]) -> dict[str, str]:
    """Dots divide a path, unless that would make one key the group of another."""
    own = [key for key in keys if key.partition(".")[0] in (name, name[:-1])]
    if len(own) == 1:
        return {own[0]: name}
    rests = {key: key.partition(".")[2] or key for key in own}
    rests = rests if len({*rests.values()}) == len(own) else {key: key for key in own}
    groups = {rest for rest in rests.values() if any(other.startswith(f"{rest}.") for other in rests.values())}

    def path(rest: str) -> list[str]:
        return [rest] if any(rest.startswith(f"{group}.") for group in groups) else rest.split(".")

    return {key: "/".join([name, *map(safe_name, path(rest))]) for key, rest in rests.items()}
