// The visitation map: alone in the overview, and in grey under an episode's path.

import { Chart, outline } from "./chart.js";
import { indexAt } from "./data.js";
import { el } from "./dom.js";
import { counted, percent, rounded } from "./format.js";

// Points on viridis, which brightens evenly for every kind of colour vision. The style sheet's legend has the same.
const VIRIDIS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];
const STRIP = { edges: [0, 1], ticks: [] };

function viridis(share) {
  const along = share * (VIRIDIS.length - 1);
  const first = Math.min(Math.floor(along), VIRIDIS.length - 2);
  return `rgb(${VIRIDIS[first].map((part, channel) => part + (VIRIDIS[first + 1][channel] - part) * (along - first))})`;
}

/** `shade(share)` sets the pen for a cell that is so far up the log scale. */
function paintCells(chart, map, shade, strip = STRIP) {
  const [across, up = strip] = map.axes;
  chart.axes(...[across, up].map((axis) => ({ ...axis, low: axis.edges[0], high: axis.edges.at(-1) })));
  const [least, most] = map.scale;
  const snapped = (pixel) => Math.round(pixel * devicePixelRatio) / devicePixelRatio;
  const [xs, ys] = [across.edges.map(chart.x).map(snapped), up.edges.map(chart.y).map(snapped)];
  chart.pen.clearRect(xs[0], ys.at(-1) - 1, xs.at(-1) - xs[0] + 1, ys[0] - ys.at(-1) + 1);
  chart.pen.fillStyle = chart.colour("--empty");
  chart.pen.fillRect(xs[0], ys[0], xs.at(-1) - xs[0], ys.at(-1) - ys[0]);
  map.counts.forEach((count, cell) => {
    if (!count) return;
    const [i, j] = [Math.floor(cell / (ys.length - 1)), cell % (ys.length - 1)];
    shade(most > least ? Math.max(Math.log(count / map.rows / least) / Math.log(most / least), 0) : 1);
    chart.pen.fillRect(xs[i], ys[j], xs[i + 1] - xs[i], ys[j + 1] - ys[j]);
  });
  chart.pen.globalAlpha = 1;
}

function mapKind(map) {
  return map.axes.length > 1 ? "map" : "strip";
}

export function visitationMap(map) {
  const chart = new Chart(mapKind(map), "How often each cell is visited", () =>
    paintCells(chart, map, (share) => Object.assign(chart.pen, { fillStyle: viridis(share) })),
  );
  chart.explain((x, y) => {
    if (x < chart.box.left || x > chart.box.right || y < chart.box.top || y > chart.box.bottom) return null;
    const point = [chart.x.inverse(x), chart.y.inverse(y)];
    const bins = map.axes.map(({ edges }, axis) => Math.min(indexAt(edges, point[axis]), edges.length - 2));
    const count = map.counts[bins.length > 1 ? bins[0] * (map.axes[1].edges.length - 1) + bins[1] : bins[0]];
    const spans = map.axes.map(({ label, edges, ticks }, axis) => {
      const bin = bins[axis];
      return `${label}: ${ticks ? ticks[bin] : `${rounded(edges[bin])} to ${rounded(edges[bin + 1])}`}`;
    });
    return { lines: [`${counted(count, "row")} (${percent(count, map.rows)})`, ...spans] };
  });
  const [least, most] = map.scale.map((share) => `${rounded(100 * share, 2)}%`);
  const lost = map.rows - map.counts.reduce((sum, count) => sum + count, 0);
  return [
    chart.node,
    el(".legend", el("span", least), el("span.ramp"), el("span", most), el("span", "of the rows, on a log scale")),
    lost > 0 && el("p.muted", `${counted(lost, "row")} with no finite place left out.`),
  ];
}

/** An episode's path, with a dot at the cursor. */
export function pathMap(map, episode, cursor) {
  const [xs, ys] = episode.path;
  const dot = el(".dot");
  // On a strip, time runs upwards.
  const pointOf = (index) => [chart.x(xs[index]), chart.y(ys ? ys[index] : (index + 0.5) / xs.length)];
  const moveDot = () => {
    if (!chart.box) return;
    const [x, y] = pointOf(cursor.index);
    dot.hidden = Number.isNaN(x + y);
    dot.style.translate = `${x}px ${y}px`;
  };
  const chart = new Chart("map", "The episode's path over the visitation map", ({ pen }) => {
    const ink = chart.colour("--muted");
    const shade = (share) => Object.assign(pen, { fillStyle: ink, globalAlpha: 0.08 + 0.37 * share });
    paintCells(chart, map, shade, { ...STRIP, label: "time →" });
    const points = Array.from(xs, (_, index) => pointOf(index));
    pen.beginPath();
    points.forEach(([x, y], index) => {
      pen[index && !episode.gaps[index] && !Number.isNaN(xs[index - 1]) ? "lineTo" : "moveTo"](x, y);
    });
    Object.assign(pen, { strokeStyle: chart.colour("--accent"), lineWidth: xs.length > 2000 ? 0.6 : 1.8 });
    pen.stroke();
    const mark = (shape, radius, colour, chosen) => {
      pen.fillStyle = chart.colour(colour);
      // Of the points on one pixel, one is enough.
      for (const [x, y] of new Map(chosen.map(([x, y]) => [Math.round(x) * 1e4 + Math.round(y), [x, y]])).values()) {
        pen.beginPath();
        outline(pen, shape, x, y, radius);
        pen.fill();
      }
    };
    if (xs.length <= 200) mark("circle", 2.2, "--accent", points);
    mark(
      "triangle",
      episode.violations > 500 ? 1.4 : 3.4,
      "--danger",
      points.filter((_, index) => episode.violating[index]),
    );
    mark("square", 3.5, "--ink", points.slice(0, 1));
    moveDot();
  });
  chart.node.append(dot);
  chart.drag((x, y) => {
    let [nearest, least] = [cursor.index, Infinity];
    for (let index = 0; index < xs.length; index++) {
      const [ownX, ownY] = pointOf(index);
      const distance = Math.hypot(ownX - x, ownY - y);
      if (distance < least) [nearest, least] = [index, distance];
    }
    cursor.seek(nearest);
  });
  cursor.watch(moveDot);
  const keys = [["square", "--ink", "start"], episode.violations > 0 && ["triangle", "--danger", "violation"]];
  const key = ([shape, colour, text]) => el("span", el(`i.key.${shape}`, { "--colour": `var(${colour})` }), text);
  return [chart.node, el(".legend", keys.filter(Boolean).map(key), el("span", "grey: all rows"))];
}
