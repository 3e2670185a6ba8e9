"""Describes what a program can rely on, and finds what an earlier description has that a later one lacks.

A description has a section for each function, object, command and JSON document. A section has an entry for each
parameter, attribute, flag or key, with its traits. Everything is reached as a user reaches it, so modules may move.
"""

import dataclasses
import inspect
import json
import pickle
import zipfile
from pathlib import Path

import typer

import replaycli
from tests.support import DATA, app, make_rows, run

PROTOCOLS = ("__len__", "__getitem__", "__iter__", "__enter__", "__exit__")
SETTABLE = ("alpha", "beta", "fraction")
# The keys of these JSON objects are the data's own names.
NAMED_BY_DATA = ("fields", "mapping")
JSON_TYPES = {dict: "object", list: "list", str: "text", int: "number", float: "number", bool: "boolean"}

# No signature shows the keywords that go through `**`, so test_surface.py calls with each. `...` is no fixed default.
EDITS = ("filter", "merge", "noise", "normalize", "repair", "set", "split", "subsample")
WRITING = {"compression": None, "shard_size": None, "force": False}
READING = {"map": None, "select": None, "assume_ordered": False, "unscale_actions": False, "dtype": None}
LIMITS = ("nesting", "expansion", "sharing", "memory", "expression_length", "bins")
LIVE_RULES = {"capacity": 99, "evict": "episodes", "partition": "costs > 0", "partition_capacity": 50, "admit": "True"}
FORWARDED = {
    **dict.fromkeys(EDITS, WRITING),
    "convert_many": {**READING, **WRITING, "dry_run": False},
    "limits": dict.fromkeys(LIMITS, ...),
    "open": dict.fromkeys(LIVE_RULES, ...),
}

# Between them, these give every option that a history step can record. Each run also gets `rows.h5 -o OUTPUT`.
MAPPED = {"select": "memory", "map": "obs,action,reward,next_obs,done", "assume_ordered": True, "dtype": "float32"}
SCALED_SOURCE = DATA / "libraries" / "sb3_her.pkl"
RECORDED_RUNS = (
    "repair --time-limit 12 --drop-duplicates --drop-one-step",
    "merge rows.h5 --ratio 0.5,0.5 --size 20 --common-fields --seed 0",
    "subsample --size 2 --by episodes --per-partition --seed 0",
    "subsample --fraction 0.5 --strategy partitioned --partition-fraction 0.2 --seed 0",
    "subsample --size 9 --strategy prioritized --alpha 0.5 --seed 0",
    "noise --std 0.1 --mean 1 --relative --linked --clip -9 9 --seed 0",
    "noise --uniform 1 --field rewards --rate 0.5 --mode replace --seed 0",
    "filter --where rewards>0 --episodes-where length>1 --top 0.9 --top-by rows",
    "split --fraction 0.5 --by rows --contiguous --rest rest --force",
    "split --fraction 0.5 --group episode_ids --seed 0 --rest rest --force",
    "normalize --field rewards --stats-from rows.h5",
    "set rewards=1 --drop costs --partition rewards>0",
    "sample --batch-size 4 --no-replace --where rewards>0 --field rewards --strategy partitioned --seed 0 "
    "--partition-fraction 0.5 --partition costs>0 --alpha 0.5 --beta 0.5 --normalize batch --window steps:2 "
    "--allow-short",
    "export --to npz --map obs,action --truncate",
)


def losses(recorded, found):
    """A line for each way in which `found` would break a program that was written against `recorded`."""
    lines = []
    for section, entries in recorded.items():
        if section not in found:
            lines.append(f"{section} is gone")
            continue
        for name, traits in entries.items():
            if name not in found[section]:
                lines.append(f"{section}: {name} is gone")
                continue
            for trait, before in traits.items():
                now = found[section][name].get(trait)
                kept = set(before) <= set(now or ()) if isinstance(before, list) else before == now
                if not kept and trait != "required":
                    lines.append(f"{section}: {name} had {trait} {before}, and has {now}")
        lines += [
            f"{section}: {name} is now required"
            for name, traits in found[section].items()
            if traits.get("required") and not entries.get(name, {}).get("required")
        ]
    return lines


