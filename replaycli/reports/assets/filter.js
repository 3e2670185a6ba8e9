// The filter's language: comparisons of columns, and words that some text must hold.

import { TOTALS } from "./data.js";
import { rounded } from "./format.js";

const COMPARISONS = {
  "<=": (a, b) => a <= b,
  ">=": (a, b) => a >= b,
  "!=": (a, b) => a !== b,
  "==": (a, b) => a === b,
  "=": (a, b) => a === b,
  "<": (a, b) => a < b,
  ">": (a, b) => a > b,
};
// A comma parts terms, but for those within a number, as in 1,000.
const WORD = `"[^"]*"|'[^']*'|-?\\d{1,3}(?:,\\d{3})+(?:\\.\\d+)?(?![^\\s,])|[^\\s,<>=!]+`;
const TERM = new RegExp(`(${WORD})(?:\\s*(${Object.keys(COMPARISONS).join("|")})\\s*(${WORD})?)?|[^\\s,]`, "g");

function bare(word) {
  return word.replace(/^(["'])(.*)\1$/, "$2").toLowerCase();
}

/** A number is the one that was typed if it is so as a float32, and for = and != also if the table shows it so. */
function numberTest(value, operator, text) {
  const compare = COMPARISONS[operator];
  if (text === "nan") return (line) => compare(Number.isNaN(value(line)), true);
  const typed = Number(text.replaceAll(",", "").replace(/inf$/, "Infinity"));
  if (Number.isNaN(typed)) throw new Error(`${text} is no number`);
  const isShort = !Number.isInteger(typed) && Number(typed.toPrecision(6)) === typed;
  const isEquality = ["=", "==", "!="].includes(operator);
  const matches = (own) =>
    (isShort && Math.fround(own) === Math.fround(typed)) ||
    (isEquality && Number(rounded(own).replaceAll(",", "")) === typed);
  return (line) => value(line) !== undefined && compare(matches(value(line)) ? typed : value(line), typed);
}

/** A test of lines for each term. Throws at a mistake. */
export function testsOf(filter, columns) {
  const texts = columns.filter((column) => !column.isNumber).map((column) => column.words ?? column.value);
  return [...filter.matchAll(TERM)].flatMap(([term, left, operator, right]) => {
    if (!left) throw new Error(`${term} needs a column before it, as in length > 10`);
    const word = bare(left);
    if (!operator) {
      if (/^(and|&+)$/i.test(left)) return [];
      if (/^(or|not|\|+)$/i.test(left)) throw new Error(`there is no "${left}": all terms must hold`);
      return (line) =>
        String(line.number) === word.replaceAll(",", "") ||
        texts.some((text) => text(line)?.toLowerCase().includes(word));
    }
    const column = columns.find((own) => own.name.toLowerCase() === (TOTALS[word] ?? word));
    if (!column) throw new Error(`there is no column ${left}, only ${columns.map((own) => own.name).join(", ")}`);
    if (right === undefined) throw new Error(`${left} ${operator} needs a value`);
    if (column.isNumber) return numberTest(column.value, operator, bare(right));
    return (line) => COMPARISONS[operator]((column.value(line) ?? "").toLowerCase(), bare(right));
  });
}
