// Builds elements. Strings only ever become text nodes, so nothing in a file can become markup.

/** `el("p.muted", { title }, "text", child)`. Children may be nested lists, and false or null ones are skipped. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  const settings = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(settings)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key.startsWith("--")) node.style.setProperty(key, value);
    else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : value);
  }
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

export function button(text, onclick, settings = {}) {
  return el("button", { type: "button", onclick, ...settings }, text);
}

const ICONS = {
  play: "M7 4v16l13-8z",
  pause: "M6 4h4v16H6zM14 4h4v16h-4z",
  back: "M16 5v14l-9-7z",
  on: "M8 5v14l9-7z",
  theme: "M12 3a9 9 0 100 18 9 9 0 000-18zm0 2v14a7 7 0 010-14z",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

/** A shell command, with a button that copies it. */
export function command(text) {
  const code = el(
    "code",
    text.split(/(?<= )/).map((word) => el("span", word)),
  );
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected";
    }
    setTimeout(() => fill(copy, "Copy"), 1500);
  });
  return el(".command", code, copy);
}

/** Shows lines of text beside the pointer, or with none, hides them. */
export function showTip(event, lines) {
  const tip = document.getElementById("tip");
  tip.hidden = !lines;
  if (!lines) return;
  fill(
    tip,
    lines.filter(Boolean).map((line, place) => el(place ? "div" : "strong", line)),
  );
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 6);
  const top = event.clientY + (event.clientY + tip.offsetHeight + 24 > innerHeight ? -tip.offsetHeight - 12 : 16);
  tip.style.translate = `${Math.max(left, 0)}px ${top}px`;
}