def parameters_of(function, forwarded=None):
    """`forwarded` gives the keywords that its `**` takes, with their defaults. Without that, it takes any."""
    entries = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            entries["*"] = {}
        elif parameter.kind is parameter.VAR_KEYWORD and forwarded is None:
            entries["**"] = {}
        elif parameter.kind is parameter.VAR_KEYWORD:
            for keyword, default in forwarded.items():
                entries.setdefault(keyword, {"keyword": True} | ({} if default is ... else {"default": repr(default)}))
        else:
            traits = {} if parameter.kind is parameter.KEYWORD_ONLY else {"position": position}
            traits |= {} if parameter.kind is parameter.POSITIONAL_ONLY else {"keyword": True}
            required = parameter.default is parameter.empty
            entries[name] = traits | ({"required": True} if required else {"default": repr(parameter.default)})
    return entries


def describe_object(title, value, *, inherited=()):
    """A section for an object's public attributes, less those in `inherited`, and one for each method."""
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    sections = {title: {"(type)": {"is a": _public_bases(type(value))}}}
    sections[title] |= {name: {} for name in PROTOCOLS if hasattr(value, name)}
    for name in dir(value):
        if name.startswith("_") or name in inherited:
            continue
        attribute = getattr(value, name)
        traits = sections[title][name] = {"method": inspect.isroutine(attribute)}
        if traits["method"]:
            sections[f"{title}.{name}()"] = parameters_of(attribute)
        if name in fields:
            traits["dataclass field"] = True
        if name in SETTABLE:
            setattr(value, name, attribute)
            traits["settable"] = True
    return sections


def describe_module(module):
    """The names of `__all__`, and those that a star import leaves out, with the parameters of each."""
    title, exported = module.__name__, module.__all__
    names = {*exported, *(("open", "filter", "set") if module is replaycli else ())}
    sections = {title: {}}
    for name in sorted(name for name in names if hasattr(module, name)):
        value = getattr(module, name)
        traits = sections[title][name] = {"in __all__": name in exported}
        if isinstance(value, type):
            traits["is a"] = _public_bases(value)
        # Buffers come from `open` and `create` only.
        if callable(value) and not {"Exception", "Buffer"} & set(traits.get("is a", ())):
            sections[f"{title}.{name}()"] = parameters_of(value, FORWARDED.get(name))
    return sections


def _public_bases(kind):
    public = {name: getattr(replaycli, name) for name in replaycli.__all__}
    ours = [name for name, base in public.items() if base in kind.__mro__]
    others = [base.__name__ for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] in ("builtins", "torch")]
    return sorted(ours + others)


def describe_commands(application):
    """A section for the program and for each command. Each spelling of a flag is an entry of its own."""
    program = typer.main.get_command(application)
    root = typer.Context(program, **program.context_settings)
    sections = {"$ replaycli": _flags_of(program, root)}
    for name, command in program.commands.items():
        sections[f"$ replaycli {name}"] = _flags_of(command, typer.Context(command, root))
    return sections


def _flags_of(command, context):
    entries, arguments = {}, 0
    for parameter in command.get_params(context):
        traits = {"required": True} if parameter.required else {}
        if parameter.param_type_name == "argument":
            arguments += 1
            entries[f"argument {arguments}"] = traits | ({"repeats": True} if parameter.nargs == -1 else {})
            continue
        traits["values"] = 0 if parameter.is_flag else parameter.nargs
        if parameter.multiple:
            traits["repeats"] = True
        if not parameter.required and parameter.expose_value:
            traits["default"] = repr(parameter.default)
        if "|" in (parameter.metavar or ""):
            traits["choices"] = parameter.metavar.split("|")
        for spelling in sorted(parameter.opts):
            others = sorted(set(parameter.opts) - {spelling})
            entries[spelling] = traits | ({"same as": others} if others else {})
    return entries


