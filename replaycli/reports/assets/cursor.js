// The one position in an episode that its traces, map and frames all show, and the player that moves it.

import { indexAt } from "./data.js";
import { button, el, fill, icon } from "./dom.js";
import { rounded } from "./format.js";

const USUAL_FPS = 10;
const SPEEDS = [0.25, 0.5, 1, 2, 4, 16, 64];
// It is kept from one episode to the next.
let speed = 1;

/** `index` counts the rows that the report holds, and `places` has each one's place in the episode. */
export class Cursor {
  constructor(places, fps) {
    Object.assign(this, { places, fps: fps ?? USUAL_FPS, index: 0, playing: false, watchers: [] });
    this.last = places.length - 1;
  }

  watch(watcher) {
    this.watchers.push(watcher);
  }

  tell() {
    for (const watcher of this.watchers) watcher(this.index);
  }

  /** Pauses, and goes to a row. */
  seek(index) {
    this.stop();
    this.index = Math.min(Math.max(index, 0), this.last);
    this.tell();
  }

  seekPlace(place) {
    const before = indexAt(this.places, place);
    this.seek(before + (this.places[before + 1] - place < place - this.places[before]));
  }

  stop() {
    this.playing = false;
    cancelAnimationFrame(this.frame);
  }

  toggle() {
    if (this.playing) return this.seek(this.index);
    if (this.index === this.last) this.index = 0;
    let [place, then] = [this.places[this.index], null];
    const advance = (now) => {
      // A hidden tab gets no frames, and should not jump when it is back.
      place += (Math.min(now - (then ?? now), 250) / 1000) * this.fps * speed;
      then = now;
      const index = indexAt(this.places, place);
      if (index === this.last) return this.seek(index);
      this.frame = requestAnimationFrame(advance);
      if (index === this.index) return;
      this.index = index;
      this.tell();
    };
    this.playing = true;
    this.frame = requestAnimationFrame(advance);
    this.tell();
  }
}

export function player(cursor, episode, firstRow) {
  const play = button("", () => cursor.toggle(), { class: "play" });
  const slider = el("input", {
    type: "range",
    max: cursor.last,
    "aria-label": "Row",
    oninput: () => cursor.seek(slider.valueAsNumber),
  });
  const [step, row] = [el("strong"), el("span.muted")];
  const option = (factor) => el("option", { selected: factor === speed }, `${rounded(factor * cursor.fps, 3)}/s`);
  const onchange = ({ target }) => {
    speed = SPEEDS[target.selectedIndex];
    play.focus();
  };
  cursor.watch((index) => {
    const label = cursor.playing ? "Pause" : "Play";
    // A press on an icon that has since been replaced would be no click.
    if (play.getAttribute("aria-label") !== label)
      fill(play, icon(label.toLowerCase())).setAttribute("aria-label", label);
    slider.value = index;
    step.textContent = `step ${rounded(episode.steps[index])}`;
    row.textContent = `row ${rounded(firstRow + episode.places[index])}`;
    slider.setAttribute("aria-valuetext", step.textContent);
  });
  const rate = el("select", { "aria-label": "Steps a second", title: "Steps a second", onchange }, SPEEDS.map(option));
  return el(".player", play, slider, el(".position", step, row), rate);
}
