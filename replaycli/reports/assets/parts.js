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

/** Why an episode is held. Its findings are shown apart, with those of the episodes that are not. */
export function reasonsOf(line) {
  return (line.why ?? []).filter((why) => !why.startsWith("finding"));
}

export function reasons(line) {
  return reasonsOf(line).map((why) => el("span.tag", why));
}

export function findingTags(line) {
  return line.findings.map(({ check, severity, message }) => el(`span.tag.${severity}`, { title: message }, check));
}

/** Where the episodes without a finding's tag may have it too. */
export function findingsCaveat({ findings }) {
  const partial = findings.entries.filter(
    ({ rows, count }) => rows.length && (rows.length < count || !findings.placed),
  );
  if (!partial.length) return null;
  if (!findings.placed) return "The findings are of the rows as they are stored, so no episodes are marked with them.";
  const parts = partial.map(({ check, rows, count }) => `${check}, ${rounded(rows.length)} of ${rounded(count)}`);
  return `Only the first cases of a finding are marked: ${parts.join("; ")}.`;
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
  const { traces, cameras } = file.left_out;
  const limits = [
    thinned > 0 && `, ${rounded(thinned)} with only some rows or frames`,
    traces + cameras > 0 && ", without some dimensions or cameras",
  ];
  const sentence = `${opened} can be opened${limits.filter(Boolean).join("") || " in full"}. `;
  return el("p", named && [fileName(file), ": "], `${table}. `, el("strong", sentence), findingsCaveat(file));
}

/** The command for a report that holds these episodes. */
export function commandFor(file, numbers) {
  return `${file.command} --episodes ${numbers.join(",")} -o ${numbers.length > 1 ? "episodes" : `episode${numbers[0]}`}.html`;
}
