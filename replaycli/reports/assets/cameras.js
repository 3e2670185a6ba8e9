// A camera's frame at the cursor. The frames come in strips, of which only a few are decoded at a time.

import { indexAt } from "./data.js";
import { el } from "./dom.js";
import { rounded } from "./format.js";

const KEPT_STRIPS = 6;

/** How its frames differ from the file's. */
function losses({ format, width, height, shape, indices }, episode) {
  const size = `${shape[1]}×${shape[0]}`;
  const count = episode.places.at(-1) + 1;
  return [
    width === shape[1] && height === shape[0] ? size : `${size}, shrunk to ${width}×${height}`,
    format === "png" ? "lossless" : "as JPEG",
    indices.length < count && `${rounded(indices.length)} of ${rounded(count)} frames`,
  ].filter(Boolean);
}

export function cameraPanel(camera, episode, cursor) {
  const { width, height, pitch, perStrip, strips } = camera;
  const canvas = el(width === camera.shape[1] && width <= 160 ? "canvas.blocky" : "canvas", {
    width,
    height,
    role: "img",
    "aria-label": camera.label,
    onclick: () => (document.fullscreenElement ? document.exitFullscreen() : canvas.requestFullscreen?.()),
  });
  const [notice, images] = [el("span.tag"), new Map()];
  const node = el(
    "figure.panel.camera",
    el("figcaption", el("bdi", { title: camera.label }, camera.label), notice),
    canvas,
    el("small.muted", losses(camera, episode).join(", ")),
  );

  function load(strip) {
    const image =
      images.get(strip) ?? el("img", { src: `data:image/${camera.format};base64,${strips[strip]}`, onload: paint });
    images.delete(strip);
    images.set(strip, image);
    if (images.size > KEPT_STRIPS) images.delete(images.keys().next().value);
    return image;
  }

  function paint() {
    const frame = indexAt(camera.indices, cursor.index);
    const [strip, index] = [Math.floor(frame / perStrip), camera.indices[frame]];
    if (strip + 1 < strips.length) load(strip + 1);
    const image = load(strip);
    const isReady = image.complete && image.naturalWidth > 0;
    canvas.setAttribute("aria-busy", String(!isReady));
    if (!isReady) return;
    canvas.getContext("2d").drawImage(image, 0, (frame % perStrip) * pitch, width, height, 0, 0, width, height);
    const words = [
      !camera.present[frame] && "absent",
      index !== cursor.index && `frame of step ${rounded(episode.steps[index])}`,
      episode.violating[index] && "violation",
    ];
    notice.textContent = words.filter(Boolean).join(", ");
    node.classList.toggle("violating", Boolean(episode.violating[index]));
  }

  cursor.watch(paint);
  return node;
}