def key_paths(*documents):
    """Each key of some JSON values, such as `findings[].check`, with the types that it has in any of them."""
    types = {}

    def walk(value, path):
        types.setdefault(path or "(whole)", set()).add("null" if value is None else JSON_TYPES[type(value)])
        if isinstance(value, list):
            for item in value:
                walk(item, f"{path}[]")
        elif isinstance(value, dict):
            for key, item in value.items():
                walk(item, f"{path}.{'*' if path.rpartition('.')[2] in NAMED_BY_DATA else key}".removeprefix("."))

    for document in documents:
        walk(document, "")
    return {path: {"types": sorted(types[path])} for path in sorted(types)}


def write_inputs():
    """In the current folder: `rows.h5`, `flawed.h5` with errors and warnings, and `checkpoint.pkl`."""
    rows = make_rows()
    rows["priorities"] = 1 + abs(rows["rewards"])
    unended = rows["timeouts"] & False
    flawed = rows | {"observations": rows["observations"][:, :2].copy(), "terminals": unended | True}
    flawed |= {"next_observations": rows["next_observations"][:, :2], "timeouts": unended}
    flawed["observations"][3] = float("nan")
    for name, block in (("rows.h5", rows), ("flawed.h5", flawed)):
        with replaycli.create(name, 100) as live:
            live.extend(**block)
    slots = ("observations", "actions", "rewards", "next_observations", "terminals")
    Path("checkpoint.pkl").write_bytes(pickle.dumps({"memory": list(zip(*map(rows.get, slots), strict=True))}))


def describe_package():
    """All but `replaycli.torch`. It writes in the current folder, which must be empty."""
    write_inputs()
    sections = describe_module(replaycli) | describe_commands(app)
    for title, value in _objects():
        sections |= describe_object(title, value)
    return sections | _describe_json() | _describe_history()


def describe_torch():
    """`replaycli.torch`. It writes in the current folder, which must be empty."""
    from torch.utils.data import IterableDataset

    import replaycli.torch

    write_inputs()
    dataset = replaycli.torch.ReplayDataset("rows.h5", 4)
    return describe_module(replaycli.torch) | describe_object("ReplayDataset", dataset, inherited=dir(IterableDataset))


def _objects():
    """One of each kind of object that the library hands out, under the words by which a user gets it."""
    conversion = replaycli.convert("checkpoint.pkl", "shards", shard_size=10)
    yield "convert()", conversion
    yield "convert().mapping[0]", conversion.mapping[0]
    yield "convert().fields[NAME]", conversion.fields["rewards"]
    yield "convert().written", conversion.written
    yield "convert_many()[0]", replaycli.convert_many(["checkpoint.pkl"], "many")[0]
    for name in EDITS:
        yield f"{name}()" + "[0]" * (name == "split"), edit(name, "rows.h5", f"{name}.h5")
    yield "export()", replaycli.export("rows.h5", to="npz")
    yield "sample()", replaycli.sample("rows.h5", batch_size=2)
    heatmap = replaycli.heatmap("rows.h5", "map.svg", bins=2)
    yield "heatmap()", heatmap
    yield "heatmap().panels[0]", heatmap.panels[0]
    yield "plot()", replaycli.plot("rows.h5", "plot.svg", kind="cost-return")
    with replaycli.limits() as limits:
        yield "limits()", limits
    yield "Reporter", replaycli.Reporter()
    for window in ("Steps", "NStep", "FrameStack", "Episodes"):
        yield window, getattr(replaycli, window)(2)
    with replaycli.open("rows.h5") as buffer, replaycli.open("shards") as shards:
        yield "open(FILE)", buffer
        yield "open(FILE).metadata", buffer.metadata
        yield "open(FILE).fields[NAME]", buffer.fields["rewards"]
        yield "open(FILE).stats()", buffer.stats("rewards")
        yield "open(SHARDS)", shards
        yield "UniformSampler", replaycli.UniformSampler(buffer)
        yield "PrioritizedSampler", replaycli.PrioritizedSampler(buffer)
        yield "PartitionedSampler", replaycli.PartitionedSampler(buffer, alpha=0.5)
    with replaycli.create("live.h5", 100) as live:
        live.extend(**make_rows())
        yield "create()", live
        with replaycli.open("live.h5") as snapshot:
            yield "open(LIVE_FILE)", snapshot


