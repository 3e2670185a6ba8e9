"""Arguments and options that several commands share."""

from typing import Annotated, TypeAlias

import typer

File: TypeAlias = Annotated[
    str, typer.Argument(metavar="FILE", help="A buffer, anything that convert reads, or - for standard input.")
]
Files: TypeAlias = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="A buffer, anything that convert reads, or - for standard input. "
        "Several files, a pattern or a folder are one dataset.",
    ),
]
Output: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="OUT",
        help="Where to write, or - for standard output. By default, beside the input.",
        show_default=False,
    ),
]
Force: TypeAlias = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Compression: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="gzip|lzf|zstd|jpeg|none",
        help="Compress the output, as suits images. jpeg is lossy, and stores frames once. By default, like the input.",
    ),
]
StoreOnce: TypeAlias = Annotated[
    bool | None,
    typer.Option(
        "--store-once/--no-store-once",
        help="Store each distinct frame once, without loss, as format 2. By default, like the input.",
        show_default=False,
    ),
]
ShardSize: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="ROWS", help="Write a folder of shards of about this many rows, or a size such as 500MB, each."
    ),
]
Jobs: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Share the files or shards among N processes, through Dask.")
]
Scheduler: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="Share them among the workers of this Dask cluster, which see the same files."
    ),
]
Seed: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Seed of the random draws. Without it, one is drawn and shown.")
]
DatasetToLookAt: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="A buffer, anything that convert reads, or - for standard input. Several files, a pattern or a folder are "
        "one dataset. By default, what is piped in, or else the only buffer in this folder.",
        show_default=False,
    ),
]
FilesToLookAt: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="Buffers to compare, anything that convert reads, or - for standard input. A folder or a quoted pattern "
        "is one dataset. By default, what is piped in, or else the only buffer in this folder.",
        show_default=False,
    ),
]
AsOne: TypeAlias = Annotated[
    bool, typer.Option("--as-one", help="Read the files as one dataset, and do not compare them.")
]
By: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="FIELD", help="Compare the rows by their value of a field or an expression, such as source_ids."
    ),
]
Picture: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="PNG",
        help="The picture: .png, .svg or .pdf, or - for standard output. By default, STEM.COMMAND.png.",
    ),
]
