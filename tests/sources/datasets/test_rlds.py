"""RLDS datasets, against what TFDS reads from those that it wrote."""

import io
import json
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import replaycli
from replaycli import images
from tests.sources.datasets.converting import converted, refusal, rows_drawn_for_imitation
from tests.sources.datasets.tfrecords import episode, tensor, write_jpegs, write_rlds
from tests.support import DATA, assert_same_rows, run

pytest.importorskip("google_crc32c")

RLDS = DATA / "rlds"
KINDS, DEMOS = RLDS / "kinds" / "1.0.0", RLDS / "demos" / "1.0.0"
FIRST_SHARD, SECOND_SHARD = (f"kinds-train.tfrecord-0000{number}-of-00002" for number in (0, 1))
TRAIN = ("--select", "train")
GROUP = {"featuresDict": {"features": {"qpos": tensor("float32", 3)}}}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def kinds(tmp_path):
    return shutil.copytree(KINDS, tmp_path / "kinds")


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_every_kind_of_value_is_as_tfds_reads_it(tmp_path):
    rows, said = converted(KINDS, tmp_path, *TRAIN)
    truth = dict(np.load(RLDS / "kinds-train.npz"))
    now = np.flatnonzero(~truth["is_last"])
    for key in (key for key in truth if key.startswith("observation/")):
        name = key.replace("observation", "observations")
        for found, wanted in ((rows[name], truth[key][now]), (rows[f"next_{name}"], truth[key][now + 1])):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), key
            # TensorFlow decodes JPEG with a quicker and rougher transform.
            assert np.abs(found - wanted.astype(int)).max() <= 4 if "camera" in key else (found == wanted).all(), key
    plain = {"actions/move": "action/move", "actions/grip": "action/grip", "rewards": "reward"}
    for name, key in (plain | {key: key for key in ("discount", "instruction", "clock", "phase")}).items():
        assert_array_equal(rows[name], truth[key][now], err_msg=name, strict=True)
    for key in ("contacts", "cloud", "patch"):
        steps = np.split(truth[key], np.cumsum(truth[f"lengths/{key}"])[:-1])
        for name, own in ((key, now), (f"next_{key}", now + 1)):
            found = [row[:length].tolist() for row, length in zip(rows[name], rows[f"lengths/{name}"], strict=True)]
            assert found == [steps[step].tolist() for step in own]
    assert_array_equal(rows["terminals"], truth["is_terminal"][now + 1])
    assert_array_equal(rows["timeouts"], (truth["is_last"] & ~truth["is_terminal"])[now + 1])
    assert rows["episode_steps"].tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3]
    assert "warning" not in said


def test_an_extra_gets_a_successor_only_if_the_final_step_says_more(tmp_path):
    rows, _ = converted(KINDS, tmp_path, *TRAIN)
    assert_array_equal(rows["next_clock"], rows["clock"] + 1)
    assert not {"next_instruction", "next_phase", "next_discount", "next_known"} & set(rows)


def test_what_is_said_of_episodes_and_the_dataset_is_kept(tmp_path):
    converted(KINDS, tmp_path, *TRAIN)
    with h5py.File(tmp_path / "out.h5") as file:
        source = file["metadata/source"]
        assert source["episodes/episode_metadata/path"][:].tolist() == [b"train/0", b"train/1", b"train/2"]
        assert source["episodes/episode_metadata/seed"][:].tolist() == [10, 11, 12]
        assert source["episodes/lengths/episode_metadata/tags"][:].tolist() == [1, 2, 3]
        assert source["features"][()] == b"steps/observation/camera: From above."
        assert source["steps-phase.labels"][()].split() == [b"rest", b"work"]
    with replaycli.open(tmp_path / "out.h5") as buffer:
        assert dict(buffer.card) == {"description": "Made up.", "licence": "CC0"}


@pytest.mark.parametrize("spelling", [None, "older", "oldest"])
def test_a_real_last_step_is_a_row_with_its_reward(tmp_path, spelling):
    folder = shutil.copytree(DEMOS, tmp_path / "demos")
    if spelling:
        shutil.copy(RLDS / f"demos-features-{spelling}.json", folder / "features.json")
    rows, said = converted(folder, tmp_path)
    truth = np.load(RLDS / "demos-train.npz")
    names = {"observations/image": "observation/image", "observations/state": "observation/state", "task": "task"}
    for name, key in (names | {"actions": "action", "rewards": "reward", "terminals": "is_terminal"}).items():
        assert_array_equal(rows[name], truth[key], strict=True)
    assert_array_equal(rows["next_known"], ~truth["is_last"])
    assert "has an action or a reward in 3 episodes" in said
    assert "--pin last_steps=final" in said


