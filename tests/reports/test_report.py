"""What a report holds, against the file. tests/browser has what its page shows."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli.reports.packing import packed, shown
from tests.described import write_described
from tests.pixels import cameras, frame, photo, pixel_rows
from tests.reports.reading import data_in, frames_of, table_of, unpacked
from tests.support import ROOT, make_rows, run, write_rows

SAMPLE = ROOT / "sample_data" / "buffer.h5"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def room(monkeypatch):
    return lambda size: monkeypatch.setattr("replaycli.reports.report.MOST_BYTES", size)


def made(source, **options):
    result = replaycli.report(source, "out.html", **options)
    data = data_in(result.path)
    return result, data["report"]["files"][0], data


def data_bytes(result):
    return result.bytes - replaycli.report(write_rows("least.h5", make_rows([1]), force=True)).bytes


def assert_holds(episode, file, rows):
    """At the places that it kept."""
    places = unpacked(episode["places"])
    columns = np.column_stack([rows[name] for name in ("observations", "actions", "rewards", "costs")])[places]
    assert len(file["traces"]) == columns.shape[1]
    np.testing.assert_array_equal(np.column_stack([unpacked(own["values"]) for own in episode["traces"]]), columns)
    np.testing.assert_array_equal(np.column_stack(list(map(unpacked, episode["path"]))), columns[:, :2])
    np.testing.assert_array_equal(unpacked(episode["steps"]), rows["episode_steps"][places])
    np.testing.assert_array_equal(unpacked(episode["violating"]), rows["costs"][places] > 0)
    assert episode["violations"] == (rows["costs"] > 0).sum()
    return places


@pytest.mark.parametrize("shard_size", [None, 10])
def test_a_small_file_is_held_whole(shard_size):
    path = write_rows("in", make_rows(), shard_size=shard_size)
    result, file, data = made(path)
    with replaycli.open(path) as buffer:
        lines, rows = buffer.episodes(), buffer[:]
        for number in range(4):
            places = assert_holds(data[f"episode-0-{number}"], file, buffer.episode(number))
            assert places.tolist() == list(range(lines.length[number]))
    assert (list(result.episodes[0]), result.totals, result.bytes) == ([0, 1, 2, 3], [4], result.path.stat().st_size)
    for name, column in table_of(file).items():
        np.testing.assert_array_equal(column, lines.index if name == "number" else lines[name])
    counts = np.histogram2d(*rows["observations"][:, :2].astype(float).T, 50)[0]
    np.testing.assert_array_equal(unpacked(file["map"]["counts"]), counts.ravel())
    assert data["report"]["distributions"]["total_reward"]["counts"] == [
        np.histogram(lines.total_reward, 30)[0].tolist()
    ]


def test_the_reasons_are_true(room):
    room(60_000)
    result, file, _ = made(SAMPLE)
    lines, (held,) = replaycli.open(SAMPLE).episodes(), result.episodes
    with_reason = {why: number for number, reasons in held.items() for why in reasons}
    assert 5 <= len(held) < 130 and data_bytes(result) <= 60_000
    assert with_reason["best"] == lines.total_reward.idxmax() and with_reason["worst"] == lines.total_reward.idxmin()
    assert with_reason["highest cost"] == lines.total_cost.idxmax()
    assert abs(lines.total_reward.rank()[with_reason["typical"]] - 65) <= 3
    assert "random" in with_reason and not any(thinned for *_, thinned in file["held"])


def test_without_rewards_lengths_rank_and_no_cost_of_zero_stands_out():
    rows = make_rows((7, 12, 5, 9))
    del rows["rewards"]
    result, *_ = made(write_rows("in.h5", rows | {"costs": np.zeros(33)}))
    assert result.episodes == [{0: ["typical"], 1: ["longest"], 2: ["shortest"], 3: ["random"]}]


def test_a_sampled_table_keeps_the_extremes_and_the_faulty_and_says_so(monkeypatch):
    monkeypatch.setattr("replaycli.reports.section.MOST_LISTED", 20)
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 256)
    rows = make_rows([3, 4] * 300)
    rows["actions"][1000, 0] = np.nan
    result, file, data = made(write_rows("in.h5", rows))
    lines, table, faulty = replaycli.open("in.h5").episodes(), table_of(file), rows["episode_ids"][1000]
    assert 20 <= len(table["number"]) <= 46 and file["episodes"] == 600
    np.testing.assert_array_equal(table["total_reward"], lines.total_reward[table["number"]])
    assert {*lines.total_reward.nlargest(5).index, *lines.total_reward.nsmallest(5).index} <= set(table["number"])
    assert "finding: non_finite" in result.episodes[0][faulty]
    (finding,) = file["findings"]["entries"]
    assert (unpacked(finding["rows"]).tolist(), finding["command"]) == ([1000], "replaycli repair in.h5")
    assert sum(data["report"]["distributions"]["length"]["counts"][0]) == 600
    assert any("lists a sample" in note for note in result.notes)


def test_a_table_of_long_texts_shrinks_to_its_room(monkeypatch):
    monkeypatch.setattr("replaycli.reports.section.TABLE_BYTES", 9000)
    rows = make_rows([2] * 200)
    _, file, _ = made(write_described("in.h5", {"number": [f"{n:0150}" for n in rows["episode_ids"]]}, rows=rows))
    numbers, (text,) = table_of(file)["number"], file["table"]["texts"]
    assert 20 < len(numbers) < 60
    assert [int(text["labels"][code]) for code in unpacked(text["codes"])] == numbers.tolist()


def test_a_long_episode_is_thinned_but_keeps_its_end_gap_fault_and_violation(room, monkeypatch):
    room(30_000)
    monkeypatch.setattr("replaycli.store.buffer.MOST_BLOCK_ROWS", 512)
    rows = {name: np.delete(values, [1024, 1025], 0) for name, values in make_rows([4000]).items()}
    rows["actions"][777, 1], rows["costs"] = np.inf, (np.arange(3998) == 1999) / 1
    result, file, data = made(write_rows("in.h5", rows), episodes=0)
    places = assert_holds(data["episode-0-0"], file, rows)
    assert 200 < len(places) < 1000 and {0, 777, 1999, 3997} <= set(places.tolist()) and data_bytes(result) <= 30_000
    assert np.flatnonzero(unpacked(data["episode-0-0"]["gaps"])).tolist() == [np.searchsorted(places, 1024)]
    assert file["held"] == [[0, ["asked for"], True]] and "only some rows" in result.warnings[0]


def test_text_that_outgrows_its_estimate_still_fits(room):
    room(40_000)
    texts = {"said": [f"{step:0190}" for step in range(600)]}
    result, _, data = made(write_described("in.h5", texts, rows=make_rows([600])))
    episode = data["episode-0-0"]
    said = episode["traces"][-1]
    assert [int(said["labels"][code]) for code in unpacked(said["values"])] == unpacked(episode["places"]).tolist()
    assert 20_000 < data_bytes(result) <= 40_000


def test_frames_that_were_asked_for_are_exact_and_others_are_close():
    rows = pixel_rows(cameras, (40, 3))
    path = write_rows("in.h5", rows)
    for options, most_error in (({"episodes": [0]}, 0), ({}, 3)):
        _, file, data = made(path, **options)
        held = dict(zip((own["label"] for own in file["cameras"]), data["episode-0-0"]["cameras"], strict=True))
        assert held.keys() == {"obs/top", "obs/wrist", "obs/depth"}
        assert held["obs/wrist"]["format"] == ("jpeg" if most_error else "png")
        assert abs(frames_of(held["obs/wrist"]) - rows["observations/wrist"][:40].astype(int)).mean() <= most_error


@pytest.mark.campaign
def test_frames_get_smaller_and_then_fewer(room):
    rows = pixel_rows(lambda *place: {"top": photo(*place, (150, 200)), "state": np.float32(place)}, [24])
    path, found = write_rows("in.h5", rows), []
    for size in (95_000, 35_000):
        room(size)
        result, file, data = made(path)
        (camera,) = data["episode-0-0"]["cameras"]
        found.append((camera["width"] < 200, camera["frames"] < 24, file["held"][0][2]))
        means = rows["observations/top"][unpacked(camera["indices"])].mean(axis=(1, 2))
        assert abs(frames_of(camera).mean(axis=(1, 2)) - means).max() < 1.5 and data_bytes(result) <= size
    assert found == [(True, False, False), (True, True, True)]


def test_only_pictures_are_mapped_by_their_components_and_unlike_files_apart():
    paths = [write_rows("pixels.h5", pixel_rows(frame, (5, 4))), write_rows("states.h5", make_rows())]
    pixels, states = (own["map"]["axes"][0]["label"] for own in made(paths)[2]["report"]["files"])
    assert (pixels[:4], states) == ("PC 1", "obs[0]")


def test_fields_and_axes_are_chosen_and_the_command_for_more_keeps_them():
    write_rows("-a b.h5", rows := make_rows())
    _, file, data = made("-a b.h5", fields=["-rewards"], x="so_far(rewards)", y="act[1]", episodes="-1")
    assert [own["label"] for own in file["traces"]] == ["-rewards"] and list(data) == ["report", "episode-0-3"]
    np.testing.assert_allclose(unpacked(data["episode-0-3"]["path"][0]), rows["rewards"][24:].cumsum())
    assert run(*shlex.split(file["command"])[1:], "--episodes", 3, "-o", "again.html").exit_code == 0
    assert data_in(Path("again.html"))["episode-0-3"] == data["episode-0-3"]


def test_findings_are_of_the_moment_at_which_a_live_buffer_was_opened():
    class Writing(replaycli.Reporter):
        def progress(self, label, total):
            live.add(**{name: values[0] for name, values in rows.items() if not name.startswith("episode")})
            return super().progress(label, total)

    rows = make_rows([10] * 6)
    rows["actions"][45] = np.nan
    with replaycli.create("live.h5", capacity=60) as live:
        live.extend(**rows)
        _, file, _ = made("live.h5", reporter=Writing())
    assert unpacked(file["findings"]["entries"][0]["rows"]).tolist() == [45]


def test_a_small_camera_leaves_its_room_to_a_large_one(room):
    room(60_000)
    rows = pixel_rows(lambda *place: {"a": frame(*place, (64, 64)), "b": frame(*place, (16, 16))}, [8])
    _, _, data = made(write_rows("in.h5", rows), episodes=np.array(0))
    for name, camera in zip("ab", data["episode-0-0"]["cameras"], strict=True):
        np.testing.assert_array_equal(frames_of(camera), rows[f"observations/{name}"])


def test_episodes_without_room_are_named_on_the_page_too(room):
    room(4500)
    write_rows("in.h5", make_rows())
    said = run("report", "in.h5", "--episodes", "0-2", "--episodes", 3).stderr
    data = data_in(Path("in.report.html"))
    lost = [str(number) for number in range(4) if f"episode-0-{number}" not in data]
    assert lost and all(f"no room for episode {', '.join(lost)};" in own for own in (said, data["report"]["notes"][0]))


def test_a_pipe_in_and_out():
    rows = make_rows()
    rows["rewards"][3] = np.nan
    piped = run("report", "-", "-o", "-", stdin=write_rows("in.h5", rows).read_bytes())
    Path("out.html").write_bytes(piped.stdout_bytes)
    (file,) = data_in(Path("out.html"))["report"]["files"]
    assert (file["findings"]["command"], file["command"]) == ("replaycli repair FILE", "replaycli report FILE")
    assert b"replaycli-tmp" not in piped.stdout_bytes


def test_only_an_earlier_report_is_replaced_and_it_comes_out_the_same():
    write_rows("in.h5", make_rows())
    assert "holding 4 of 4 episodes" in run("report").stderr
    first = (page := Path("in.report.html")).read_bytes()
    assert run("report").exit_code == 0 and page.read_bytes() == first
    page.write_text("<p>mine</p>")
    assert "--force" in run("report").stderr and page.read_text() == "<p>mine</p>"
    assert run("report", "--force").exit_code == 0 and page.read_bytes() == first


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--episodes 4", 1, "has no episode 4: it has 4 episodes"),
        ("--episodes 3-1", 2, "such as 3,17,40-45"),
        ("--episodes best", 2, "such as 3,17,40-45"),
        ("--episodes 0-999999999999", 2, "at most 2,000"),
        ("--field speed", 2, "speed"),
        ("--x obs", 2, "obs"),
        ("--label a --label b", 2, "one --label for each file"),
        ("-o out.pdf", 2, "must end in .html"),
        ("in.h5 " * 24, 2, "at most 24 files"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(words, code, message):
    write_rows("in.h5", make_rows())
    result = run("report", "in.h5", *words.split())
    assert result.exit_code == code and message in result.stderr
    assert [path.name for path in Path().iterdir()] == ["in.h5"]


@pytest.mark.parametrize(
    ("values", "kind"),
    [([0, 255], "u1"), ([-1, 256], "i2"), ([2**31 - 1], "i4"), ([0.5, np.nan, -np.inf], "f4"), ([0.1, 1e300], "f8")],
)
def test_arrays_take_the_narrowest_type_that_is_exact(values, kind):
    text = packed(np.array(values))
    assert text[:2] == kind
    np.testing.assert_array_equal(unpacked(text), values)


def test_text_is_short_in_bytes_too():
    assert shown("a\x1b\u202e\udc80") == r"a\x1b\u202e\udc80"
    assert len(shown("e" + "\u0301" * 100_000)) < 500
