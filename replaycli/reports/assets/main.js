// Shows the view that the address names, and passes it the keys.

import { dropCharts, repaintCharts, showAllCharts } from "./chart.js";
import { fill, icon, showTip } from "./dom.js";
import { episodeView } from "./episode.js";
import { overviewView } from "./overview.js";
import { episodesView } from "./table.js";

const VIEWS = { episode: episodeView, episodes: episodesView, overview: overviewView };
const darkness = matchMedia("(prefers-color-scheme: dark)");
let view = {};

function route(event) {
  const address = new URLSearchParams(location.hash.slice(1));
  const name = Object.keys(VIEWS).find((own) => address.has(own)) ?? "overview";
  const before = view.name;
  const focused = document.activeElement?.id;
  view.close?.();
  // A tab leads back to where its view was left.
  if (before) document.getElementById(`to-${before}`).href = new URL(event.oldURL).hash || "#overview";
  view = { name, ...VIEWS[name](address) };
  fill(document.querySelector("main"), view.node);
  view.open?.();
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  dropCharts();
  showTip();
  for (const link of document.querySelectorAll("nav a"))
    link.setAttribute("aria-current", link.id === `to-${name}` && "page");
  if (name !== before) scrollTo(0, 0);
}

function press(event) {
  const { target, key } = event;
  const isTaken =
    target.matches("input[type=search], select:not(.player *)") ||
    (target.matches("select") && /Up|Down/.test(key)) ||
    (key === " " && target.matches("button"));
  if (isTaken || event.altKey || event.ctrlKey || event.metaKey || !view.keys?.[key]) return;
  event.preventDefault();
  view.keys[key](event);
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  repaintCharts();
}

const theme = fill(document.getElementById("theme"), icon("theme"));
theme.addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
darkness.addEventListener("change", () => setTheme(darkness.matches));
addEventListener("hashchange", route);
addEventListener("keydown", press);
addEventListener("scroll", () => showTip());
addEventListener("beforeprint", showAllCharts);
setTheme(darkness.matches);
route();
