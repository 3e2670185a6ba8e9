"""Which folders an export may replace."""

from collections.abc import Callable
from pathlib import Path

from replaycli.errors import OutputError
from replaycli.store.atomic import already_exists, check_parent, writing


def check_folder(path: Path, what: str, example: str, is_own: Callable[[str], object], *, force: bool) -> None:
    """Only an empty folder or one that holds nothing but a dataset is ever replaced. `is_own` takes a path in it."""
    check_parent(path)
    way_out = f"name a new folder with -o, such as {example}"
    with writing(path):
        if not path.exists():
            return
        if not path.is_dir() or path.samefile(Path.cwd()):
            raise OutputError(f"can't write {what} to {path}: {way_out}")
        names = (one.relative_to(path) for one in path.rglob("*"))
        if other := next((name for name in names if not is_own(name.as_posix())), None):
            raise OutputError(
                f"can't write {what} to {path}: it holds {other}, which even --force won't remove; {way_out}"
            )
        if not force and any(path.iterdir()):
            raise already_exists(path)
