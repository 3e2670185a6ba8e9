"""Which columns of an episode's Arrow or Parquet file are text, by the spaces that its Minari dataset states."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaycli.card import SPACE_KEYS
from replaycli.sources.descriptions import json_object, json_object_in
from replaycli.sources.files.opened import File
from replaycli.sources.values import KeyPath, children


def stated_text(file: File) -> list[KeyPath]:
    """The paths of the `Text` spaces, if the file lies where Minari puts an episode: DATASET/NUMBER/FILE."""
    episode, known = file.path.absolute().parent, file.loading.stated_text
    if episode.name.isdigit() and episode.parent not in known:
        known[episode.parent] = _text_paths(episode.parent / "metadata.json")
    return known.get(episode.parent, [])


def _text_paths(manifest: Path) -> list[KeyPath]:
    stated = json_object_in(manifest)
    return [path for name, key in SPACE_KEYS.items() for path in _texts_in(json_object(stated.get(key)), (name,))]


def _texts_in(space: Any, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(space, dict):
        if space.get("type") == "Text":
            yield path
        for key, inner in children(space.get("subspaces")).items():
            yield from _texts_in(inner, (*path, key))
