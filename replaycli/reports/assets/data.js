// The report's data: its files with their tables, and each episode, which is parsed when it is first opened.

const ARRAYS = { u1: Uint8Array, i2: Int16Array, i4: Int32Array, f4: Float32Array, f8: Float64Array };
export const TOTALS = { total_reward: "return", total_cost: "cost", length: "length" };
// Okabe and Ito's colours, in the style sheet. With the shapes, files are told apart without them too.
const FILE_COLOURS = 7;
const SHAPES = ["circle", "square", "triangle", "diamond"];

export function unpacked(text) {
  const characters = atob(text.slice(3));
  const bytes = new Uint8Array(characters.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
  return new ARRAYS[text.slice(0, 2)](bytes.buffer);
}

function parsed(id) {
  return JSON.parse(document.getElementById(id).textContent);
}

/** An object for each line of a file's table. `why` is there if the report holds the episode. */
function linesOf(file) {
  const columns = Object.entries(file.table.numbers).map(([name, text]) => [name, unpacked(text)]);
  const texts = file.table.texts.map((text) => ({ ...text, codes: unpacked(text.codes) }));
  const held = new Map(file.held.map(([number, why, thinned]) => [number, { why, thinned }]));
  return Array.from(columns[0][1], (_, place) => {
    const line = { file, findings: [], texts: texts.map((text) => text.labels[text.codes[place]]) };
    for (const [name, values] of columns) line[name] = values[place];
    line.end = !line.complete ? "fragment" : line.terminated ? "terminal" : "timeout";
    return Object.assign(line, held.get(line.number));
  });
}

export const report = parsed("report");
export const files = report.files;
export const several = files.length > 1;

for (const [index, file] of files.entries()) {
  Object.assign(file, { index, colour: `--file-${index % FILE_COLOURS}`, shape: SHAPES[index % SHAPES.length] });
  file.lines = linesOf(file);
  file.heldLines = file.lines.filter((line) => line.why);
  file.picks = file.picks.map((number) => file.heldLines.find((line) => line.number === number));
  // Where all are held, most need no reason.
  for (const line of file.heldLines.length === file.episodes ? file.heldLines : []) {
    if (!file.picks.includes(line)) line.why = line.why.filter((why) => why !== "random");
  }
  const firstRows = file.lines.map((line) => line.first_row);
  /** The line of the episode that holds a row, if it is listed. */
  file.lineOf = (row) => {
    const line = file.lines[indexAt(firstRows, row)];
    return file.findings.placed && row >= line?.first_row && row < line.first_row + line.length ? line : undefined;
  };
  for (const finding of file.findings.entries) {
    finding.rows = [...unpacked(finding.rows)];
    for (const line of new Set(finding.rows.map(file.lineOf).filter(Boolean))) line.findings.push(finding);
  }
  if (file.map) file.map.counts = unpacked(file.map.counts);
}

export function episodeOf(line) {
  const episode = parsed(`episode-${line.file.index}-${line.number}`);
  for (const key of ["places", "steps", "gaps", "violating"]) episode[key] = unpacked(episode[key]);
  episode.path = episode.path?.map(unpacked);
  episode.traces = episode.traces.map((trace, column) => ({
    ...line.file.traces[column],
    ...trace,
    values: unpacked(trace.values),
    missing: trace.missing && unpacked(trace.missing),
  }));
  episode.cameras = episode.cameras.map((camera, column) => ({
    ...line.file.cameras[column],
    ...camera,
    indices: unpacked(camera.indices),
    present: unpacked(camera.present),
  }));
  return episode;
}

/** The last index of ascending numbers whose number is at most `value`, or else 0. */
export function indexAt(numbers, value) {
  let [low, high] = [0, numbers.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (numbers[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** The address of a file's episode, and of one of the file's rows in it. */
export function addressOf(file, number, row) {
  return `#episode=${number}${file.index ? `&file=${file.index}` : ""}${row ? `&row=${row}` : ""}`;
}
