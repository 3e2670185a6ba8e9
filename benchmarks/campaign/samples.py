"""A small sound input of each kind that is read, to be damaged or to be converted while a fault strikes."""

import gzip
import json
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import replaycli

RECORDED = Path(__file__).parents[2] / "tests" / "data"
EPISODE_ROWS = 12
WORDS = np.array(["raise", "hold", "lower"])
SIDE = 32


class Sample(NamedTuple):
    """`checked` and `open_ended` are patterns for the names of its files."""

    words: str
    """What `convert` is given. The last word is the file or folder to damage."""
    checked: str = ""
    """Those in which a checksum covers every value."""
    open_ended: str = ""
    """Those that don't mark their end, and so may be cut to what looks like a shorter file."""

    @property
    def name(self):
        return self.words.split()[-1]


SAMPLES = {
    "format 1, with text and a card": Sample("log.h5", "*"),
    "format 1, with agents and ragged values": Sample("team.h5", "*"),
    "format 2": Sample("once.h5", "*"),
    "format 2, JPEG": Sample("jpeg.h5", "*"),
    "format 2, suspended": Sample("suspended.h5"),
    "layout file": Sample("log.csv --layout log.layout", open_ended="*"),
    "CSV": Sample("log.csv", open_ended="*"),
    "CSV in gzip": Sample("log.csv.gz", "*"),
    "CSV in zip": Sample("log.zip", "*"),
    "JSON": Sample("log.json"),
    "JSON lines": Sample("log.jsonl", open_ended="*"),
    "JSON lines of agents": Sample("team.jsonl", open_ended="*"),
    "JSON lines of a bandit": Sample("--bandit bandit.jsonl", open_ended="*"),
    "pickle of agents": Sample("team.pkl"),
    "xlsx": Sample("--map obs=state,action=count log.xlsx", "*"),
    "xlsx from pandas": Sample("sheet.xlsx", "*"),
    "ods": Sample("--map obs=state,action=count log.ods", "*"),
    "xls": Sample("--map obs=state,action=count log.xls"),
    "Parquet": Sample("log.parquet"),
    "Parquet with page checksums": Sample("checked.parquet"),
    "Parquet of ragged values": Sample("team.parquet"),
    "Arrow file": Sample("log.arrow"),
    "Arrow stream": Sample("log.arrows", open_ended="*"),
    "MATLAB -v6": Sample("v6.mat", open_ended="*"),
    "MATLAB -v7": Sample("v7.mat", "*", "*"),
    "MATLAB -v7.3": Sample("v73.mat"),
    "LeRobot 2.1": Sample("lerobot2", open_ended="*.jsonl"),
    "LeRobot 3.0": Sample("lerobot3"),
    "LeRobot with PNG": Sample("lerobot-png"),
    "RLDS": Sample("--select train rlds", "*.tfrecord*", "*.txt"),
    "RLDS with one split": Sample("rlds-demos", "*.tfrecord*"),
    "zarr 2": Sample("replay.zarr"),
    "zarr 2 in zip": Sample("pusht.zarr.zip", "*"),
    "zarr 3 in zip": Sample("format3.zarr.zip", "*"),
    "Dopamine": Sample("--select 2 dopamine", "*"),
    "Dopamine with a sum tree": Sample("dopamine-tree", "*"),
    "Minari, Arrow": Sample("minari"),
    "RLlib JSON": Sample("rllib", open_ended="*"),
}
_COPIED = {
    "log.xlsx": "workbooks/log.xlsx",
    "log.ods": "workbooks/log.ods",
    "log.xls": "workbooks/log.xls",
    "lerobot2": "lerobot/v2.1",
    "lerobot3": "lerobot/v3.0",
    "rlds": "rlds/kinds/1.0.0",
    "rlds-demos": "rlds/demos/1.0.0",
    "dopamine-tree": "dopamine/prioritized",
    "pusht.zarr.zip": "zarr/pusht.zarr.zip",
    "format3.zarr.zip": "zarr/format3.zarr.zip",
    "dopamine": "dopamine/ring",
    "minari": "libraries/minari_arrow_grids",
    "rllib": "recordings/rllib_json",
}


