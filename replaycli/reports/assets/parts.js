// Pieces that several views show: a file's name, a figure, reasons, and what the report leaves out.

import { several } from "./data.js";
import { el } from "./dom.js";
import { counted, rounded } from "./format.js";

export function fileName(file) {
  return el("span.file", el(`i.key.${file.shape}`, { "--colour": `var(${file.colour})` }), el("bdi", file.name));
}

export function tile(label, value, detail) {
  return el(".tile", el("dt", label), el("dd", value), detail && el("dd.muted", detail));
}

export function reasons(line) {
  return line.why.map((why) => el(why.startsWith("finding") ? "span.tag.warning" : "span.tag", why));
}

/** How much of a file the table lists, and the report holds. */
export function coverage(file, { named = several } = {}) {
  if (!file.episodes) return el("p", named && [fileName(file), ": "], "There are no rows.");
  const [listed, held] = [file.lines.length, file.heldLines.length];
  const thinned = file.heldLines.filter((line) => line.thinned).length;
  const all = file.episodes === 1 ? "the one episode" : `all ${counted(file.episodes, "episode")}`;
  const table =
    listed === file.episodes
      ? `The table lists ${all}`
      : `The table lists a sample, ${rounded(listed)} of ${counted(file.episodes, "episode")}: random ones, and those that stand out`;
  const opened = held === file.episodes ? (held === 1 ? "It" : "Each") : `${rounded(held)} of them`;
  const partly = thinned ? `, ${rounded(thinned)} with only some rows or frames` : " in full";
  return el("p", named && [fileName(file), ": "], `${table}. `, el("strong", `${opened} can be opened${partly}.`));
}

/** The command for a report that holds these episodes. */
export function commandFor(file, numbers) {
  return `${file.command} --episodes ${numbers.join(",")} -o ${numbers.length > 1 ? "episodes" : `episode${numbers[0]}`}.html`;
}
