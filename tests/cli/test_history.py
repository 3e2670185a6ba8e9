"""The commands that inspect shows really make the file again."""

import shlex
import shutil
from pathlib import Path

import replaycli
from replaycli.cli.views.history import history_commands
from replaycli.store.metadata import history_step
from tests.support import ROOT, run


def do(line, stdin=None):
    result = run(*shlex.split(line), stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return result


def test_a_chain_with_pipes_merge_and_split_is_made_again(tmp_path, monkeypatch):
    for folder in ("first", "again"):
        (tmp_path / folder).mkdir()
        shutil.copy(ROOT / "sample_data" / "old.pkl", tmp_path / folder)
    monkeypatch.chdir(tmp_path / "first")
    piped = do("zip - --size 3000 -o -", do("convert old.pkl -o -").stdout_bytes).stdout_bytes
    do("noise - --std 0.1 --mean -1e-3 --field obs --field act --clip -3 inf -o 'my noise.h5'", piped)
    do("split old.pkl --fraction 0.7 -o train.h5 --rest test.h5")
    do("filter train.h5 --top 0.5 --top-by rows -o train.h5 --force")
    do("normalize test.h5 --stats-from train.h5")
    do("merge 'my noise.h5' train.h5 test.normalize.h5 --ratio 2,1,1 --size 2001 -o mix.h5")
    do("set mix.h5 'rewards = rewards - 1' 'x = obs[0]' --drop costs --partition 'x > 0' -o last.h5")
    with replaycli.open("last.h5") as buffer:
        checksum = buffer.checksum
    lines = do("inspect last.h5").stdout.partition("\nhistory\n")[2].splitlines()
    assert len(lines) == 8

    monkeypatch.chdir(tmp_path / "again")
    for line in lines:
        do(line.strip().removeprefix("replaycli "))
    with replaycli.open("last.h5") as buffer:
        assert (buffer.checksum, buffer.partition_rule) == (checksum, "x > 0")
    assert not list(Path().glob(".*"))


def test_inputs_with_one_name_are_told_apart_and_nothing_is_replaced():
    step = history_step("merge", {"force": True}, [("a.h5", "fields:1"), ("a.h5", "fields:2"), ("; ls", "fields:3")])
    assert history_commands([step], "runs/a.h5") == [
        "# a-2.h5 stands for another file named a.h5, with checksum fields:2",
        "replaycli merge a.h5 a-2.h5 '; ls' -o a-3.h5",
    ]