def test_the_user_can_overrule_either_way(tmp_path):
    rows, said = converted(DEMOS, tmp_path, "--pin", "last_steps=final")
    assert rows["terminals"].tolist() == [False, True, False, False, True]
    assert "warning: left out the action and reward of the last step of 3 episodes" in said
    assert "skipped 1 episode with no steps" in said
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["metadata/source/episodes/episode_metadata/seed"][:].tolist() == [10, 12]
    rows, _ = converted(KINDS, tmp_path, *TRAIN, "--pin", "last_steps=rows")
    assert np.flatnonzero(rows["terminals"]).tolist() == [3, 11]
    assert "last_steps=final" in refusal(DEMOS, tmp_path, "--pin", "final_rows=yes")


@pytest.mark.parametrize(
    ("episodes", "observations", "following", "words"),
    [
        ([episode([1, 2, 0]), episode([0, 0], last="is_terminal")], [1, 2, 1], [2, 3, 2], "only the final observation"),
        ([episode([1, 0], last=None), episode([1, 0], last=None)], [1, 2, 1, 2], [2, 0, 2, 0], "neither is_last nor"),
        ([episode([1, 0], reward=np.array([0.0, 1.0]))], [1, 2], [2, 0], "has an action or a reward in 1 episode"),
        ([episode([1, 0], reward=np.array([0.0, np.nan]))], [1], [2], "only the final observation"),
        # As in D4RL, where only episodes that terminate gain a step.
        ([episode([1, 2]), episode([1, 0]), episode([3])], [1, 2, 1, 1], [2, 0, 2, 0], "only the final observation"),
        # A discrete action of 0 is no filler where other last steps are real.
        ([episode([0, 2]), episode([1, 0])], [1, 2, 1, 2], [2, 0, 2, 0], "--pin last_steps=blank"),
        ([episode([1, 2]), episode([]), episode([3])], [1, 2, 1], [2, 0, 0], "skipped 1 episode with no steps"),
    ],
)
def test_the_evidence_decides_what_a_last_step_is(tmp_path, episodes, observations, following, words):
    rows, said = converted(write_rlds(tmp_path / "in", episodes), tmp_path)
    assert rows["observations"].tolist() == observations
    assert (rows["next_observations"] * rows.get("next_known", True)).tolist() == following
    assert words in said
    assert rows_drawn_for_imitation(tmp_path / "out.h5") == len(observations)


@pytest.mark.parametrize(("others", "last_action"), [(100, 0), (101, 1)])
def test_a_blank_last_step_is_final_only_where_others_are_rarely_blank(tmp_path, others, last_action):
    episodes = [episode([0, *[1] * (others - 1)]), episode([1, 0])]
    assert converted(write_rlds(tmp_path / "in", episodes), tmp_path)[0]["actions"][-1] == last_action


def test_an_extra_has_no_successor_where_the_last_step_is_a_row(tmp_path):
    episodes = [episode(actions, heat=np.array([5.0, 6.0])) for actions in ([1, 2], [1, 0])]
    assert_array_equal(converted(write_rlds(tmp_path / "in", episodes), tmp_path)[0]["next_heat"], [6, np.nan, 6])


def test_a_flag_inside_an_episode_is_kept_and_ends_nothing(tmp_path):
    source = write_rlds(tmp_path / "in", [episode([1, 1, 1], is_terminal=np.array([False, True, True]))])
    rows, said = converted(source, tmp_path)
    assert rows["terminals"].tolist() == [False, False, True]
    assert rows["is_terminal"].tolist() == [False, True, True]
    assert "is_terminal is also set in 1 step inside episodes" in said


