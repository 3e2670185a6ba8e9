"""What --jobs and --scheduler refuse. tests/interop runs them on Dask."""

import pytest

import replaycli
from replaycli.parallel import workers
from tests.support import make_rows, run, write_rows


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("workers") / "shards", make_rows(), shard_size=1)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("flag", [("--jobs", 2), ("--scheduler", "tcp://127.0.0.1:1")])
def test_without_dask_the_error_says_how_to_install_it(shards, flag, monkeypatch):
    monkeypatch.setattr(workers, "find_spec", lambda name: None)
    result = run("inspect", shards, *flag)
    assert result.exit_code == 1 and 'pip install "replaycli[dask]"' in result.stderr
    assert run("inspect", shards, "--jobs", 1).exit_code == 0


@pytest.mark.parametrize(
    "options", [{"jobs": 0}, {"jobs": 1.5}, {"scheduler": "node"}, {"jobs": 2, "scheduler": "a:1"}]
)
def test_wrong_arguments(shards, options):
    with pytest.raises(replaycli.UsageError, match=f"--{next(iter(options))}"):
        replaycli.inspect(shards, **options)
