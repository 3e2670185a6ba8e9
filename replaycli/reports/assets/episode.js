// One episode: its facts, its cameras, its path and its traces, under one cursor.

import { cameraPanel } from "./cameras.js";
import { Cursor, player } from "./cursor.js";
import { addressOf, episodeOf, files, several, TOTALS } from "./data.js";
import { button, command, el, icon } from "./dom.js";
import { counted, exactly, rounded } from "./format.js";
import { pathMap } from "./maps.js";
import { commandFor, fileName, findingTags, reasons, tile } from "./parts.js";
import { selection } from "./selection.js";
import { isSteadyText, tracePanel } from "./traces.js";

const TRACE_COLOURS = { rewards: "--file-2", costs: "--danger", actions: "--file-3" };
// Browsers limit how often a page may change its address.
const ADDRESS_DELAY = 300;
const LISTED_ROWS = 10;
let lastOpened = 0;

/** The episodes before and after this one that can be opened, as the table now has them. */
function neighbours(line) {
  const { shown } = selection.lines();
  const order = (shown.includes(line) ? shown : line.file.lines).filter((own) => own.why || own === line);
  return [-1, 1].map((offset) => order[order.indexOf(line) + offset]);
}

function heading(line, around, episode) {
  const arrow = (name, label, other) =>
    el(
      "a.button",
      other ? { id: `to-${name}`, href: addressOf(other.file, other.number) } : { "aria-disabled": "true" },
      icon(name),
      el("span.unseen", label),
    );
  const totals = Object.entries(TOTALS).filter(([name]) => name in line);
  const start = episode?.steps[0] ? `from step ${rounded(episode.steps[0])}` : "";
  return el(
    ".panel.heading",
    el(
      ".controls",
      arrow("back", "Previous episode", around[0]),
      arrow("on", "Next episode", around[1]),
      el("h2", `Episode ${line.number}`),
      several && fileName(line.file),
      el("span", reasons(line), findingTags(line)),
      episode && episode.id !== String(line.number) && el("span.muted", `id ${episode.id}`),
    ),
    el(
      "dl.tiles",
      totals.map(([name, word]) => tile(word, el("span", { title: exactly(line[name]) }, rounded(line[name])))),
      episode && "total_cost" in line && tile("violations", rounded(episode.violations)),
      tile("end", episode?.ending ?? line.end, episode && !line.complete && `a fragment ${start}`),
    ),
    episode?.traces
      .filter(isSteadyText)
      .map((trace) => el("p", el("span.muted", `${trace.label} `), el("bdi", trace.labels[0]))),
  );
}

function remarks(line, episode, cursor) {
  const { traces, cameras } = line.file.left_out;
  const leftOut = [traces && counted(traces, "dimension"), cameras && counted(cameras, "camera")].filter(Boolean);
  const kept =
    episode.places.length < line.length
      ? `${rounded(episode.places.length)} of its ${rounded(line.length)} rows`
      : "some of its frames";
  const link = (row) => [" ", button(rounded(row), () => cursor.seekPlace(row - line.first_row), { class: "link" })];
  const findings = line.findings.map(({ rows, count, severity, message }) => {
    const own = rows.filter((row) => line.file.lineOf(row) === line);
    const isCut = rows.length < count && own.at(-1) === rows.at(-1);
    const more =
      own.length > LISTED_ROWS
        ? ` and ${isCut ? "at least " : ""}${rounded(own.length - LISTED_ROWS)} more`
        : isCut && " and perhaps more";
    return [
      el(`span.tag.${severity}`, severity),
      ` In the file: ${message}. Rows in this episode:`,
      own.slice(0, LISTED_ROWS).map(link),
      more,
    ];
  });
  const all = [
    line.thinned && el("strong", `There was room for only ${kept}. A report of fewer episodes or fields holds more.`),
    leftOut.length > 0 && `Not shown: ${leftOut.join(" and ")}. --field chooses them.`,
    ...findings,
    ...episode.notes,
  ].filter(Boolean);
  return (
    all.length > 0 &&
    el(
      ".panel.remarks",
      all.map((own) => el("p", own)),
    )
  );
}

