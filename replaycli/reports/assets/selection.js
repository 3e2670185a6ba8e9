// Which lines of the table are shown, and in what order. The arrow keys step through the same ones.

import { files, several, TOTALS } from "./data.js";
import { testsOf } from "./filter.js";
import { fileName, findingTags, reasons } from "./parts.js";

const lines = files.flatMap((file) => file.lines);

const checksOf = (line) => line.findings.map(({ check }) => check).join(", ");
const OWN_COLUMNS = [
  { name: "episode", isNumber: true, value: (line) => line.number },
  several && { name: "file", value: (line) => line.file.name, cell: (line) => fileName(line.file) },
  ...Object.entries(TOTALS)
    .filter(([total]) => files.some((file) => total in file.table.numbers))
    .map(([total, name]) => ({ name, isNumber: true, value: (line) => line[total] })),
  { name: "end", value: (line) => line.end },
  lines.some(checksOf) && {
    name: "findings",
    value: (line) => checksOf(line) || undefined,
    words: (line) => checksOf(line) && `findings ${checksOf(line)}`,
    cell: findingTags,
  },
  {
    name: "held",
    value: (line) => (line.why ? "yes" : "no"),
    words: (line) => line.why?.join(", "),
    cell: (line) => (reasons(line).length ? reasons(line) : line.why ? "yes" : "no"),
  },
].filter(Boolean);

function textColumn(name) {
  const places = files.map((file) => file.table.texts.findIndex((text) => text.name === name));
  const isTaken = OWN_COLUMNS.some((column) => column.name === name.toLowerCase());
  return { name: isTaken ? `_${name}` : name, value: (line) => line.texts[places[line.file.index]] };
}

/**
 * `value(line)` is a number or a text, and undefined where the line has none. In its place, a column may have `words`
 * for the filter to search, and a `cell` to show.
 */
export const COLUMNS = [
  ...OWN_COLUMNS,
  ...[...new Set(files.flatMap((file) => file.table.texts.map((text) => text.name)))].map(textColumn),
];

export const selection = {
  filter: "",
  file: "",
  heldOnly: false,
  sort: 0,
  descending: false,

  /** The lines, and the filter's mistake if it has one. Lines without a value come last, whichever the order. */
  lines() {
    let tests;
    try {
      tests = testsOf(this.filter, COLUMNS);
    } catch (error) {
      return { shown: [], mistake: error.message };
    }
    const kept = (this.file === "" ? lines : files[this.file].lines).filter(
      (line) => (line.why || !this.heldOnly) && tests.every((test) => test(line)),
    );
    const [{ value }, sign] = [COLUMNS[this.sort], this.descending ? -1 : 1];
    const keyed = kept.map((line) => [value(line), line]);
    const lacks = ([key]) => key === undefined || Number.isNaN(key);
    const known = keyed.filter((pair) => !lacks(pair)).sort(([a], [b]) => sign * ((a > b) - (a < b)));
    return { shown: [...known, ...keyed.filter(lacks)].map(([, line]) => line) };
  },

  read(address) {
    const sort = address.get("sort") ?? "";
    this.filter = address.get("filter") ?? "";
    this.file = files[address.get("file")]?.index ?? "";
    this.heldOnly = address.has("held");
    this.descending = sort.startsWith("-");
    this.sort = Math.max(
      COLUMNS.findIndex((column) => column.name === sort.slice(Number(this.descending))),
      0,
    );
  },

  address() {
    const sort = (this.sort || this.descending) && (this.descending ? "-" : "") + COLUMNS[this.sort].name;
    const parts = { filter: this.filter, file: String(this.file), held: this.heldOnly && "only", sort };
    const query = String(new URLSearchParams(Object.entries(parts).filter(([, value]) => value)));
    return `#episodes${query && `&${query}`}`;
  },
};
