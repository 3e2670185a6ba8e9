"""Reads the notes in a folder that HuggingFace's `datasets` has saved: its files, and a description."""

from pathlib import Path
from typing import Any

from replaycli.errors import InputError
from replaycli.sources.card import card_in
from replaycli.sources.descriptions import json_object_in
from replaycli.sources.files.opened import Loading


def saved_files(folder: Path) -> list[Path] | None:
    """The files of the dataset that was saved to a folder, in order, or None if none was. Caches lie beside them."""
    listed = json_object_in(folder / "state.json").get("_data_files")
    if not isinstance(listed, list) or not all(isinstance(one, dict) and "filename" in one for one in listed):
        return None
    files = [folder / Path(str(one["filename"])).name for one in listed]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"state.json lists {missing[0].name}, which is missing")
    return files


def with_description(table: Any, folder: Path, loading: Loading) -> Any:
    """The table, beside whatever else its authors say of it. The card keeps what all of a source's splits say."""
    stated = json_object_in(folder / "dataset_info.json")
    info = {key: text for key, text in stated.items() if text and type(text) is str}
    loading.cards.append(card_in({"description": info.pop("description", None), "licence": info.pop("license", None)}))
    return {"data": table, "dataset_info": info} if info else table
