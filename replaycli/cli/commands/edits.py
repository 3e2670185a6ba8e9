"""The commands that write an edited copy of a dataset."""

import os
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any

import typer

import replaycli
from replaycli.cli.command import command, forwarded
from replaycli.cli.options import Compression, File, Files, Force, Jobs, Output, Scheduler, Seed, ShardSize, StoreOnce
from replaycli.errors import UsageError

if TYPE_CHECKING:
    from replaycli.cli.terminal import Terminal


@command
def merge(
    terminal: "Terminal",
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Buffers, or anything that convert reads. One may be -.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="Where to write, or - for standard output.")
    ],
    ratio: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Each input's part of --size, such as 0.9,0.1.")
    ] = None,
    size: Annotated[int | None, typer.Option(metavar="N", help="With --ratio: how many rows to write.")] = None,
    common_fields: Annotated[
        bool, typer.Option("--common-fields", help="Leave out the fields that the inputs don't share.")
    ] = False,
    fill_fields: Annotated[
        bool,
        typer.Option(
            "--fill-fields",
            help="Keep extra fields and agents that some inputs lack: as NaN, or as 0 with NAME_known false.",
        ),
    ] = False,
    seed: Seed = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Join datasets in order, or mix them in a ratio.

    Episodes stay apart, and source_ids says where each row came from. --ratio draws whole episodes at random, and cuts
    each input's last to reach its share exactly.

    \b
    Examples:
      replaycli merge medium.h5 expert.h5 -o medium-expert.h5
      replaycli merge random.h5 expert.h5 --ratio 0.9,0.1 --size 100000 -o mix.h5
    """
    options = forwarded(locals(), "ratio")
    parts = _numbers(ratio, "--ratio")
    paths = [terminal.pipes.input(file) for file in files]
    target = terminal.pipes.output(output, sharded=shard_size is not None) or output
    terminal.wrote(replaycli.merge(paths, target, ratio=parts, **options))


@command
def subsample(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    size: Annotated[int | None, typer.Option(metavar="N", help="How many to keep.")] = None,
    fraction: Annotated[float | None, typer.Option(metavar="F", help="The share to keep, such as 0.1.")] = None,
    by: Annotated[str, typer.Option(metavar="rows|episodes", help="What is drawn and counted.")] = "rows",
    per_partition: Annotated[
        bool, typer.Option("--per-partition", help="Keep up to that many on each side of the partition.")
    ] = False,
    strategy: Annotated[
        str, typer.Option(metavar="uniform|prioritized|partitioned", help="How rows are drawn.")
    ] = "uniform",
    partition_fraction: Annotated[
        float | None, typer.Option(metavar="F", help="With partitioned: the partition's share of the result.")
    ] = None,
    alpha: Annotated[
        float | None, typer.Option(metavar="A", help="With prioritized: the power of the priorities; by default 0.6.")
    ] = None,
    seed: Seed = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Keep a random part of the rows or episodes.

    They are drawn without replacement, and keep their order and values. zip is another name for this command.

    \b
    Examples:
      replaycli subsample buffer.h5 --size 1000 --seed 0
      replaycli subsample buffer.h5 --fraction 0.1 --by episodes
      replaycli zip buffer.h5 --size 500 --per-partition -o small.h5
    """
    _edit(replaycli.subsample, terminal, files, output, forwarded(locals()))


