// The overview: a section for each topic, with the files side by side.

import { Chart } from "./chart.js";
import { addressOf, files, indexAt, report, several, TOTALS } from "./data.js";
import { command, el } from "./dom.js";
import { counted, percent, rounded } from "./format.js";
import { visitationMap } from "./maps.js";
import { commandFor, coverage, fileName, findingTags, reasons, tile } from "./parts.js";

const MOST_PICKS = 8;
const LINKED_ROWS = 10;

/** `content(file)` gives nothing where a file lacks the topic, and then `otherwise` is said. */
function section(id, title, content, otherwise, remark) {
  const contents = files.map(content);
  if (!contents.some(Boolean)) return null;
  const panel = (file, place) =>
    el(".panel", several && el("h3", fileName(file)), contents[place] || el("p.muted", otherwise));
  return el("section", { id }, el("h2", title, remark && el("small", remark)), el(".columns", files.map(panel)));
}

function andMore({ more }, noun) {
  return more > 0 && el("p.muted", `And ${rounded(more)} more ${noun}, which the command line shows.`);
}

function summary(file) {
  const totals = Object.entries(TOTALS).filter(([name]) => file.totals[name]?.mean != null);
  const mean = (label, own) => tile(label, rounded(own.mean), `${rounded(own.min)} to ${rounded(own.max)}`);
  const ends = `${counted(file.terminals, "terminal")}, ${counted(file.timeouts, "timeout")}`;
  return el(
    "dl.tiles",
    tile("rows", rounded(file.rows), file.size),
    tile("episodes", rounded(file.episodes), ends + (file.fragments ? `, ${counted(file.fragments, "fragment")}` : "")),
    totals.map(([name, word]) => mean(`mean ${word}`, file.totals[name])),
    file.normalized_return && mean("normalized return", file.normalized_return),
    file.totals.total_cost &&
      file.rows > 0 &&
      tile("violations", percent(file.violations, file.rows), counted(file.violations, "row")),
  );
}

function findingsOf(file) {
  const { entries } = file.findings;
  const link = (row) => {
    const line = file.lineOf(row);
    const settings = line ? { href: addressOf(file, line.number, row), title: `in episode ${line.number}` } : {};
    return [el(line ? "a" : "span", settings, String(row)), " "];
  };
  const finding = (own) =>
    el(
      ".finding",
      el("p", el(`span.tag.${own.severity}`, own.severity), " ", el("strong", own.message)),
      el("p", own.effect),
      own.rows.length > 0 &&
        el(
          "p.muted",
          "Rows ",
          own.rows.slice(0, LINKED_ROWS).map(link),
          own.count > LINKED_ROWS && `and ${rounded(own.count - LINKED_ROWS)} more`,
        ),
      own.command && command(own.command),
      el("p.muted", own.command ? `This ${own.remedy}.` : `To mend it: ${own.remedy}`),
    );
  return [
    entries.length ? entries.map(finding) : el("p", el("span.tag.sound", "valid"), " No problems found."),
    andMore(file.findings, "findings"),
    new Set(entries.map((own) => own.command)).size > 1 && [
      el("p", "To mend all at once:"),
      command(file.findings.command),
    ],
    file.unchecked.map((note) => el("p.muted", `Note: ${note}`)),
  ];
}

function histogram(file, name) {
  const { edges, counts } = report.distributions[name];
  const own = counts[file.index];
  const share = (count, place) => count / (files[place].complete_episodes || 1);
  const highest = Math.max(...counts.map((line, place) => share(Math.max(...line), place)));
  const whole = edges.every((edge) => Number.isInteger(edge + 0.5));
  const chart = new Chart("histogram", `The distribution of the ${TOTALS[name]}`, ({ pen }) => {
    const up = several
      ? { high: highest, text: (value) => `${rounded(100 * value)}%` }
      : { high: Math.max(...own), whole: true };
    chart.axes({ low: edges[0], high: edges.at(-1), label: TOTALS[name], whole }, { low: 0, label: "episodes", ...up });
    pen.fillStyle = chart.colour(file.colour);
    own.forEach((count, bin) => {
      const [left, right] = [chart.x(edges[bin]), chart.x(edges[bin + 1])];
      // One episode among millions still shows.
      const height = count && Math.max(chart.box.bottom - chart.y(several ? share(count, file.index) : count), 1.5);
      pen.fillRect(left, chart.box.bottom, right - left - (right - left > 4 ? 1 : 0), -height);
    });
  });
  return chart.explain((x) => {
    const bin = Math.min(indexAt(edges, chart.x.inverse(x)), own.length - 1);
    const [low, high, word] = [edges[bin], edges[bin + 1], TOTALS[name]];
    const span = new Set(whole ? [low + 0.5, high - 0.5] : [low, high]);
    const filter = `${word} >= ${low}, ${word} ${bin === own.length - 1 ? "<=" : "<"} ${high}, end != fragment`;
    return {
      lines: [counted(own[bin], "episode"), `${word} ${[...span].map((edge) => rounded(edge)).join(" to ")}`],
      address: own[bin] && `#episodes&${new URLSearchParams({ filter, ...(several && { file: file.index }) })}`,
    };
  }).node;
}