def write_samples(folder, rows, seed=0):
    """Those that other libraries wrote are the tests' own, whatever the `rows` and the `seed`."""
    rng = np.random.default_rng(seed)
    for name, recorded in _COPIED.items():
        copy(RECORDED / recorded, folder / name)
    _write_logs(folder, _log(rows, rng))
    _write_teams(folder, rows, rng)
    _write_cameras(folder, max(rows // 10, 2 * EPISODE_ROWS), rng)


def copy(path, to):
    """With its extended attributes, by which a heatmap knows its CSV."""
    (shutil.copytree if path.is_dir() else shutil.copy2)(path, to)


def _log(rows, rng):
    episodes, steps = np.divmod(np.arange(rows), EPISODE_ROWS)
    states = rng.normal(size=(2, rows)).cumsum(axis=1).round(3)
    return {
        "episode": episodes,
        "step": steps,
        "obs_x": states[0],
        "obs_y": states[1],
        "action": rng.choice(WORDS, rows),
        "reward": rng.random(rows).round(3),
        "done": steps == EPISODE_ROWS - 1,
    }


def _write_logs(folder, log):
    import hdf5storage
    import pyarrow.parquet
    import scipy.io

    table = pyarrow.table(log)
    table.to_pandas().to_csv(csv := folder / "log.csv", index=False)
    table.to_pandas().to_excel(folder / "sheet.xlsx", index=False)
    (folder / "log.csv.gz").write_bytes(gzip.compress(csv.read_bytes(), mtime=0))
    with zipfile.ZipFile(folder / "log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(csv, csv.name)
    (folder / "log.json").write_text(json.dumps(table.to_pylist()))
    _write_lines(folder / "log.jsonl", table.to_pylist())
    _write_lines(folder / "bandit.jsonl", table.select(["obs_x", "obs_y", "action", "reward"]).to_pylist())
    pyarrow.parquet.write_table(table, folder / "log.parquet")
    pyarrow.parquet.write_table(table, folder / "checked.parquet", write_page_checksum=True)
    for name, new in (("log.arrow", pyarrow.ipc.new_file), ("log.arrows", pyarrow.ipc.new_stream)):
        with new(folder / name, table.schema) as writer:
            writer.write_table(table, len(table) // 3)
    numbers = {name: values for name, values in log.items() if name != "action"}
    variables = numbers | {"action": np.searchsorted(np.sort(WORDS), log["action"]), "plant": {"name": "kiln"}}
    scipy.io.savemat(folder / "v6.mat", variables)
    scipy.io.savemat(folder / "v7.mat", variables, do_compression=True)
    hdf5storage.savemat(str(folder / "v73.mat"), variables, store_python_metadata=False)
    replaycli.convert(csv, folder / "log.h5", save_layout=folder / "log.layout")
    replaycli.set(folder / "log.h5", output=folder / "log.h5", meta={"description": "A kiln", "fps": 10}, force=True)


def _write_teams(folder, rows, rng):
    """Two agents, with a reward each and a ragged list of what they see."""
    states = rng.normal(size=(rows + 1, 2, 3)).cumsum(axis=0).round(3)

    def by_agent(values):
        return dict(zip(("agent_0", "agent_1"), values.tolist(), strict=True))

    steps = [
        {
            "obs": by_agent(states[row]),
            "action": by_agent(rng.integers(4, size=2)),
            "reward": by_agent(rng.random(2).round(3)),
            "next_obs": by_agent(states[row + 1]),
            "done": row % EPISODE_ROWS == EPISODE_ROWS - 1,
            "seen": rng.integers(9, size=rng.integers(1, 5)).tolist(),
        }
        for row in range(rows)
    ]
    _write_lines(folder / "team.jsonl", steps)
    (folder / "team.pkl").write_bytes(pickle.dumps(steps))
    replaycli.convert(folder / "team.pkl", folder / "team.h5")
    replaycli.export(folder / "team.h5", folder / "team.parquet", to="parquet")


def _write_cameras(folder, rows, rng):
    frames = rng.integers(256, size=(rows + 1, SIDE // 4, SIDE // 4, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    live = replaycli.create(folder / "suspended.h5", capacity=rows, store_once=True)
    for row in range(rows):
        done = row % EPISODE_ROWS == EPISODE_ROWS - 1 or row == rows - 1
        live.add(frames[row], rng.random(2), rng.random(), frames[row + 1], done, task=str(rng.choice(WORDS)))
    live.snapshot(folder / "once.h5")
    live.suspend()
    replaycli.convert(folder / "once.h5", folder / "jpeg.h5", compression="jpeg")
    replaycli.export(folder / "once.h5", folder / "replay.zarr", to="zarr")
    replaycli.export(folder / "once.h5", folder / "lerobot-png", to="lerobot", fps=10, lossless=True)


def _write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