function keyOf(episode) {
  const key = (kind, text) => el("span", el(`i.key.${kind}`), text);
  const press = (keys, text) =>
    el(
      "span",
      keys.map((name) => el("kbd", name)),
      text,
    );
  return el(
    ".legend",
    episode.violations > 0 && key("band", "violation: cost above 0"),
    episode.gaps.includes(1) && key("gap", "a break in the steps"),
    episode.traces.some((trace) => !trace.values.every(Number.isFinite)) && el("span", el("b.bad", "× "), "not finite"),
    el(".legend.keys", press(["←", "→"], "rows"), press(["↑", "↓"], "episodes"), press(["space"], "play")),
  );
}

function notHeld(file, number, line) {
  const exists = Number.isInteger(number) && number >= 0 && number < file.episodes;
  if (!exists) return el("p.panel", `${file.name} has no such episode: it has ${counted(file.episodes, "episode")}.`);
  const words = `To stay small, this report holds ${rounded(file.heldLines.length)} of ${counted(file.episodes, "episode")}, and episode ${number} is not among them. This makes one that holds it:`;
  return el(
    ".episode",
    line && heading(line, neighbours(line)),
    el(".panel.absent", el("p", words), command(commandFor(file, [number]))),
  );
}

function rowsOf(line, episode, cursor) {
  const trace = (own) => tracePanel(own, TRACE_COLOURS[own.root] ?? "--accent", episode, cursor);
  // Rewards and costs are few, and would otherwise come after hundreds of observations.
  const isOutcome = (own) => Number(["rewards", "costs"].includes(own.root));
  const traces = episode.traces.filter((own) => !isSteadyText(own)).sort((a, b) => isOutcome(b) - isOutcome(a));
  const side = [
    episode.cameras.length > 0 &&
      el(
        ".cameras",
        episode.cameras.map((camera) => cameraPanel(camera, episode, cursor)),
      ),
    episode.path && el("figure.panel.path", el("figcaption", "path"), pathMap(line.file.map, episode, cursor)),
  ];
  return el(
    episode.cameras.length ? ".rows.filmed" : ".rows",
    side.some(Boolean) && el(".side", side),
    traces.length > 0 && el(".traces", traces.map(trace)),
  );
}

export function episodeView(address) {
  const isNamed = Boolean(address.get("episode"));
  const first = files.flatMap((own) => own.picks)[0];
  const file = isNamed ? files[address.get("file") ?? 0] : (first?.file ?? files[0]);
  if (!file?.lines)
    return { node: el("p.panel", `This report has no file ${address.get("file")}: they count from 0.`) };
  const number = isNamed ? Number(address.get("episode")) : first?.number;
  const line = file.lines.find((own) => own.number === number);
  // The browser keeps the table's order with the address, even over a reload.
  if (history.state?.table) selection.read(new URLSearchParams(history.state.table.slice(1)));
  const around = line ? neighbours(line) : [];
  const open = (other, { repeat, timeStamp }) => {
    if (!other || (repeat && timeStamp - lastOpened < ADDRESS_DELAY)) return;
    lastOpened = timeStamp;
    location.assign(addressOf(other.file, other.number));
  };
  const keys = { ArrowUp: (event) => open(around[0], event), ArrowDown: (event) => open(around[1], event) };
  if (!line?.why) return { node: notHeld(file, number, line), keys };

  const episode = episodeOf(line);
  const cursor = new Cursor(episode.places, file.fps);
  const node = el(
    ".episode",
    heading(line, around, episode),
    remarks(line, episode, cursor),
    player(cursor, episode, line.first_row),
    keyOf(episode),
    rowsOf(line, episode, cursor),
  );
  let [timer, own] = [null, location.hash];
  const remember = () => {
    // The reader may have left, though the page has not heard of it yet.
    if (location.hash !== own) return;
    const row = cursor.index && line.first_row + episode.places[cursor.index];
    history.replaceState({ table: selection.address() }, "", addressOf(file, number, row));
    own = location.hash;
  };
  cursor.seekPlace((Number(address.get("row")) || 0) - line.first_row);
  remember();
  cursor.watch(() => {
    clearTimeout(timer);
    if (!cursor.playing) timer = setTimeout(remember, ADDRESS_DELAY);
  });
  const move = (sign) => (event) => cursor.seek(cursor.index + sign * (event.shiftKey ? 10 : 1));
  return {
    node,
    keys: {
      ...keys,
      ArrowLeft: move(-1),
      ArrowRight: move(1),
      Home: () => cursor.seek(0),
      End: () => cursor.seek(cursor.last),
      " ": () => cursor.toggle(),
    },
    close() {
      cursor.stop();
      clearTimeout(timer);
    },
  };
}