@command
def noise(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    std: Annotated[
        str | None,
        typer.Option(metavar="S", help="Gaussian noise of this standard deviation, or S,S,... by dimension."),
    ] = None,
    uniform: Annotated[
        str | None, typer.Option(metavar="W", help="Uniform noise within plus or minus W, or W,W,... by dimension.")
    ] = None,
    mean: Annotated[float, typer.Option(metavar="M", help="The centre of the noise.")] = 0.0,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Noise this, not the observations. Can be repeated."),
    ] = None,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Hit only the rows for which this is true.")] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="R", help="Hit this share of rows; corrupted marks those changed.")
    ] = None,
    by: Annotated[str, typer.Option(metavar="rows|episodes", help="What --rate is a share of.")] = "rows",
    relative: Annotated[bool, typer.Option("--relative", help="Multiply the noise by each dimension's std.")] = False,
    linked: Annotated[
        bool, typer.Option("--linked", help="Noise next_ fields too, with one draw for each state.")
    ] = False,
    mode: Annotated[
        str,
        typer.Option(
            metavar="add|replace|another|flip",
            help="Add the noise, or overwrite with it; draw another discrete action or other value; or flip a flag.",
        ),
    ] = "add",
    clip: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LO HI", help="Keep the noised values in this range.")
    ] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="FIELD", help="With --mode another: draw among the values that this allows.")
    ] = None,
    choices: Annotated[int | None, typer.Option(metavar="N", help="With --mode another: draw from 0 to N - 1.")] = None,
    seed: Seed = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Add noise to the observations, or to other fields.

    Types are kept: integers are rounded, and stop at their limits. Other fields stay bit for bit.

    \b
    Examples:
      replaycli noise buffer.h5 --std 0.1 --seed 0
      replaycli noise buffer.h5 --std 0.05 --relative --linked
      replaycli noise buffer.h5 --field rewards --uniform 30 --mode replace --rate 0.3
      replaycli noise buffer.h5 --field costs --mode flip --rate 0.1 --by episodes
    """
    options = forwarded(locals())
    for name in ("std", "uniform"):
        sizes = _numbers(options[name], f"--{name}")
        options[name] = sizes[0] if sizes and len(sizes) == 1 else sizes
    _edit(replaycli.noise, terminal, files, output, options)


@command
def filter(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Keep the rows for which this is true.")] = None,
    episodes_where: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Keep episodes by total_reward, length, id, episode_max(...) and so on."),
    ] = None,
    top: Annotated[
        float | None, typer.Option(metavar="F", help="Keep this share of episodes with the highest returns.")
    ] = None,
    top_by: Annotated[str, typer.Option(metavar="episodes|rows", help="What --top is a share of.")] = "episodes",
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Keep the rows or episodes that pass a rule.

    --episodes-where comes first, then --top, then --where. The first two take complete episodes only.

    \b
    Examples:
      replaycli filter buffer.h5 --top 0.1
      replaycli filter buffer.h5 --episodes-where 'total_cost <= 10' -o safe.h5
      replaycli filter buffer.h5 --where 'norm(obs[:2]) < 2'
    """
    _edit(replaycli.filter, terminal, files, output, forwarded(locals()))


