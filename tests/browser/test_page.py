"""The report as a reader uses it. What it shows must equal the file."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import replaycli
from replaycli.store.metadata import Metadata
from tests.described import write_described
from tests.pixels import photo, pixel_rows
from tests.support import ROOT, make_rows, write_rows
from tests.teams import team_rows, write_team

VECTORS, CAMERAS = (ROOT / "sample_data" / name for name in ("buffer.h5", "cameras.h5"))
EPISODES = replaycli.open(VECTORS).episodes()
MARKUP = '</script><img src=x onerror="console.log(1)"><b>&amp; $title <!--'
# From a copy, since Chromium complains when a canvas is read again and again.
READ = """const pen = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
pen.drawImage(canvas, 0, 0);
const { data } = pen.getImageData(0, 0, canvas.width, canvas.height);"""
PIXELS, IS_PAINTED = (f"canvas => {{ {READ} return {end}; }}" for end in ("data.join(' ')", "data.some(Boolean)"))


def listed(page):
    return [int(text) for text in page.locator(".list tbody th").all_text_contents()]


def readouts(page):
    pairs = "all => all.map(one => [one.querySelector('bdi').textContent, one.querySelector('output').title])"
    return dict(page.locator(".traces figure").evaluate_all(pairs))


def tile(page, label):
    return page.locator(f".tile:has(dt:text-is('{label}')) dt + dd")


def pixels_of(canvas):
    return np.array(canvas.evaluate(PIXELS).split(), int).reshape(int(canvas.get_attribute("height")), -1, 4)


def frame_on(page, label):
    canvas = page.get_by_role("img", name=label, exact=True)
    expect(canvas).to_have_attribute("aria-busy", "false")
    return pixels_of(canvas)[..., :3]


def wait_until_painted(canvas):
    canvas.scroll_into_view_if_needed()
    for _ in range(500):
        if canvas.evaluate(IS_PAINTED):
            return
        canvas.page.wait_for_timeout(20)
    pytest.fail(f"{canvas.get_attribute('aria-label')} stays blank")


def expect_step(page, step):
    expect(page.locator(".position strong")).to_have_text(f"step {step}")


def test_the_overview_has_the_file_s_numbers(visit):
    page, rows = visit(VECTORS), replaycli.open(VECTORS)[:]
    expect(tile(page, "rows")).to_have_text(f"{len(rows['rewards']):,}")
    expect(tile(page, "mean return")).to_have_text(f"{EPISODES.total_reward.mean():.4g}")
    expect(page.locator("#findings")).to_contain_text("No problems found")
    cells = page.locator(".fields tr:has(th:text-is('rewards')) td.number").evaluate_all(
        "all => all.map(td => td.title)"
    )
    assert list(map(float, cells)) == pytest.approx(
        [kind(rows["rewards"]) for kind in (np.min, np.max, np.mean, np.std)]
    )
    page.locator(".pick", has_text="best").click()
    expect(page.locator(".heading h2")).to_have_text(f"Episode {EPISODES.total_reward.idxmax()}")


def test_a_bar_lists_the_episodes_that_it_counts(visit):
    page = visit(VECTORS)
    wait_until_painted(canvas := page.get_by_role("img", name="distribution of the length"))
    place = {"x": canvas.bounding_box()["width"] - 13, "y": 60}
    longest = EPISODES.index[EPISODES.length == 80].tolist()
    canvas.hover(position=place)
    expect(page.get_by_role("tooltip")).to_have_text(f"{len(longest)} episodeslength 80")
    canvas.click(position=place)
    expect(page.get_by_role("status")).to_have_text(f"{len(longest)} of 130 episodes")
    assert listed(page) == longest


def test_the_table_sorts_filters_turns_and_is_remembered(visit):
    page = visit(VECTORS, "episodes")
    assert listed(page) == list(range(100))
    page.get_by_role("button", name="Next").click()
    page.get_by_role("link", name="110").click()
    expect_step(page, 0)
    page.go_back()
    expect(page.locator(".pager")).to_contain_text("101 to 130")
    assert listed(page) == list(range(100, 130))
    page.get_by_role("button", name="return").click()
    assert listed(page)[0] == EPISODES.total_reward.idxmin()
    page.get_by_role("button", name="return").click()
    best = EPISODES.sort_values("total_reward", ascending=False)
    assert listed(page) == best.index[:100].tolist()
    titles = page.locator(".list tbody td:nth-child(2)").evaluate_all("all => all.map(td => td.title)")
    assert list(map(float, titles)) == best.total_reward[:100].tolist()
    for text, query in {
        "cost>0 and terminal": "total_cost > 0 and terminated",
        "length <= 33, end = TERMINAL": "length <= 33",
    }.items():
        page.get_by_role("searchbox").fill(text)
        assert listed(page) == best.query(query).index.tolist() != []
    page.reload()
    assert listed(page) == best.query(query).index.tolist()
    first, second = listed(page)[:2]
    page.locator(".list tbody td").first.click()
    expect(page.locator(".heading h2")).to_have_text(f"Episode {first}")
    page.reload()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".heading h2")).to_have_text(f"Episode {second}")
    page.get_by_role("link", name="Episodes").click()
    page.get_by_role("searchbox").fill("speed > 1")
    expect(page.get_by_role("status")).to_contain_text("there is no column speed")


def test_a_point_opens_its_episode(visit):
    page = visit(VECTORS, "episodes&filter=episode=41")
    wait_until_painted(canvas := page.locator(".scatter canvas"))
    pixels = pixels_of(canvas)
    y, x = np.argwhere((pixels[..., 2] - pixels[..., 0] > 150) & (pixels[..., 3] > 200)).mean(axis=0)
    canvas.click(position={"x": x, "y": y})
    expect(page.locator(".heading h2")).to_have_text("Episode 41")


def test_one_cursor_moves_values_frames_and_the_address(visit):
    page, rows = visit(CAMERAS, "episode=2&row=31"), replaycli.open(CAMERAS).episode(2)
    last = len(rows["rewards"]) - 1
    names = [
        "obs/state.x",
        "obs/state.y",
        "obs/state.vx",
        "obs/state.vy",
        "act.thrust_x",
        "act.thrust_y",
        "rewards",
        "costs",
    ]
    columns = np.column_stack([rows[name] for name in ("observations/state", "actions", "rewards", "costs")])

    def assert_at(step):
        expect_step(page, step)
        assert {name: float(text) for name, text in readouts(page).items()} == dict(
            zip(names, columns[step], strict=True)
        )
        for camera in ("top", "onboard"):
            np.testing.assert_array_equal(frame_on(page, f"obs/{camera}"), rows[f"observations/{camera}"][step])
        assert page.locator(".violating").count() == 2 * (rows["costs"][step] > 0)

    assert_at(3)
    for key, step in (("ArrowRight", 4), ("End", last), ("ArrowRight", last), ("ArrowLeft", last - 1), ("Home", 0)):
        page.keyboard.press(key)
        assert_at(step)
    wait_until_painted(trace := page.locator(".trace canvas").first)
    trace.click(position={"x": trace.bounding_box()["width"] - 15, "y": 30})
    assert_at(last)
    wait_until_painted(page.locator(".path canvas"))
    dot = page.locator(".dot").bounding_box()
    page.get_by_role("slider").fill("1")
    assert_at(1)
    page.mouse.click(dot["x"] + 7, dot["y"] + 7)
    assert_at(last)
    page.get_by_role("slider").fill("5")
    expect(page).to_have_url(re.compile("#episode=2&row=33$"))
    page.reload()
    assert_at(5)
    expect(tile(page, "end")).to_have_text("terminal")
    expect(page.locator(".heading")).to_contain_text("hurry to the goal")


def test_it_plays_at_the_card_s_rate_pauses_and_stops_at_the_end(visit):
    page = visit(CAMERAS, "episode=2")
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.get_by_role("button", name="Play").click()
    page.clock.run_for(700)
    expect_step(page, 3)
    page.get_by_role("button", name="Pause").click()
    page.clock.run_for(1000)
    expect_step(page, 3)
    page.locator(".heading h2").click()
    page.keyboard.press("Space")
    page.clock.run_for(5000)
    expect_step(page, 9)
    expect(page.get_by_role("button", name="Play")).to_be_visible()


@pytest.mark.parametrize(("across", "up", "moves"), [(0, 15, False), (15, 0, True)])
def test_a_finger_moves_the_cursor_only_sideways(visit, across, up, moves):
    page = visit(VECTORS, "episode=0", width=375, touch=True)
    wait_until_painted(trace := page.locator(".trace canvas").first)
    box, session = trace.bounding_box(), page.context.new_cdp_session(page)
    for count, kind in enumerate(["touchStart", *["touchMove"] * 8]):
        point = {"x": box["x"] + 150 + across * count, "y": box["y"] + 40 - up * count}
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    step = expect(page.locator(".position strong"))
    (step.not_to_have_text if moves else step.to_have_text)("step 0")


def test_a_key_that_is_held_down_does_not_flood_the_history(visit):
    page = visit(VECTORS, "episode=0")
    repeats = """() => new Promise(async (done) => {
      for (let count = 0; count < 20; count++) {
        const event = new KeyboardEvent("keydown", { key: "ArrowDown", repeat: count > 0, bubbles: true });
        document.body.dispatchEvent(Object.defineProperty(event, "timeStamp", { value: 1000 + 30 * count }));
        await new Promise(requestAnimationFrame);
        await new Promise(setTimeout);
      }
      done();
    })"""
    page.evaluate(repeats)
    expect(page.locator(".heading h2")).to_have_text("Episode 2")


def test_printing_paints_the_charts_that_were_never_in_view(visit):
    page = visit([VECTORS, CAMERAS], width=375)
    last = page.locator("canvas").last
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert not last.evaluate(IS_PAINTED)
    page.pdf()
    assert last.evaluate(IS_PAINTED)


def test_jpeg_frames_of_several_strips_are_their_row_s(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("replaycli.reports.frames.STRIP_HEIGHT", 200)
    rows = pixel_rows(lambda *place: {"top": photo(*place, (50, 64)), "state": np.float32(place)}, [60])
    page = visit(write_rows(tmp_path / "in.h5", rows), "episode=0")
    expect(page.locator(".camera")).to_contain_text("as JPEG")
    for step in (0, 2, 3, 59, 31):
        page.get_by_role("slider").fill(str(step))
        errors = abs(frame_on(page, "obs/top") - rows["observations/top"]).mean(axis=(1, 2, 3))
        assert errors[step] < 3 and errors[step] == errors[max(step - 5, 0) : step + 5].min()


def test_a_finding_leads_to_its_row(visit, tmp_path):
    rows = make_rows()
    rows["observations"][10, 2], rows["actions"][10, 0] = np.nan, -np.inf
    page = visit(write_rows(tmp_path / "in.h5", rows))
    expect(page.locator(".finding code")).to_have_text(replaycli.validate(tmp_path / "in.h5")["command"])
    page.locator(".finding").get_by_role("link", name="10").click()
    expect_step(page, 3)
    assert (readouts(page)["obs[2]"], readouts(page)["act[0]"]) == ("NaN", "-inf")


def test_filters_take_numbers_as_the_table_writes_them_and_find_every_faulty_episode(visit, tmp_path):
    rows = make_rows([1] * 20 + [1200, 900])
    rows["rewards"] = np.full(2120, 0.1, np.float32)
    rows["actions"][5:40] = np.nan
    texts = {"end": np.where(rows["episode_ids"] == 3, "crash", "fine").tolist()}
    page = visit(write_described(tmp_path / "in.h5", texts, rows=rows), "episodes", episodes=[2, 20])
    filters = {"length > 1,000": [20], "return > 0.1": [20, 21], "return=0.1 AND held=yes": [2], "_end = crash": [3]}
    for text, numbers in (filters | {"non_finite": list(range(5, 21))}).items():
        page.get_by_role("searchbox").fill(text)
        assert listed(page) == numbers, text
    page.get_by_role("link", name="20").click()
    expect(page.locator(".remarks")).to_contain_text("28 29 and 10 more")
    page.get_by_role("button", name="27").click()
    expect_step(page, 7)


def test_what_is_left_out_is_said_with_its_command(visit, monkeypatch):
    monkeypatch.setattr("replaycli.reports.section.MOST_LISTED", 10)
    monkeypatch.setattr("replaycli.reports.report.MOST_BYTES", 16_000)
    page = visit(VECTORS, "episodes", episodes=[1])
    expect(page.locator(".coverage")).to_contain_text(f"a sample, {len(listed(page))} of 130 episodes")
    other = listed(page)[-1]
    page.get_by_role("link", name=str(other), exact=True).click()
    expect(page.locator(".absent code")).to_contain_text(f"buffer.h5 --episodes {other} ")
    page.keyboard.press("ArrowUp")
    expect(page.locator(".remarks")).to_contain_text(re.compile(r"only \d+ of its 80 rows"))
    page.keyboard.press("End")
    expect_step(page, 79)


def test_several_files_keep_their_episodes_apart(visit, tmp_path):
    rows = team_rows()
    page = visit([VECTORS, write_team(tmp_path / "team.h5", rows)], "episodes", labels=["one", "team"])
    page.get_by_role("combobox", name="File").select_option("team")
    assert listed(page) == [0, 1, 2, 3]
    page.get_by_role("link", name="1", exact=True).click()
    expect(tile(page, "length")).to_have_text("14")
    assert float(readouts(page)["obs/b[0]"]) == rows["observations/b"][9, 0]
    page.keyboard.press("End")
    assert readouts(page)["obs/b[0]"] == "absent"
    page.goto(page.url.replace("file=1", "file=2"))
    expect(page.locator("main")).to_contain_text("no file 2")


def test_text_from_a_file_stays_text(visit, tmp_path):
    texts = {MARKUP.replace("/", ""): [MARKUP] * 33, "said": [MARKUP, "b", "c"] * 11}
    path = write_described(tmp_path / "<i>.h5", texts, names=(MARKUP, "b", "c"), card={MARKUP: MARKUP})
    step = {"command": MARKUP, "options": {MARKUP: MARKUP}, "inputs": [{"name": MARKUP}]}
    other = write_rows(tmp_path / "other.h5", make_rows(), metadata=Metadata(history=[step]))
    page = visit([path, other], title=MARKUP)
    assert page.title() == MARKUP
    for topic in ("h1", "#card", "#labels", "#fields", "#history"):
        expect(page.locator(topic)).to_contain_text(MARKUP)
    for address in ("overview", "episodes", "episode=0"):
        page.goto(f"{page.url.partition('#')[0]}#{address}")
        expect(page.locator(f"main > .{address.partition('=')[0]}")).to_contain_text(MARKUP)
        assert page.locator("img, b, i:not(.key)").count() == 0
    assert readouts(page)["said"] == MARKUP


def dataset(kind, folder):
    rows = make_rows()
    ways = {
        "text": lambda: write_described(
            folder / "in.h5", dict.fromkeys(["observations", "next_observations"], [*"abc"] * 11), names=None
        ),
        "one row": lambda: write_rows(folder / "in.h5", make_rows([1])),
        "empty": lambda: write_rows(folder / "in.h5", {name: values[:0] for name, values in rows.items()}),
        "fragments": lambda: write_rows(folder / "in.h5", {name: values[1::3] for name, values in rows.items()}),
        "extremes": lambda: write_rows(folder / "in.h5", rows | {"rewards": np.resize([1e308, -1e308, 5e-324], 33)}),
    }
    return {"vectors": VECTORS, "cameras": CAMERAS, "several": [VECTORS, CAMERAS]}.get(kind) or ways[kind]()


@pytest.mark.parametrize(("width", "scheme"), [(1366, "light"), (360, "dark")])
@pytest.mark.parametrize("kind", ["vectors", "cameras", "several", "text", "one row", "empty", "fragments", "extremes"])
def test_every_view_is_drawn_within_the_width(visit, tmp_path, kind, width, scheme):
    page = visit(dataset(kind, tmp_path), width=width, scheme=scheme)
    for view in ("Overview", "Episodes", "One episode"):
        (link := page.get_by_role("navigation").get_by_role("link", name=view, exact=True)).click()
        expect(link).to_have_attribute("aria-current", "page")
        for canvas in page.locator("canvas").all() if kind != "empty" else ():
            wait_until_painted(canvas)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not re.search(r"undefined|null|false\b|\[object", page.locator("main").inner_text())
    expect(page.locator("html")).to_have_attribute("data-theme", scheme)
    page.get_by_role("button", name="light and dark").click()
    expect(page.locator("html")).not_to_have_attribute("data-theme", scheme)
