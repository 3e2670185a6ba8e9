"""The names that people give to fields and to their buffers' counters, and the keys of our own exports."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

# Besides format 1's fields, a column may have one of these roles, from which the flags are worked out.
DONES = "dones"
MASKS = "masks"
CONTINUES = "continues"
EPISODE_STARTS = "episode_starts"
EPISODE_ENDS = "episode_ends"
EPISODE_LABELS = "episode_labels"
CONSTRAINT = "rewards+costs"
DROPPED = "-"
# Stored under this name, as any extra is. Beside episode ids, it also orders their rows.
STEP = "step"
VECTOR_ROLES = ("observations", "next_observations", "actions")
TERMINAL_ROLES = ("terminals", DONES, MASKS)
END_ROLES = (*TERMINAL_ROLES, "timeouts", CONTINUES, EPISODE_STARTS, EPISODE_ENDS)
FLAG_ROLES = (*END_ROLES, "next_known", "partition")
INVERTED_ROLES = (MASKS, CONTINUES)
NUMBER_ROLES = ("rewards", "costs", "priorities", CONSTRAINT)

# Written as `stem` gives them. Where a file has several for one role, the earliest here wins.
SYNONYMS = {
    "observations": "observation ob obse o state s curob currob currentob currentobservation curstate currstate "
    "currentstate lastob prevob oldob prevstate previousstate oldstate laststate prestate statefeature "
    "frame image screen x",
    "next_observations": "ns sp sprime stateprime obprime poststate resultstate successor successorstate",
    "actions": "action act ac a control u",
    "rewards": "reward rew r rwd",
    "costs": "cost constraint violation constraintviolation c",
    "terminals": "terminal terminated termination terminate isterminal isstateterminal donenomax donebool term dw "
    "dead absorbing",
    DONES: "done d isdone t",
    MASKS: "notdonenomax notdone nonterminal notterminal mask donemask nonfinal continue cont discount",
    "timeouts": "timeout truncated truncation trunc timelimit timelimittruncated istruncated",
    EPISODE_STARTS: "episodestart isfirst first firststep firsttimestep start isinit",
    EPISODE_ENDS: "episodeend episodeterminal islast last endofepisode donefloat",
    CONTINUES: "notepisodeend",
    EPISODE_LABELS: "episodeid episodeindex episodeidx episode epid epsid trajid trajectoryid trajindex mdpid "
    "episodenumber episodenum episodeno ep trajectory traj",
    "priorities": "priority prioritie prio",
    "next_known": "nextknown",
    "partition": "partition",
}
_STEMS = {role: list(dict.fromkeys(words.split())) for role, words in SYNONYMS.items()}
_ROLE_OF_STEM = {word: role for role, words in _STEMS.items() for word in words}
_PADDING_WORDS = {
    *(
        "buf",
        "bufs",
        "buff",
        "buffs",
        "buffer",
        "memory",
        "mem",
        "batch",
        "list",
        "array",
        "arr",
        "data",
        "storage",
        "store",
    ),
    *("history", "hist", "all", "np", "tensor", "b", "mb", "expert", "replay", "seq", "flag", "flags"),
}
_OUTCOMES = ("actions", "rewards", "terminals", DONES)
_TIMED = {"t": ("observations", *_OUTCOMES), "0": ("observations", *_OUTCOMES), "1": _OUTCOMES}
_NEXT_MARK = re.compile(r"^(?:next|new|nxt|n)(.+)$|^(.+?)(?:next|new|prime|tp1|t1|tplus1|2)$")

# What a bandit's observations are called. Beside other observations, these are something else.
CONTEXT_STEMS = ("context", "feature", "contextfeature", "userfeature")
PROPENSITY_STEMS = ("propensity", "propensityscore", "pscore", "prob", "probability", "actionprob", "logprob")
USUAL_SLOTS = 5
INFO_NAMES = ("info", "infos")
STEP_STEMS = ("step", "episodestep", "timestep", "t", "stepid", "stepindex", "stepidx", "stepnumber", "sequencenumber")
TIME_STEMS = ("time", "timestamp", "datetime", "date", "ts")
# These count the steps only where they rise evenly.
COUNTER_STEMS = (
    *("turn", "tick", "frame", "frameindex", "frameidx", "frameid", "framenumber", "round", "sequence", "visit"),
    *("globalstep", "totalstep", "envstep", "iteration", "seq", "hour", "day", "week"),
)
ORDER_STEMS = (*STEP_STEMS, *COUNTER_STEMS, *TIME_STEMS)
# What has steps of its own, so that no episode goes on from one to another.
_RUN_WORDS = {
    *("unit", "run", "session", "user", "patient", "subject", "trial", "batch", "game", "device", "machine", "agent"),
    *("env", "worker", "seed", "actor", "vehicle", "robot", "stay", "ticker", "symbol", "pid"),
}
_ID_WORDS = ("id", "idx", "index", "no", "nr", "num", "number", "name")
# A column without a heading, such as pandas' index, as we and pandas call it.
UNNAMED = re.compile(r"unnamed_\d+|Unnamed: \d+")

SURE_CURSOR_NAMES = (
    *("nextidx", "nextindex", "position", "pos", "ptr", "pointer", "cursor", "insertionidx", "write", "writeidx"),
    *("writeindex", "writepos", "datapointer", "memcntr", "memorycounter", "memcounter", "memctr", "bufferindex"),
)
# The rest often count something else.
CURSOR_NAMES = (
    *SURE_CURSOR_NAMES,
    *("top", "head", "currentidx", "currentindex", "curidx", "idx", "index", "cntr", "counter", "count", "addcount"),
)
SIZE_NAMES = (
    *("size", "crtsize", "cursize", "currentsize", "realsize", "nentries", "numentries", "numinbuffer", "count"),
    *("length", "len", "memcntr", "cntr", "counter", "numtransitions", "numsamples", "addcount", "filled"),
    *("currsize", "memorycounter", "memcounter", "memctr"),
)
CAPACITY_NAMES = ("capacity", "maxsize", "buffersize", "memsize", "maxlen", "maxbuffersize", "limit", "memorysize")
FULL_NAMES = ("full", "isfull", "bufferfull", "filled", "wrapped")
ALPHA_NAMES = ("alpha", "peralpha", "probalpha", "priorityalpha", "prioalpha", "priorityexponent", "pera", "a")
# Without a plural's s.
LENGTH_NAMES = (
    *("length", "len", "eplen", "eplength", "episodelength", "episodelen", "numstep", "nstep", "numsample"),
    *("trajlen", "trajlength", "size"),
)
VALIDITY_NAMES = ("valid", "valids", "filled", "attentionmask", "paddingmask", "validmask")
# These mark padding only if nothing else is set there.
PADDING_NAMES = ("mask", "masks", "pad", "padded", "padding", "ispad")
FINAL_STATE_STEMS = ("lastob", "finalob", "terminalob", "laststate", "finalstate", "finalobservation")
INDEX_WORDS = ("len", "end", "start", "indice", "index", "idx", "split", "boundar", "offset")
VIOLATION_WORDS = re.compile(r"violat|unsafe|constraint|danger|crash|collision|fail")
RARE_WORDS = re.compile(rf"goal|succe|positive|(?<![a-z])pos(?![a-z])|rare|good|important|{VIOLATION_WORDS.pattern}")

# The keys under which an export describes itself, for `convert` to find.
HISTORY_KEY = "replaycli_history"
DERIVED_KEY = "replaycli_derived"
"""In D4RL's `metadata/`: the dataset that was added for another tool's loader, and is no field."""
SPARE_KEY = "replaycli_spare_infos"
"""In Minari's HDF5 file, as JSON: the infos whose `first` or `last` value only makes up Minari's length."""


def bare_name(name: str) -> str:
    """`nextidx` for `_next_idx`, `nextIdx` and `_Buffer__next_idx`."""
    return re.sub(r"[^a-z0-9]", "", name.strip("_").rpartition("__")[2].lower())


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def names_runs(name: str) -> bool:
    """Whether a heading, such as `worker` or `userId`, names what has steps of its own."""
    words = [word for word in _words(name) if word not in _ID_WORDS]
    return 0 < len(words) < 3 and words[-1] in _RUN_WORDS and words[0] != "per" and words != ["user", "agent"]


def names_agents(name: str) -> bool:
    return [word for word in _words(name) if word not in _ID_WORDS] in (["agent"], ["player"])


def names_ids(name: str) -> bool:
    return names_runs(name) or "id" in _words(name)


@lru_cache(maxsize=4096)
def stem(name: str) -> str:
    """A name without its case, plurals, and words such as `buf`: `nextob` for `next_obs_buf`."""
    words = _words(name.strip("_").rpartition("__")[2])
    words = [word for word in words if word not in _PADDING_WORDS] or words
    return "".join(word[:-1] if len(word) > 2 and word.endswith("s") else word for word in words)


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """The role that a name suggests, if any."""
    # What follows the action, as LeRobot and TorchRL spell it; and the cost in flattened infos.
    word = stem(re.sub(r"^next\.(?=(reward|done|terminated|truncated)$)|^infos?[._](?=cost$)", "", name))
    # A time index may follow: s_t, obs0, terminals1.
    if word not in _ROLE_OF_STEM and _ROLE_OF_STEM.get(word[:-1]) in _TIMED.get(word[-1:], ()):
        word = word[:-1]
    role = _ROLE_OF_STEM.get(word)
    if role == "observations" and name.endswith("_") and not name.startswith("_"):
        return "next_observations"
    if role is None and (marked := _NEXT_MARK.match(word)):
        return "next_observations" if _ROLE_OF_STEM.get(marked[1] or marked[2]) == "observations" else None
    return role


def roles_of(names: Iterable[str]) -> dict[str, list[str]]:
    """For each role, the names that suggest it, likeliest first."""
    names = list(names)
    # MADDPG's `obs_n` has a value for each of n agents.
    plural = {name.removesuffix("_n"): name for name in names if name.endswith("_n")}
    # Beside an action of its own, `reward_n` is an n-step return.
    if len(plural) > 2 and "actions" in map(role_of, plural) and "actions" not in map(role_of, names):
        singular = roles_of([*(name for name in names if not name.endswith("_n")), *plural])
        return {role: [name if name in names else plural[name] for name in own] for role, own in singular.items()}
    # Two numbers may be a time and the next. More count cameras or agents, of which only the first has a role.
    series: dict[str, list[str]] = {}
    for name in sorted((name for name in names if stem(name)[-1:].isdigit()), key=stem):
        series.setdefault(stem(name).rstrip("0123456789"), []).append(name)
    later = {name for members in series.values() if len(members) > 2 for name in members[1:]}
    names = [name for name in names if name not in later]
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=_rank):
        if (role := role_of(name)) is not None:
            found.setdefault(role, []).append(name)
    # `obs1` follows `obs0`, but comes before `obs2`.
    numbered = [name for name in names if stem(name).endswith("1") and role_of(stem(name)[:-1]) == "observations"]
    if numbered:
        found.setdefault("next_observations" if "observations" in found else "observations", []).extend(numbered)
    if "observations" not in found and (contexts := [name for name in names if stem(name) in CONTEXT_STEMS]):
        found["observations"] = contexts
    return found


def _rank(name: str) -> int:
    words = _STEMS.get(role_of(name) or "", [])
    return words.index(stem(name)) if stem(name) in words else len(words)


def safe_names(keys: Iterable[str]) -> dict[str, str]:
    """A `safe_name` for each key, no two alike, whatever order the keys come in."""
    names: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (safe_name(key) != key, key)):
        names[unused_name(safe_name(key), lambda name: name in names)] = key
    return {key: name for name, key in names.items()}


def safe_name(name: str) -> str:
    """A key from a file as one part of an HDF5 path."""
    name = re.sub(r"[/\0]", "_", name).encode(errors="replace").decode()
    return name if name.strip(".") else f"_{name}"


def unused_name(name: str, is_taken: Callable[[str], object]) -> str:
    """The name, with underscores added until it is not taken."""
    while is_taken(name):
        name += "_"
    return name


def clashes(name: str, taken: Iterable[str]) -> bool:
    """Whether an HDF5 path is one of those taken, or lies inside or above one."""
    return any(name == other or name.startswith(f"{other}/") or other.startswith(f"{name}/") for other in taken)