@command
def trim(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    start: Annotated[int | None, typer.Option(metavar="N", help="Drop each episode's first N rows.")] = None,
    end: Annotated[int | None, typer.Option(metavar="N", help="Drop each episode's last N rows.")] = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Then drop the rows before the first and after the last that pass this."),
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Cut rows from the start and the end of each episode.

    What is left is a whole episode: its steps count from 0, and it ends in a timeout if its end was cut.

    \b
    Examples:
      replaycli trim buffer.h5 --start 5 --end 2
      replaycli trim buffer.h5 --keep 'norm(act) > 0.5' -o moving.h5
    """
    _edit(replaycli.trim, terminal, files, output, forwarded(locals()))


@command
def split(
    terminal: "Terminal",
    files: Files,
    fraction: Annotated[float, typer.Option(metavar="F", help="The share that goes to -o.")],
    output: Output = None,
    rest: Annotated[
        str | None, typer.Option("--rest", metavar="REST", help="Where the others go. By default, beside the input.")
    ] = None,
    by: Annotated[str, typer.Option(metavar="episodes|rows", help="What is drawn and counted.")] = "episodes",
    contiguous: Annotated[
        bool, typer.Option("--contiguous", help="Take the first part from the start, not at random.")
    ] = False,
    group: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Keep the rows with one value of this field together.")
    ] = None,
    seed: Seed = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Divide a dataset in two, with each episode on one side.

    Every row goes to exactly one output. Both outputs appear, or neither.

    \b
    Examples:
      replaycli split buffer.h5 --fraction 0.9 -o train.h5 --rest validation.h5
      replaycli split mix.h5 --fraction 0.5 --group source_ids -o a.h5 --rest b.h5
    """
    options = forwarded(locals(), "rest")
    path = terminal.pipes.dataset(files)
    first, second = (terminal.pipes.output(name, path, sharded=shard_size is not None) for name in (output, rest))
    for part in replaycli.split(path, first, second, **options):
        terminal.wrote(part)


@command
def normalize(
    terminal: "Terminal",
    files: Files,
    output: Output = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Normalize this, not the observations. Can be repeated."),
    ] = None,
    stats_from: Annotated[
        str | None,
        typer.Option(metavar="OTHER", help="Use another file's statistics, or those that it was normalized with."),
    ] = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Give each dimension a mean of 0 and a std of 1.

    A field and its next_ partner are normalized together. The statistics are stored in the output, under
    metadata/normalization, for use at evaluation.

    \b
    Examples:
      replaycli normalize train.h5
      replaycli normalize validation.h5 --stats-from train.h5
    """
    options = forwarded(locals(), "stats_from")
    path = terminal.pipes.dataset(files)
    target = terminal.pipes.output(output, path, sharded=shard_size is not None)
    other = None if stats_from is None else terminal.pipes.input(stats_from)
    terminal.wrote(replaycli.normalize(path, target, stats_from=other, **options))


@command
def set(
    terminal: "Terminal",
    file: File,
    assignments: Annotated[
        list[str] | None, typer.Argument(metavar="'NAME = EXPR'...", help="Done in turn.", show_default=False)
    ] = None,
    output: Output = None,
    where: Annotated[
        str | None, typer.Option(metavar="EXPR", help="Assign only in the rows for which this is true.")
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out this field or group. Can be repeated.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a field or group. Can be repeated.")
    ] = None,
    names: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=A,B", help="Name a field's dimensions. Can be repeated.")
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=A,B", help="Give the codes 0, 1, ... a text. Can be repeated.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option(metavar="EXPR", help="Store this as the rule that marks the partition.")
    ] = None,
    meta: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Put this in the dataset's card. Can be repeated.")
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    compression: Compression = None,
    store_once: StoreOnce = None,
    shard_size: ShardSize = None,
    force: Force = False,
) -> None:
    """Compute, drop, rename or describe fields, or edit the card.

    A field keeps its type, unless the expression starts with a cast such as float32(...). Assignments come first, then
    --drop and --rename; the other flags take the new names. With nothing after the =, --names, --labels and --meta
    remove what is there.

    The card's known keys are env_id, env_spec, description, licence, fps, observation_space, action_space,
    ref_min_score and ref_max_score.

    \b
    Examples:
      replaycli set buffer.h5 'rewards = rewards - 1'
      replaycli set buffer.h5 'costs = norm(obs[:2]) < 1' 'priorities = abs(rewards) + 0.01'
      replaycli set buffer.h5 --drop costs --partition 'rewards > 1'
      replaycli set buffer.h5 --names obs=x,y,vx,vy --meta env_id=PointGoal-v0
    """
    options = forwarded(locals(), "file")
    # A shell may have expanded a pattern into several names.
    more_files = list(takewhile(os.path.exists, assignments or []))
    options["assignments"] = assignments and assignments[len(more_files) :]
    _edit(replaycli.set, terminal, [file, *more_files], output, options)


def _edit(
    edit: Callable[..., Any], terminal: "Terminal", files: list[str], output: str | None, options: dict[str, Any]
) -> None:
    """Run one of the edits for which `-o FOLDER/` keeps the input's shards."""
    path = terminal.pipes.dataset(files)
    target = terminal.pipes.output_or_folder(output, path, sharded=options["shard_size"] is not None)
    terminal.wrote(edit(path, target, **options))


def _numbers(text: str | None, flag: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"{flag} takes numbers with commas between them, such as 0.9,0.1, not {text!r}") from None
