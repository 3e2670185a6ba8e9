// A dimension over an episode's rows, with its value at the cursor.

import { axisAround, Chart, outline } from "./chart.js";
import { indexAt } from "./data.js";
import { el } from "./dom.js";
import { exactly, rounded } from "./format.js";

// Enough for most ticks, so that the cursor is one straight line down the page.
const LEFT_PIXELS = 54;
const TRACE_DIGITS = 6;
const ENDING_DASHES = { terminal: [], timeout: [4, 3], "cut off": [1, 3] };

/** Calls `each(first, last)` for every run of rows that are flagged. */
function forRuns(flags, each) {
  for (let first = flags.indexOf(1); first >= 0; ) {
    const after = flags.indexOf(0, first);
    each(first, (after < 0 ? flags.length : after) - 1);
    first = after < 0 ? -1 : flags.indexOf(1, after);
  }
}

/** Violations, gaps and the end, which every trace has. */
function paintMarks(chart, { places, violating, gaps, ending }) {
  const { pen, box } = chart;
  const [band, danger] = [chart.colour("--danger-soft"), chart.colour("--danger")];
  let free = 0;
  forRuns(violating, (first, last) => {
    const left = Math.max(chart.x(places[first] - 0.5), free);
    const right = chart.x(places[last] + 0.5);
    if (right <= left) return;
    free = Math.max(right, left + 2.5);
    pen.fillStyle = band;
    pen.fillRect(left, box.top, free - left, box.bottom - box.top);
    pen.fillStyle = danger;
    pen.fillRect(left, box.bottom - 3, free - left, 3);
  });
  const rule = (xs, dashes, colour) => {
    pen.beginPath();
    for (const x of new Set(xs.map(Math.round))) {
      pen.moveTo(x + 0.5, box.top);
      pen.lineTo(x + 0.5, box.bottom);
    }
    pen.setLineDash(dashes);
    pen.strokeStyle = chart.colour(colour);
    pen.stroke();
    pen.setLineDash([]);
  };
  rule(
    [...places.filter((_, index) => gaps[index])].map((place) => chart.x(place - 0.5)),
    [2, 2],
    "--caution",
  );
  rule([box.right], ENDING_DASHES[ending], "--muted");
}

/** Where rows outnumber pixels, a column is drawn from its least value to its greatest, so no spike is lost. */
function paintLine(chart, values, { places, gaps }, isStepped) {
  const { pen } = chart;
  const isDense = values.length > 2 * chart.width;
  const half = isStepped && !isDense ? (chart.x(1) - chart.x(0)) / 2 : 0;
  const joins = (index) =>
    index > 0 && !gaps[index] && Number.isFinite(values[index - 1]) && Number.isFinite(values[index]);
  const dots = new Path2D();
  let [column, low, high] = [NaN, 0, 0];
  pen.beginPath();
  values.forEach((value, index) => {
    if (!Number.isFinite(value)) return;
    const [x, y] = [chart.x(places[index]), chart.y(value)];
    if (isDense && Math.round(x) === column && y >= low && y <= high) return;
    [column, low, high] =
      Math.round(x) === column ? [column, Math.min(low, y), Math.max(high, y)] : [Math.round(x), y, y];
    pen[joins(index) ? "lineTo" : "moveTo"](x - half, y);
    if (half) pen.lineTo(x + half, y);
    if (half < 2 && (values.length <= 40 || !(joins(index) || joins(index + 1)))) outline(dots, "circle", x, y, 1.8);
  });
  pen.lineWidth = isDense ? 1 : 1.5;
  pen.stroke();
  pen.fill(dots);
}

/** A cross for each value that is there, but has no place on the axis. */
function paintCrosses(chart, trace, { places }) {
  const lost = places.filter((_, index) => !Number.isFinite(trace.values[index]));
  Object.assign(chart.pen, { fillStyle: chart.colour("--danger"), textAlign: "center", font: "bold 14px sans-serif" });
  for (const x of new Set(Array.from(lost, (place) => Math.round(chart.x(place))))) {
    chart.pen.fillText("×", x, (chart.box.top + chart.box.bottom) / 2);
  }
}

export function isSteadyText(trace) {
  return trace.labels?.length === 1 && !trace.missing;
}

export function tracePanel(trace, colour, episode, cursor) {
  const { places, steps } = episode;
  const [readout, line] = [el("output"), el(".cursor")];
  const moveLine = () => {
    if (chart.box) line.style.translate = `${chart.x(places[cursor.index])}px`;
  };
  const chart = new Chart("trace", `${trace.label} over the episode`, ({ pen }) => {
    const values = trace.missing
      ? Float64Array.from(trace.values, (own, index) => (trace.missing[index] ? NaN : own))
      : trace.values;
    const up = trace.labels
      ? { low: -0.5, high: Math.max(trace.labels.length, 1) - 0.5, ticks: trace.labels, whole: true }
      : axisAround(values, 0.08);
    const stepAt = (place, index = indexAt(places, place)) => rounded(steps[index] + place - places[index]);
    chart.axes({ low: -0.5, high: places.at(-1) + 0.5, whole: true, text: stepAt }, up, LEFT_PIXELS);
    paintMarks(chart, episode);
    pen.strokeStyle = pen.fillStyle = chart.colour(colour);
    paintLine(chart, values, episode, up.whole);
    paintCrosses(chart, trace, episode);
    moveLine();
  });
  chart.node.append(line);
  chart.drag((x) => cursor.seekPlace(chart.x.inverse(x)));
  cursor.watch((index) => {
    const [value, isMissing] = [trace.values[index], trace.missing?.[index]];
    readout.textContent = isMissing ? "absent" : (trace.labels?.[value] ?? rounded(value, TRACE_DIGITS));
    readout.title = isMissing || trace.labels ? readout.textContent : exactly(value);
    moveLine();
  });
  // Hundreds of values that change while it plays should not be read aloud.
  readout.setAttribute("aria-live", "off");
  return el("figure.panel", el("figcaption", el("bdi", { title: trace.label }, trace.label), readout), chart.node);
}