def edit(name, source, output, **writing):
    """Call one of `EDITS` with the least that it needs. Of a split, this gives the first part."""
    function = getattr(replaycli, name)
    if name == "merge":
        return function([source, source], output, **writing)
    if name == "split":
        first, _ = function(source, output, f"rest-{output}", fraction=0.5, contiguous=True, **writing)
        return first
    needed = {"filter": {"top": 0.9}, "noise": {"std": 1}, "set": {"drop": ["costs"]}, "subsample": {"size": 30}}
    return function(source, output, **needed.get(name, {}), **writing)


def _describe_json():
    def printed(words):
        return json.loads(run(*words.split(), "--json").stdout)

    Path("damaged.h5").write_bytes(Path("rows.h5").read_bytes()[:2000])
    runs = {
        "inspect FILE": ["rows.h5", "shards"],
        "inspect FILE FILE": ["rows.h5 shards", "rows.h5 flawed.h5"],
        "inspect FILE --episodes": ["rows.h5 --episodes"],
        "inspect FILE FILE --episodes": ["rows.h5 shards --episodes"],
        "inspect FILE --head N": ["rows.h5 --head 1"],
        "inspect FILE FILE --head N": ["rows.h5 shards --head 1"],
        "validate FILE": ["rows.h5", "flawed.h5", "damaged.h5"],
    }
    sections = {
        f"$ replaycli {title} --json": key_paths(*(printed(f"{title.split()[0]} {words}") for words in inputs))
        for title, inputs in runs.items()
    }
    sections["inspect(FILE)"] = key_paths(replaycli.inspect("rows.h5"))
    sections["inspect([FILE, FILE])"] = key_paths(replaycli.inspect(["rows.h5", "shards"]))
    sections["validate(FILE)"] = key_paths(replaycli.validate("flawed.h5"))
    with replaycli.open("rows.h5") as buffer:
        sections["open(FILE).episodes() columns"] = {name: {} for name in buffer.episodes().reset_index()}
    return sections


def _describe_history():
    outputs = [
        replaycli.convert("checkpoint.pkl", "mapped", **MAPPED, compression="gzip", shard_size=99).written.path,
        replaycli.convert(SCALED_SOURCE, "unscaled.h5", unscale_actions=True).written.path,
        Path("resumed.h5"),
    ]
    for _ in ("create", "append"):
        with replaycli.create("resumed.h5", resume=True, **LIVE_RULES) as live:
            live.extend(**make_rows())
    for number, line in enumerate(RECORDED_RUNS):
        command, *flags = line.split()
        outputs.append(Path(f"out-{number}" if command in EDITS else f"out-{number}.npz"))
        flags += ["--compression", "gzip", "--shard-size", "99"] * (command in EDITS)
        result = run(command, "rows.h5", *flags, "-o", outputs[-1])
        assert result.exit_code == 0, f"replaycli {line}: {result.stderr}"
    steps = {}
    for output in outputs:
        for step in _history_of(output):
            steps.setdefault(step["command"], []).append(step)
    return {f"history step of {command}": key_paths(*own) for command, own in steps.items()}


def _history_of(path):
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return [json.loads(archive.comment)]
    with replaycli.open(path) as buffer:
        return buffer.metadata.history
