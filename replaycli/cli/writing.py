"""The output flags of the commands that edit a dataset, in one place."""

import inspect
from collections.abc import Callable
from typing import Any

from replaycli.cli.options import Compression, Force, ShardSize

# Each flag's annotation and default, under its keyword in `operations.editing.Writing`.
OUTPUT_FLAGS: dict[str, tuple[Any, Any]] = {
    "compression": (Compression, None),
    "shard_size": (ShardSize, None),
    "force": (Force, False),
}


def with_output_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the output flags in place of the command's `**writing`, which then receives them."""
    *own, _ = inspect.signature(command).parameters.values()
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in OUTPUT_FLAGS.items()
    ]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return command
