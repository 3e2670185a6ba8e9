// Which lines of the table are shown, and in what order. The arrow keys step through the same ones.

import { files, several, TOTALS } from "./data.js";

const lines = files.flatMap((file) => file.lines);

function textColumn(name) {
  const places = files.map((file) => file.table.texts.findIndex((text) => text.name === name));
  return { name, value: (line) => line.texts[places[line.file.index]] };
}

/** `value(line)` is a number or a text, and undefined where the line's file lacks the column. */
export const COLUMNS = [
  { name: "episode", isNumber: true, value: (line) => line.number },
  several && { name: "file", value: (line) => line.file.name },
  ...Object.entries(TOTALS)
    .filter(([total]) => files.some((file) => total in file.table.numbers))
    .map(([total, name]) => ({ name, isNumber: true, value: (line) => line[total] })),
  { name: "end", value: (line) => line.end },
  ...[...new Set(files.flatMap((file) => file.table.texts.map((text) => text.name)))].map(textColumn),
  { name: "held", value: (line) => (line.why ? line.why.join(", ") || "yes" : "no") },
].filter(Boolean);

const COMPARISONS = {
  "<=": (a, b) => a <= b,
  ">=": (a, b) => a >= b,
  "!=": (a, b) => a !== b,
  "==": (a, b) => a === b,
  "=": (a, b) => a === b,
  "<": (a, b) => a < b,
  ">": (a, b) => a > b,
};
const WORD = `"[^"]*"|'[^']*'|[^\\s,<>=!]+`;
const TERM = new RegExp(`(${WORD})(?:\\s*(${Object.keys(COMPARISONS).join("|")})\\s*(${WORD})?)?|[^\\s,]`, "g");

/** A test of lines for each term of a filter: a comparison, or a word that some text must hold. Throws at a mistake. */
function testsOf(filter) {
  const bare = (word) => word.replace(/^(["'])(.*)\1$/, "$2").toLowerCase();
  const texts = COLUMNS.filter((column) => !column.isNumber);
  return [...filter.matchAll(TERM)].flatMap(([term, left, operator, right]) => {
    if (!left) throw new Error(`${term} needs a column before it, as in length > 10`);
    if (!operator && ["and", "&&", "&"].includes(left)) return [];
    if (!operator && ["or", "||", "|", "not"].includes(left))
      throw new Error(`there is no "${left}": all terms must hold`);
    const word = bare(left);
    if (!operator)
      return (line) =>
        String(line.number) === word || texts.some((own) => own.value(line)?.toLowerCase().includes(word));
    const column = COLUMNS.find((own) => own.name.toLowerCase() === (TOTALS[word] ?? word));
    if (!column) throw new Error(`there is no column ${left}, only ${COLUMNS.map((own) => own.name).join(", ")}`);
    if (right === undefined) throw new Error(`${left} ${operator} needs a value`);
    const compare = COMPARISONS[operator];
    if (!column.isNumber) return (line) => compare((column.value(line) ?? "").toLowerCase(), bare(right));
    const number = Number(right.replace(/inf$/, "Infinity"));
    if (right.toLowerCase() === "nan") return (line) => compare(Number.isNaN(column.value(line)), true);
    if (Number.isNaN(number)) throw new Error(`${left} is a number, and ${right} is none`);
    return (line) => column.value(line) !== undefined && compare(column.value(line), number);
  });
}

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
      tests = testsOf(this.filter);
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