def test_nothing_is_made_up_for_bare_steps(tmp_path):
    source = write_rlds(tmp_path / "in", [{"pose": np.ones((2, 3)), "action": np.ones(2)}] * 2)
    rows, said = converted(source, tmp_path)
    assert "rewards" not in rows
    assert not rows["terminals"].any()
    assert rows["observations/pose"].shape == (4, 3)
    assert "has no rewards" in said
    assert "--map" in refusal(source, tmp_path, "--no-guess")


def test_what_no_field_can_hold_is_named(tmp_path):
    pictures = [png(np.zeros((side, 2, 3), np.uint8)) for side in (2, 3)]
    first = episode([1, 1], blob=[b"\xff\0", b""], zoom=pictures, sometimes=np.ones(2), stray=np.ones(2), deep=pictures)
    second = {key: values for key, values in first.items() if key != "sometimes"}
    declared = {"zoom": tensor("uint8", -1, -1, 3, kind="image"), "deep": tensor("uint16", 2, 2, 3, kind="image")}
    rows, said = converted(write_rlds(tmp_path / "in", [first, second], stray=None, **declared), tmp_path)
    assert len(rows["actions"]) == 4
    assert "blob was not kept: it holds binary data" in said
    assert "zoom was not kept: its pictures have several shapes" in said
    assert "sometimes was not kept: it is missing from 1 of the 2 episodes" in said
    assert "steps/stray was not kept: features.json does not describe it" in said
    assert "deep was not kept: it holds 16-bit pictures of several channels" in said


def test_groups_stay_groups_and_an_empty_tensor_stops_nothing(tmp_path):
    steps = episode([1, 1], nothing=np.ones((2, 0))) | {"infos/qpos": np.ones((2, 3))}
    rows, said = converted(write_rlds(tmp_path / "in", [steps], **{"infos/qpos": None}, infos=GROUP), tmp_path)
    assert rows["infos/qpos"].shape == (2, 3)
    assert "nothing was not kept: it is empty in every row" in said


def test_an_action_under_another_name_keeps_its_last_step(tmp_path):
    steps = episode([1, 2])
    steps["command"] = steps.pop("action")
    source = write_rlds(tmp_path / "in", [steps])
    assert "--map action=KEY" in refusal(source, tmp_path)
    assert converted(source, tmp_path, "--map", "action=command")[0]["actions"].tolist() == [1, 2]


def test_an_action_that_is_not_kept_explains_the_refusal(tmp_path):
    source = write_rlds(tmp_path / "in", [episode([1]) | {"action": [b"\xff"]}])
    assert "action was not kept: it holds binary data" in refusal(source, tmp_path)


