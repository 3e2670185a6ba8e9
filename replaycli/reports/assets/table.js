// The episodes: a plot and a table of the same lines, to filter, sort and open.

import { axisAround, Chart, outline } from "./chart.js";
import { addressOf, files, several } from "./data.js";
import { button, command, el, fill } from "./dom.js";
import { counted, exactly, rounded } from "./format.js";
import { commandFor, coverage, fileName, reasonsOf } from "./parts.js";
import { COLUMNS, selection } from "./selection.js";

const PAGE_LINES = 100;
const MOST_NAMED = 20;
const REACH_PIXELS = 14;
const NUMBER_COLUMNS = COLUMNS.filter((column) => column.isNumber);
// Where the table was left, for coming back to it.
let left = {};
const plotted = { y: NUMBER_COLUMNS[1], x: NUMBER_COLUMNS.slice(2).find(tellsApart) ?? NUMBER_COLUMNS[0] };

/** Whether every file has a column, and its values differ. */
function tellsApart({ value }) {
  const values = new Set(files.flatMap((file) => file.lines.map(value)));
  return values.size > 1 && !values.has(undefined);
}

function choice(label, options, chosen, change) {
  const option = ([text, value]) => el("option", { selected: value === chosen }, text);
  const onchange = ({ target }) => change(options[target.selectedIndex][1]);
  return el("select", { "aria-label": label, onchange }, options.map(option));
}

function scatter(shown) {
  let points = [];
  const caption = el("span");
  const chart = new Chart("scatter", "A point for each episode", ({ pen }) => {
    const { x, y } = plotted;
    const drawn = shown().filter((line) => Number.isFinite(x.value(line)) && Number.isFinite(y.value(line)));
    chart.axes(...[x, y].map(({ name, value }) => ({ ...axisAround(drawn.map(value), 0.05), label: name })));
    points = drawn.map((line) => ({ line, x: chart.x(x.value(line)), y: chart.y(y.value(line)) }));
    const [colours, paper] = [files.map((file) => chart.colour(file.colour)), chart.colour("--panel")];
    const isCrowded = points.length > 3000;
    for (const isHeld of [false, true]) {
      pen.globalAlpha = isHeld ? 0.9 : isCrowded ? 0.2 : 0.4;
      for (const point of points.filter(({ line }) => Boolean(line.why) === isHeld)) {
        const { index, shape } = point.line.file;
        Object.assign(pen, { fillStyle: colours[index], strokeStyle: paper });
        pen.beginPath();
        outline(pen, shape, point.x, point.y, isHeld ? 4.2 : isCrowded ? 1.6 : 2.6);
        pen.fill();
        if (isHeld) pen.stroke();
      }
    }
    const lost = shown().length - drawn.length;
    fill(
      caption,
      drawn.some((line) => !line.why) && "Large points can be opened. ",
      lost > 0 && `${counted(lost, "episode")} without these values left out.`,
    );
  });
  chart.explain((x, y) => {
    // One that can be opened wins over a nearer one that can't.
    const distance = (point) => Math.hypot(point.x - x, point.y - y) + (point.line.why ? 0 : 4);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
    if (!nearest || distance(nearest) > REACH_PIXELS) return null;
    const { line } = nearest;
    const known = NUMBER_COLUMNS.slice(1).filter(({ value }) => value(line) !== undefined);
    const facts = known.map(({ name, value }) => `${name} ${rounded(value(line))}`);
    return {
      lines: [
        `Episode ${line.number}`,
        several && line.file.name,
        ...facts,
        ...line.findings.map(({ check }) => `finding: ${check}`),
        line.why ? reasonsOf(line).join(", ") : "not in this report",
      ],
      address: addressOf(line.file, line.number),
    };
  });
  const options = NUMBER_COLUMNS.map((column) => [column.name, column]);
  const axis = (name) =>
    choice(`The ${name} axis`, options, plotted[name], (column) => {
      plotted[name] = column;
      chart.repaint();
    });
  const legend = el(".legend", several && files.map(fileName), caption);
  return { chart, node: el(".panel.plot", el(".controls", axis("y"), "against", axis("x")), chart.node, legend) };
}