function distributionsOf(file) {
  const names = Object.keys(report.distributions);
  const chart = (name) =>
    report.distributions[name].counts[file.index].some(Boolean)
      ? histogram(file, name)
      : el("p.histogram.muted", `No ${TOTALS[name]}.`);
  const lost = Object.entries(TOTALS).filter(([name]) => file.totals[name]?.non_finite);
  return (
    file.episodes > 0 && [
      file.complete_episodes ? el(".histograms", names.map(chart)) : el("p.muted", "No episode is complete."),
      file.fragments > 0 && el("p.muted", `${counted(file.fragments, "fragment")} left out.`),
      lost.map(([name, word]) =>
        el("p.muted", `${counted(file.totals[name].non_finite, "episode")} without a finite ${word} left out.`),
      ),
    ]
  );
}

function picksOf(file) {
  const facts = (line) =>
    Object.entries(TOTALS)
      .filter(([name]) => name in line)
      .map(([name, word]) => `${word} ${rounded(line[name])}`);
  const pick = (line) =>
    el(
      "a.pick",
      { href: addressOf(file, line.number) },
      el("strong", `Episode ${line.number}`),
      el("span", reasons(line), findingTags(line)),
      el("span.muted", facts(line).join(" · ")),
    );
  const other = file.lines.find((line) => !line.why);
  return (
    file.episodes > 0 && [
      el(".picks", file.picks.slice(0, MOST_PICKS).map(pick)),
      coverage(file, { named: false }),
      other && [el("p.muted", "To open others, name them:"), command(commandFor(file, [other.number]))],
    ]
  );
}

function cardOf({ card }) {
  const entry = ([key, text]) => [el("dt", key), el("dd", text)];
  return card.entries.length > 0 && [el("dl.pairs", card.entries.map(entry)), andMore(card, "keys")];
}

function historyOf({ history }) {
  const option = ([name, value]) => el("div", el("span.muted", `${name} `), value);
  const step = ({ command: name, inputs, options }) =>
    el(
      "li",
      el("strong", name),
      ` ${inputs.entries.join(", ")}${inputs.more ? ` and ${rounded(inputs.more)} more` : ""}`,
      el(".options", options.entries.map(option), andMore(options, "options")),
    );
  const steps = [...history.entries].reverse().map(step);
  return steps.length > 0 && [andMore(history, "earlier steps"), el("ol.history", { start: history.more + 1 }, steps)];
}

function fieldsOf({ fields }) {
  const hasLost = fields.entries.some((field) => field.statistics.at(-1));
  const cells = (numbers) => [
    numbers.slice(0, 4).map((value) => el("td.number", { title: value }, rounded(value))),
    hasLost && el(numbers[4] ? "td.number.bad" : "td.number.muted", rounded(numbers[4])),
  ];
  const field = ({ name, type, statistics, dimensions = [] }) => {
    const lines = dimensions.map(([label, ...numbers]) =>
      el("tr.dimension", el("th", { scope: "row" }, label), el("td"), cells(numbers)),
    );
    const body = el(several || lines.length > 8 ? "tbody.folded" : "tbody");
    const isOpen = () => String(!body.classList.contains("folded"));
    const onclick = ({ currentTarget }) => {
      body.classList.toggle("folded");
      currentTarget.setAttribute("aria-expanded", isOpen());
    };
    const label = lines.length ? el("button.fold", { type: "button", "aria-expanded": isOpen(), onclick }, name) : name;
    body.append(el("tr", el("th", { scope: "row" }, label), el("td.muted", type), cells(statistics)), ...lines);
    return body;
  };
  const numbers = ["min", "max", "mean", "std", hasLost && "not finite"].filter(Boolean);
  const head = el(
    "thead",
    el(
      "tr",
      el("th", "field"),
      el("th", "type"),
      numbers.map((text) => el("th.number", text)),
    ),
  );
  return [el(".scroller", el("table.fields", head, fields.entries.map(field))), andMore(fields, "fields")];
}

function labelsOf(file) {
  const field = ({ name, distinct, commonest }) => {
    const bar = ([label, count]) =>
      el(
        ".bar",
        { "--share": count / commonest[0][1], "--colour": `var(${file.colour})` },
        el("bdi", label || '""'),
        el("span", rounded(count)),
      );
    const more = distinct > commonest.length ? `, of which the ${commonest.length} commonest` : "";
    return el("div", el("h4", name, el("small", counted(distinct, "label") + more)), commonest.map(bar));
  };
  return (
    file.labels.entries.length > 0 && [
      el(".histograms", file.labels.entries.map(field)),
      andMore(file.labels, "fields of text"),
    ]
  );
}

export function overviewView() {
  const notes = report.notes.map((note) => el("li", note));
  const node = el(
    several ? ".overview" : ".overview.single",
    section("summary", "Summary", summary, "", "of all rows; means are of complete episodes"),
    section("findings", "Findings", findingsOf, "", "from validate"),
    section("distributions", "Distributions", distributionsOf, "No episodes.", "of all complete episodes"),
    section("map", "Visitation", (file) => file.map && visitationMap(file.map), "No map.", "of all rows"),
    section("picks", "Episodes to open", picksOf, "No episodes."),
    section("card", "Card", cardOf, "No card."),
    section("history", "History", historyOf, "None recorded."),
    section("labels", "Labels", labelsOf, "No text."),
    section("fields", "Fields", fieldsOf),
    notes.length > 0 &&
      el(
        "section",
        { id: "notes" },
        el("h2", "Notes", el("small", "from making this report")),
        el("ul.panel.notes", notes),
      ),
    el("footer.muted", `Made by replaycli ${report.version}`),
  );
  return { node };
}
