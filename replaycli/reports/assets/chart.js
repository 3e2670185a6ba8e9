// A canvas that is painted when it comes into view, changes its size or its theme; and the axes that charts share.

import { el, showTip } from "./dom.js";
import { rounded } from "./format.js";

const FONT = "11px system-ui, sans-serif";
const charts = new Map();
const resizes = new ResizeObserver((entries) => {
  for (const { target } of entries) charts.get(target)?.repaint();
});
const sightings = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) charts.get(target)?.see(isIntersecting);
  },
  { rootMargin: "400px" },
);

export function repaintCharts() {
  for (const chart of charts.values()) chart.repaint();
}

export function showAllCharts() {
  for (const chart of charts.values()) chart.see(true);
}

/** Forgets the charts that have left the page. */
export function dropCharts() {
  for (const node of charts.keys()) {
    if (node.isConnected) continue;
    resizes.unobserve(node);
    sightings.unobserve(node);
    charts.delete(node);
  }
}

/** `paint(chart)` draws with `pen`, in CSS pixels. The style sheet gives each `kind` its height. */
export class Chart {
  constructor(kind, label, paint) {
    this.canvas = el("canvas", { role: "img", "aria-label": label });
    this.node = el(`.chart.${kind}`, this.canvas);
    this.pen = this.canvas.getContext("2d");
    this.paint = paint;
    charts.set(this.node, this);
    resizes.observe(this.node);
    sightings.observe(this.node);
  }

  see(visible) {
    this.visible = visible;
    if (this.stale) this.repaint();
  }

  repaint() {
    this.stale = !this.visible;
    if (this.stale || !this.node.clientWidth) return;
    [this.width, this.height] = [this.node.clientWidth, this.node.clientHeight];
    this.canvas.width = Math.round(this.width * devicePixelRatio);
    this.canvas.height = Math.round(this.height * devicePixelRatio);
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this.pen, { font: FONT, lineJoin: "round", textBaseline: "middle" });
    this.paint(this);
  }

  colour(name) {
    return getComputedStyle(this.node).getPropertyValue(name);
  }

  /** Draws the grid and the ticks, and sets the scales `x` and `y`. An axis is `{low, high, label, whole, ticks, text}`. */
  axes(across, up, leastLeft = 0) {
    const bottom = across.label ? 36 : 20;
    const { pen } = this;
    const rows = ticksOf(up, (this.height - bottom) / (this.height < 120 ? 22 : 44));
    const widest = Math.min(Math.max(0, ...rows.map(([, text]) => pen.measureText(text).width)), this.width / 3);
    this.box = {
      left: Math.max(leastLeft, widest + (up.label ? 28 : 12)),
      right: this.width - 10,
      top: 7,
      bottom: this.height - bottom,
    };
    const { box } = this;
    this.x = scaleOf(across, box.left, box.right);
    this.y = scaleOf(up, box.bottom, box.top);
    const [grid, muted] = [this.colour("--grid"), this.colour("--muted")];
    let free = Infinity;
    pen.textAlign = "right";
    for (const [value, text] of rows) {
      const y = Math.round(this.y(value));
      if (y > free) continue;
      free = y - 12;
      pen.fillStyle = grid;
      pen.fillRect(box.left, y, box.right - box.left, 1);
      pen.fillStyle = muted;
      this.write(text, box.left - 6, y + 1, box.left - (up.label ? 22 : 6));
    }
    [free, pen.textAlign, pen.fillStyle] = [-Infinity, "center", muted];
    for (const [value, text] of ticksOf(across, (box.right - box.left) / 70)) {
      const half = Math.min(pen.measureText(text).width, 110) / 2;
      const x = Math.min(this.x(value), this.width - half);
      if (x - half < free) continue;
      free = x + half + 8;
      pen.fillRect(Math.round(this.x(value)), box.bottom, 1, 3);
      this.write(text, x, box.bottom + 12, 110);
    }
    if (across.label) this.write(across.label, (box.left + box.right) / 2, this.height - 7, box.right - box.left);
    if (up.label) {
      pen.save();
      pen.rotate(-Math.PI / 2);
      this.write(up.label, -(box.top + box.bottom) / 2, 8, box.bottom - box.top);
      pen.restore();
    }
  }

  write(text, x, y, room) {
    let shown = text;
    for (let kept = text.length; kept > 1 && this.pen.measureText(shown).width > room + 0.5; kept--) {
      shown = `${text.slice(0, kept - 1)}…`;
    }
    this.pen.fillText(shown, x, y);
  }

  /** Where a pointer is on the canvas. */
  at(event) {
    const { left, top } = this.node.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  /** `find(x, y)` gives what is at a point, if anything: its `lines` for a tip, and perhaps an `address`. */
  explain(find) {
    const found = (event) => this.box && find(...this.at(event));
    this.node.addEventListener("pointermove", (event) => {
      const thing = found(event);
      showTip(event, thing?.lines);
      this.node.classList.toggle("clickable", Boolean(thing?.address));
    });
    this.node.addEventListener("pointerleave", (event) => event.pointerType === "touch" || showTip(event));
    this.node.addEventListener("click", (event) => {
      const thing = found(event);
      if (thing?.address) location.hash = thing.address;
      else showTip(event, thing?.lines);
    });
    return this;
  }

  /** Calls `move(x, y)` at a press, and while the pointer is dragged. */
  drag(move) {
    let start;
    const follow = (event) => this.box && this.node.hasPointerCapture(event.pointerId) && move(...this.at(event));
    this.node.addEventListener("pointerdown", (event) => {
      start = event;
      this.node.setPointerCapture(event.pointerId);
      if (event.pointerType !== "touch") follow(event);
    });
    this.node.addEventListener("pointermove", (event) => {
      // A finger that goes up or down is scrolling.
      const across = Math.abs(event.clientX - start?.clientX) > Math.abs(event.clientY - start?.clientY) + 4;
      if (across || event.pointerType !== "touch") follow(event);
    });
    this.node.addEventListener("pointerup", follow);
    return this;
  }
}

