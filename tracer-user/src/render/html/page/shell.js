// What every page has: its heading, warnings, theme and single-key shortcuts.

import { page } from "./data.js";
import { button, el, fill, reveal } from "./dom.js";
import { opening, record, state, watch } from "./state.js";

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
  record({ theme: isDark() ? "light" : "dark" }, "replaceState");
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

/** The part of the page that the address is about, unless that is the top. */
function addressedPart() {
  const differs = (/** @type {keyof State} */ key) => state[key] !== opening[key];
  if (state.zoom || state.cause || state.invert || state.width) return "stacks";
  if (state.lock) return `lock-${state.lock}`;
  return !state.class && (differs("view") || differs("search") || differs("finding"))
    ? "stacks"
    : "";
}

/** The canvases get their heights in the second frame. @param {string} id */
async function revealOnceDrawn(id) {
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  // On a slow page the reader may have begun to type meanwhile.
  if (document.activeElement === document.body) reveal(id);
}

export function warningList() {
  const items = page.warnings.map((text) => el("li", {}, text));
  return items.length
    ? el("ul", { id: "warnings", tabindex: "-1", "aria-label": "Warnings" }, ...items)
    : null;
}

/** @param {(HTMLElement | null)[]} parts @param {string[][]} keys Those of this page alone. */
export function showPage(parts, keys = []) {
  const sections = parts.filter((part) => part !== null);
  const links = sections.flatMap((part) => {
    const title = part.querySelector("h2")?.textContent;
    if (!title) return [];
    const link = button(title, () => reveal(part.id));
    link.hidden = part.hidden;
    new MutationObserver(() => (link.hidden = part.hidden)).observe(part, {
      attributeFilter: ["hidden"],
    });
    return [link];
  });
  const facts = page.facts.map(([name, value]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value)),
  );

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

      ...sections,
    ),
    el("footer", {}, ...help),
  );
  const part = addressedPart();
  if (part) revealOnceDrawn(part);
}