function tableLine(line) {
  const href = addressOf(line.file, line.number);
  const cell = ({ value, isNumber, cell: content }, place) => {
    const own = value(line);
    if (!place) return el("th.number", { scope: "row" }, el("a", { href }, String(own)));
    if (content) return el("td", content(line));
    if (isNumber) return el("td.number", { title: own !== undefined && exactly(own) }, rounded(own));
    return el("td.text", { title: own }, own ?? "–");
  };
  const onclick = (event) => {
    if (!event.target.closest("a") && getSelection().isCollapsed) location.hash = href;
  };
  return el(line.why ? "tr" : "tr.muted", { onclick }, COLUMNS.map(cell));
}

/** For a filter that finds episodes which the report does not hold. */
function commandsFor(shown) {
  return files.map((file) => {
    const own = shown.filter((line) => line.file === file).slice(0, MOST_NAMED);
    const words = `To open the first ${own.length > 1 ? `${own.length} ` : ""}of these${several ? ` in ${file.name}` : ""}:`;
    const numbers = own.map((line) => line.number);
    return own.some((line) => !line.why) && [el("p.muted", words), command(commandFor(file, numbers))];
  });
}

export function episodesView(address) {
  selection.read(address);
  let shown = [];
  const plot = scatter(() => shown);
  const [body, pager, status, others] = [
    el("tbody"),
    el(".controls.pager"),
    el("span.status", { role: "status" }),
    el("div"),
  ];
  const headings = COLUMNS.map(({ name, isNumber }, sort) => {
    const resort = () => change({ sort, descending: selection.sort === sort && !selection.descending });
    return el(isNumber ? "th.number" : "th", { scope: "col" }, button(name, resort));
  });

  function turnTo(first) {
    left = { address: selection.address(), first };
    const page = shown.slice(first, first + PAGE_LINES);
    const turn = (text, to) => button(text, () => turnTo(to), { disabled: to < 0 || to >= shown.length });
    const place = `${rounded(first + 1)} to ${rounded(first + page.length)} of ${rounded(shown.length)}`;
    fill(body, page.map(tableLine));
    fill(
      pager,
      shown.length > PAGE_LINES && [turn("Previous", first - PAGE_LINES), place, turn("Next", first + PAGE_LINES)],
    );
    body.closest(".scroller").scrollTop = 0;
  }

  function change(settings) {
    const found = Object.assign(selection, settings).lines();
    const listed = files.reduce((sum, file) => sum + file.lines.length, 0);
    const isSample = files.some((file) => file.lines.length < file.episodes);
    shown = found.shown;
    fill(
      status,
      found.mistake ?? `${rounded(shown.length)} of ${counted(listed, isSample ? "listed episode" : "episode")}`,
    );
    status.classList.toggle("bad", Boolean(found.mistake));
    const order = selection.descending ? "descending" : "ascending";
    for (const [sort, heading] of headings.entries())
      heading.setAttribute("aria-sort", sort === selection.sort ? order : "none");
    fill(others, commandsFor(shown));
    turnTo(0);
    plot.chart.repaint();
    history.replaceState(null, "", selection.address());
  }

  const filter = el("input", {
    type: "search",
    value: selection.filter,
    "aria-label": "Filter",
    placeholder: `Filter, as in: ${plotted.y.name} > 5, end = timeout`,
    spellcheck: "false",
    autocapitalize: "off",
    oninput: () => change({ filter: filter.value }),
  });
  const held = el("input", {
    type: "checkbox",
    checked: selection.heldOnly,
    onchange: () => change({ heldOnly: held.checked }),
  });
  const names = [["all files", ""], ...files.map((file) => [file.name, file.index])];
  const node = el(
    ".episodes",
    el(
      ".coverage",
      files.map((file) => coverage(file)),
    ),
    el(
      ".controls.filters",
      filter,
      several && choice("File", names, selection.file, (file) => change({ file })),
      files.some((file) => file.heldLines.length < file.lines.length) &&
        el("label", held, "only those that can be opened"),
      status,
    ),
    plot.node,
    el(".panel.list", el(".scroller", el("table", el("thead", el("tr", headings)), body)), pager, others),
  );
  const before = left;
  change({});
  const scroller = body.closest(".scroller");
  return {
    node,
    open() {
      if (before.address !== selection.address()) return;
      turnTo(before.first);
      scroller.scrollTop = before.top;
    },
    close() {
      left.top = scroller.scrollTop;
    },
  };
}
