// Numbers as text. They are written as in the terminal, whatever the browser's language.

const GROUPED = new Intl.NumberFormat("en-US", { maximumFractionDigits: 20 });

/** Rounded to so many digits, though never before the point. A dash stands for no value. */
export function rounded(value, digits = 4) {
  if (value == null) return "–";
  if (!Number.isFinite(value)) return exactly(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size >= 1e9 && !Number.isInteger(value)) || (size > 0 && size < 1e-4)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  return GROUPED.format(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)) + 0);
}

/** The shortest text that gives the number back. */
export function exactly(value) {
  return Number.isFinite(value) ? String(value) : Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
}

export function counted(count, noun) {
  return `${rounded(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** It never rounds a part to 0% or to 100%. */
export function percent(part, whole) {
  const text = `${Number(((100 * part) / (whole || 1)).toFixed(1))}%`;
  return part > 0 && part < whole ? ({ "0%": "<0.1%", "100%": ">99.9%" }[text] ?? text) : text;
}