def test_pictures_are_found_in_strings_and_get_the_declared_channels(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    steps = episode([1, 1], raw=[png(pixels)] * 2, camera=[png(pixels), png(pixels[..., 0])])
    rows, _ = converted(write_rlds(tmp_path / "in", [steps], camera=tensor("uint8", 2, 3, 3, kind="image")), tmp_path)
    assert_array_equal(rows["raw"], [pixels, pixels])
    assert_array_equal(rows["camera"], [pixels[..., :3], pixels[..., [0, 0, 0]]])


def test_invalid_episodes_are_kept_with_a_warning(tmp_path):
    episodes = [episode([1], invalid=np.array(flag)) for flag in (False, True)]
    _, said = converted(write_rlds(tmp_path / "in", episodes, {"invalid": tensor("bool")}), tmp_path)
    assert "warning: invalid marks 1 episode as invalid" in said


@pytest.mark.parametrize(
    ("values", "declared", "words"),
    [
        (np.ones(3), tensor("float32"), "more than the 2 values"),
        (np.ones(1), tensor("float32"), "has 1 of the 2 values"),
        (np.ones(7), tensor("float32", 3), "don't fill rows"),
        (np.ones(2), tensor("int64"), "holds floats, where features.json calls for integers"),
        ([b"1234", b"123"], tensor("int32", encoding="bytes"), "a value has 3 bytes"),
        ([b"x\x9c", b"x\x9c"], tensor("int32", encoding="zlib"), "the zlib stream is truncated"),
        ([b"", b""], tensor("uint8", 2, 2, 3, kind="image"), "neither a JPEG nor a PNG"),
        ([png(np.zeros((3, 2), np.uint8))] * 2, tensor("uint8", 2, 3, 1, kind="image"), "a picture is uint8 (3, 2, 1)"),
    ],
)
def test_values_that_belie_their_description_are_refused(tmp_path, values, declared, words):
    said = refusal(write_rlds(tmp_path / "in", [episode([1, 1], odd=values)], odd=declared), tmp_path)
    assert "steps/odd, in episode 0 of made-train.tfrecord-00000-of-00001" in said
    assert words in said


def test_several_splits_ask_which(tmp_path):
    said = refusal(KINDS.parent, tmp_path)
    assert "--select train # 3 episodes in 2 shards" in said
    assert "--select test # 1 episode in 1 shard" in said
    assert "no split 'val'" in refusal(KINDS, tmp_path, "--select", "val")
    assert converted(RLDS, tmp_path, "--select", "kinds/1.0.0/test")[0]["clock"].tolist() == [0]


def test_a_split_with_a_hyphen_is_one(tmp_path):
    folder = write_rlds(tmp_path / "made", [episode([1, 2, 3])])
    next(folder.glob("*.tfrecord*")).rename(folder / "made-val-seen.tfrecord-00000-of-00001")
    info = {"name": "made", "splits": [{"name": "val-seen", "shardLengths": ["1"]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert converted(folder, tmp_path)[0]["actions"].tolist() == [1, 2, 3]


def test_boxes_and_pictures_of_any_channels(tmp_path):
    rng = np.random.default_rng(0)
    frames, boxes = rng.integers(0, 256, (3, 16, 18, 3), np.uint8), rng.random((3, 4), np.float32)
    steps = episode([1, 2, 3], camera=[images.encoded(frame, lossy=False)[0] for frame in frames], box=boxes)
    declared = {"camera": tensor("uint8", 16, 18, -1, kind="image"), "box": tensor("float32", 4, kind="boundingBox")}
    rows, _ = converted(write_rlds(tmp_path / "made", [steps], **declared), tmp_path)
    assert_array_equal(rows["camera"], frames, strict=True)
    assert_array_equal(rows["box"], boxes, strict=True)


def test_one_shard_can_be_given(tmp_path):
    assert converted(KINDS / SECOND_SHARD, tmp_path)[0]["clock"].tolist() == [200, 201, 202, 203]
    assert "no features.json beside it" in refusal(shutil.copy(KINDS / SECOND_SHARD, tmp_path), tmp_path)
    assert "give the folder" in refusal(KINDS / "features.json", tmp_path)


@pytest.mark.parametrize("has_info", [True, False])
@pytest.mark.parametrize(("data", "words"), [(None, "not there"), (POINTER, "Git LFS pointers")])
def test_a_partial_download_converts_with_a_warning(kinds, tmp_path, data, words, has_info):
    (kinds / FIRST_SHARD).write_bytes(data) if data else (kinds / FIRST_SHARD).unlink()
    if not has_info:
        (kinds / "dataset_info.json").unlink()
    rows, said = converted(kinds, tmp_path, *TRAIN)
    assert rows["clock"].tolist() == [200, 201, 202, 203]
    assert f"{words}: {FIRST_SHARD}" in said


def test_a_shard_with_too_few_episodes_is_named(kinds, tmp_path):
    (kinds / SECOND_SHARD).write_bytes(b"")
    assert f"{SECOND_SHARD} holds 0 episodes, where dataset_info.json says 1" in converted(kinds, tmp_path, *TRAIN)[1]


def test_a_shard_that_a_stopped_writer_has_not_listed_is_read(tmp_path):
    folder = shutil.copytree(DEMOS, tmp_path / "demos")
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"].pop()
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert len(converted(folder, tmp_path)[0]["actions"]) == 8


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (FIRST_SHARD, lambda data: data[:-1], f"{FIRST_SHARD}: it is truncated"),
        (FIRST_SHARD, lambda data: data + b"\0", f"{FIRST_SHARD}: it is truncated"),
        (FIRST_SHARD, lambda data: b"\0" + data[1:], f"{FIRST_SHARD}: it is damaged, or no TFRecord"),
        (FIRST_SHARD, lambda data: data.replace(b"train/1", b"train/7"), "episode 1 does not match its checksum"),
        ("features.json", lambda data: None, "it has no features.json"),
        ("features.json", lambda data: data[:-9], "features.json can't be read"),
        ("features.json", lambda data: POINTER, "features.json is a Git LFS pointer"),
        ("features.json", lambda data: data.replace(b'"steps"', b'"frames"'), "no sequence of steps"),
        ("features.json", lambda data: data.replace(b'"feature"', b'"f"'), "not as TFDS writes it"),
        ("dataset_info.json", lambda data: data.replace(b'"tfrecord"', b'"riegeli"'), "in the format riegeli"),
        ("dataset_info.json", lambda data: data.replace(b"{DATASET}", b"../x"), "outside its folder"),
    ],
)
def test_a_faulty_file_is_named(kinds, tmp_path, name, change, words):
    data = change((kinds / name).read_bytes())
    (kinds / name).unlink() if data is None else (kinds / name).write_bytes(data)
    assert words in refusal(kinds, tmp_path, *TRAIN)


def test_a_description_without_shards_is_refused(kinds, tmp_path):
    for shard in kinds.glob("*.tfrecord-*"):
        shard.unlink()
    assert f"none of the split's shards is there: {FIRST_SHARD}" in refusal(kinds, tmp_path, *TRAIN)


def test_a_map_and_its_saved_layout_read_alike(tmp_path):
    pairs = "obs=observation/raw+observation/rounded,action=action/move,-=cloud"
    rows, _ = converted(KINDS, tmp_path, *TRAIN, "--map", pairs, "--save-layout", tmp_path / "layout")
    assert (rows["observations"].shape, rows["actions"].shape, "cloud" in rows) == ((9, 5), (9, 2), False)
    assert_same_rows(converted(KINDS, tmp_path, "--layout", tmp_path / "layout")[0], rows)


def test_other_commands_take_the_folder():
    assert json.loads(run("inspect", DEMOS, "--json").stdout)["rows"] == 8
    assert "with 3 episodes" in run("convert", DEMOS, "--dry-run").output


def test_jpeg_files_are_stored_as_they_are(tmp_path):
    source, files = write_jpegs(tmp_path / "in")
    assert "--compression jpeg" in converted(source, tmp_path)[1]
    converted(source, tmp_path, "--compression", "jpeg")
    assert all(file in (tmp_path / "out.h5").read_bytes() for file in files)


@pytest.mark.parametrize("last_action", [0, 1])
def test_each_frame_is_decoded_once(tmp_path, monkeypatch, last_action):
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 4)
    frames = np.arange(30, dtype=np.uint8).reshape(3, 10, 1, 1) * np.ones((2, 2), np.uint8)
    episodes = [episode([*[1] * 9, last_action], observation=list(map(png, own))) for own in frames]
    seen, decoded = [], images.decoded
    monkeypatch.setattr(images, "decoded", lambda data, **options: seen.append(data) or decoded(data, **options))
    source = write_rlds(tmp_path / "in", episodes, observation=tensor("uint8", 2, 2, 1, kind="image"))
    rows, _ = converted(source, tmp_path)
    assert_array_equal(rows["observations"][:, 0, 0, 0], frames[:, : 9 + last_action, 0, 0].ravel())
    # The first row is read once more, for the types of the fields.
    assert 30 <= len(seen) <= 32


def test_lists_are_read_across_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("replaycli.sources.datasets.rlds.records.PIECE_BYTES", 12)
    monkeypatch.setattr("replaycli.sources.datasets.rlds.records.INDEXED_RECORDS", 3)
    rng = np.random.default_rng(0)
    whole = rng.integers(-(2**63), 2**63, (20, 2, 5)) >> rng.integers(0, 64, (20, 2, 5))
    real = rng.random((20, 2, 7), np.float32)
    episodes = [episode([1, 1], whole=one, real=other) for one, other in zip(whole, real, strict=True)]
    rows, _ = converted(write_rlds(tmp_path / "in", episodes), tmp_path)
    assert_array_equal(rows["whole"], whole.reshape(40, 5))
    assert_array_equal(rows["real"], real.reshape(40, 7))


@pytest.mark.campaign
def test_an_episode_is_never_held_whole(tmp_path):
    states = np.random.default_rng(0).random((3000, 10_000), np.float32)
    source = write_rlds(tmp_path / "in", [episode([1] * 3000, observation=states)])
    tracemalloc.start()
    replaycli.convert(source, tmp_path / "out.h5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < states.nbytes / 2
