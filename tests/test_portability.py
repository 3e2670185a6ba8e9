"""The package imports, and does a plain job, in a Python that lacks what only Unix has."""

import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
import importlib, mmap, os, pathlib, signal, sys

# The dependencies choose by the real platform, so they are loaded first.
import ctypes, deflate, h5py, matplotlib.figure, numpy, pandas, rich.console, rich.progress, typer

extras = ("torch", "stable_baselines3", "dask", "distributed", "pyarrow")
for name in ("fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", *extras):
    sys.modules[name] = None
absent = {
    os: ("fork", "register_at_fork", "pread", "pwrite", "posix_", "sched_", "sysconf", "statvfs", "fdatasync", "getuid",
         "copy_file_range", "sendfile", "killpg", "O_NOFOLLOW", "O_DIRECT", "O_CLOEXEC", "POSIX_"),
    mmap: ("MAP_", "PROT_", "MADV_"),
    signal: ("SIGHUP", "SIGPIPE", "SIGKILL", "SIGUSR", "SIGALRM", "SIGXFSZ", "SIGQUIT", "pthread_"),
}
for module, starts in absent.items():
    for name in [name for name in vars(module) if name.startswith(starts)]:
        delattr(module, name)

import replaycli

package = pathlib.Path(replaycli.__file__).parent
for path in package.rglob("*.py"):
    try:
        importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in extras:
            raise

sys.platform = "win32"
source, folder = sys.argv[1], pathlib.Path(sys.argv[2])
replaycli.convert(source, folder / "shards", shard_size=2000)
replaycli.noise(folder / "shards", folder / "noisy.h5", std=0.1, seed=0)
for name in ("shards", "noisy.h5"):
    with replaycli.open(folder / name) as buffer:
        print(len(buffer), replaycli.UniformSampler(buffer, seed=0).sample(8)["rewards"].tolist())
"""


@pytest.mark.campaign
def test_nothing_needs_unix(tmp_path):
    command = [sys.executable, "-c", PROGRAM, ROOT / "sample_data" / "old.pkl", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    shards, noisy = result.stdout.splitlines()
    assert shards == noisy
    assert shards.startswith("6749 ")
