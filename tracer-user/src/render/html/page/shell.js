// What every page has: its heading, warnings, theme and single-key shortcuts.

import { page } from "./data.js";
import { button, el, fill, reveal } from "./dom.js";
import { state, update, watch } from "./state.js";

/** @param {string} key @param {() => void} action */
export function shortcut(key, action) {
  addEventListener("keydown", (event) => {
    if (event.key !== key || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.target instanceof Element && event.target.matches("input, select")) return;
    event.preventDefault();
    action();
  });
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function isDark() {
  return state.theme ? state.theme === "dark" : systemIsDark.matches;
}

function applyTheme() {
  document.documentElement.classList.toggle("dark", isDark());
}

function switchTheme() {
  update({ theme: isDark() ? "light" : "dark" }, "replaceState");
}

watch(["theme"], applyTheme);
systemIsDark.addEventListener("change", applyTheme);

const COMMON_KEYS = [
  ["/", "search"],
  ["f", "flame graph"],
  ["← ↑ ↓ →", "move"],
  ["Enter", "zoom in"],
  ["Esc", "zoom out"],
  ["i", "invert"],
  ["t", "theme"],
];

/** @param {(HTMLElement | null)[]} parts @param {string[][]} keys Those of this page alone. */
export function showPage(parts, keys = []) {
  const sections = parts.filter((part) => part !== null);
  const links = sections.map((part) =>
    button(part.querySelector("h2")?.textContent ?? "", () => reveal(part.id)),
  );
  const facts = page.facts.map(([name, value]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value)),
  );
  const warnings = page.warnings.map((text) => el("li", {}, text));
  const help = [...COMMON_KEYS, ...keys].map(([key, use]) =>
    el("span", {}, el("kbd", {}, key), use),
  );
  document.title = `${page.title} · stalltrace`;
  shortcut("t", switchTheme);
  fill(
    document.body,
    el(
      "nav",
      {},
      el("b", {}, el("i"), "stalltrace"),
      ...links,
      button("Light / dark", switchTheme, { id: "theme" }),
    ),
    el(
      "main",
      {},
      el("header", {}, el("h1", {}, page.title), el("dl", {}, ...facts)),
      warnings.length > 0 && el("ul", { id: "warnings", "aria-label": "Warnings" }, ...warnings),
      ...sections,
    ),
    el("footer", {}, ...help),
  );
}