// Halves, since the span of two finite numbers may not be finite.
function scaleOf({ low, high }, from, to) {
  const span = high / 2 - low / 2;
  const scale = (value) => from + ((value / 2 - low / 2) / span) * (to - from);
  scale.inverse = (pixel) => low + ((pixel - from) / (to - from)) * span * 2;
  return scale;
}

function ticksOf({ low, high, whole, ticks, text }, wanted) {
  if (ticks) return [...ticks.entries()];
  const rough = Math.max(((high / 2 - low / 2) / Math.max(wanted, 2)) * 2, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const steps = [10, 5, 2, 1, 0.5, 0.2].map((factor) => factor * power).filter((own) => !whole || own >= 1);
  // One tick alone would give no scale.
  const suits = (own, place) => !(steps[place + 1] >= rough * 0.9) && Math.floor(high / own) > Math.ceil(low / own);
  const step = steps.find(suits) ?? steps.at(-1);
  const digits = Math.min(Math.ceil(Math.log10(Math.max(Math.abs(low), Math.abs(high)) / step)) + 2, 17);
  const first = Math.ceil(low / step);
  const count = Math.min(Math.floor(high / step) - first + 1, 50);
  return Array.from({ length: count }, (_, place) => {
    const value = (first + place) * step;
    return [value, text ? text(value) : rounded(value, Math.max(digits, 1))];
  });
}

/** An axis a little wider than the finite values. */
export function axisAround(values, margin) {
  let [low, high, whole] = [Infinity, -Infinity, true];
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
    whole &&= Number.isInteger(value);
  }
  if (low > high) return { low: 0, high: 1, ticks: [] };
  const room = (high / 2 - low / 2) * 2 * margin || Math.max(Math.abs(low) * 0.1, whole ? 0.5 : 0);
  return { low: Math.max(low - room, -Number.MAX_VALUE), high: Math.min(high + room, Number.MAX_VALUE), whole };
}

/** Adds a closed shape to the pen's path. */
export function outline(pen, shape, x, y, radius) {
  const corners = { triangle: [3, 1.3, 0], diamond: [4, 1.25, 0], square: [4, 1.25, 0.5] }[shape];
  if (!corners) {
    pen.moveTo(x + radius, y);
    pen.arc(x, y, radius, 0, 2 * Math.PI);
    return;
  }
  const [count, growth, turn] = corners;
  for (let corner = 0; corner <= count; corner++) {
    const angle = (2 * Math.PI * (corner + turn)) / count;
    pen[corner ? "lineTo" : "moveTo"](x + radius * growth * Math.sin(angle), y - radius * growth * Math.cos(angle));
  }
}
