// The flame graph, with its search box, pointer and keys.

import { labels, moduleOf, sourceOf } from "./data.js";
import { button, colourKey, el, hideTooltip, redrawOnChange, showTooltip } from "./dom.js";
import { percent } from "./format.js";
import { layOut, nameOf, paint, ROW_PX } from "./paint.js";
import { shortcut } from "./shell.js";
import { endGesture, state, update, watch } from "./state.js";
import { trail, Tree } from "./tree.js";

/** @import { Box } from "./paint.js" */
/** @import { TreeNode } from "./tree.js" */

/**
 * @typedef {object} FlameSource
 * @property {(keyof State)[]} keys What its weights depend on.
 * @property {() => Float64Array} weights
 * @property {() => (node: TreeNode) => string} colours Called for each painting.
 * @property {(node: TreeNode, total: number) => string} figures
 * @property {HTMLElement[]} controls
 * @property {[string, string][]} legend A colour of the theme, and its meaning.
 */

/** Text matches anywhere in a name, `"text"` a whole name, and `/text/` is a pattern.
 * @param {string} search @returns {(name: string) => boolean} */
function matcher(search) {
  const inner = search.slice(1, -1);
  if (/^".+"$/.test(search)) return (name) => name === inner;
  if (/^\/.+\/$/.test(search)) {
    const pattern = new RegExp(inner);
    return (name) => pattern.test(name);
  }
  const lower = search.toLowerCase();
  return (name) => name.toLowerCase().includes(lower);
}

/** @param {Tree} tree @param {TreeNode} node */
function whereabouts(tree, node) {
  const frames = tree.frames(node);
  if (!frames.length) return [];
  /** @type {Map<string, number>} */
  const lines = new Map();
  for (const [frame, weight] of frames) {
    const source = sourceOf(frame);
    if (source) lines.set(source, (lines.get(source) ?? 0) + weight);
  }
  const { kind, inlined } = labels[node.label];
  const notes = [
    moduleOf(frames[0][0]),
    inlined && "inlined",
    kind === "kernel" && "kernel",
    kind === "unnamed" && "no symbol",
    kind === "incomplete" && "The callers of these stacks are unknown.",
  ];
  const sources = [...lines]
    .sort((a, b) => b[1] - a[1])
    .slice(0, 4)
    .map(([at, weight]) => (lines.size > 1 ? `${at} (${percent(weight / node.weight)})` : at));
  return [...sources, notes.filter(Boolean).join(" · ")].map((text) => el("small", {}, text));
}

/** Where an arrow key leads. @param {Box[][]} rows @param {Box} from @param {string} key */
function neighbour(rows, from, key) {
  const row = rows[from.row];
  const overlapping = (/** @type {Box[]} */ boxes = []) =>
    boxes
      .filter((box) => box.above || box.node.parent === from.node || from.node.parent === box.node)
      .sort((a, b) => b.width - a.width)[0];
  if (key === "ArrowUp") return overlapping(rows[from.row - 1]);
  if (key === "ArrowDown") return overlapping(rows[from.row + 1]);
  return row[row.indexOf(from) + (key === "ArrowLeft" ? -1 : 1)];
}

/** @param {FlameSource} source */
export function flameGraph(source) {
  const canvas = el("canvas", {
    id: "flame",
    tabindex: "0",
    role: "application",
    "aria-label": "Flame graph. Arrow keys move, Enter zooms in, Escape zooms out.",
  });
  const outline = el("div", { class: "outline", hidden: "" });
  const search = el("input", {
    id: "search",
    type: "search",
    placeholder: "Search functions",
    title: 'Part of a name, "a whole name" or /a pattern/',
    "aria-label": "Search functions",
  });
  const matched = el("output", { id: "matched" });
  const focused = el("output", { id: "focus" });
  const flip = () => update({ invert: state.invert ? "" : "1", zoom: "" });
  const invert = button("Invert", flip, { id: "invert", title: "Innermost functions first" });
  const reset = button("Reset zoom", () => update({ zoom: "" }), { id: "reset-zoom" });

  let tree = new Tree(new Float64Array(), false);
  /** @type {Uint8Array | null} */
  let marked = null;
  /** @type {Box[][]} */
  let rows = [];
  /** @type {Box | undefined} */
  let cursor;
  /** @type {Node[]} */
  let details = [];

  /** @param {Box | undefined} box @param {MouseEvent} [pointer] */
  function point(box, pointer) {
    outline.hidden = !box;
    if (box && box !== cursor) {
      const figures = el("span", {}, source.figures(box.node, tree.root.weight));
      details = [el("code", {}, nameOf(box.node)), figures, ...whereabouts(tree, box.node)];
    }
    cursor = box;
    if (!box) return hideTooltip();
    const [left, top, width] = [box.x, box.row * ROW_PX, box.width].map((px) => `${px}px`);
    Object.assign(outline.style, { left, top, width, height: `${ROW_PX - 1}px` });
    if (!pointer) outline.scrollIntoView({ block: "nearest" });
    const place = outline.getBoundingClientRect();
    showTooltip(pointer?.clientX ?? place.left, pointer?.clientY ?? place.bottom - 10, ...details);
  }

  function draw() {
    const focus = tree.follow(state.zoom);
    const layout = focus.weight
      ? layOut(tree, focus, canvas.clientWidth)
      : { rows: [], crowds: [] };
    rows = layout.rows;
    paint(canvas, layout, source.colours(), marked);
    point(undefined);
    reset.disabled = !focus.parent;
    focused.value = focus.weight
      ? `${nameOf(focus)}: ${source.figures(focus, tree.root.weight)}`
      : "Nothing here.";
  }

  function find() {
    search.value = state.search;
    marked = null;
    matched.value = "";
    if (!state.search.trim()) return;
    try {
      const matches = matcher(state.search.trim());
      marked = Uint8Array.from(labels, ({ name }) => +matches(name));
      matched.value = `${percent(tree.weightOf(marked) / tree.root.weight)} matched`;
    } catch {
      matched.value = "Not a valid pattern";
    }
  }

  watch([...source.keys, "invert"], () => {
    tree = new Tree(source.weights(), Boolean(state.invert));
    invert.setAttribute("aria-pressed", String(tree.inverted));
  });
  watch([...source.keys, "search"], find);
  watch([...source.keys, "invert", "search", "zoom"], draw);
  redrawOnChange(canvas, draw);

  const boxAt = (/** @type {MouseEvent} */ { offsetX, offsetY }) =>
    rows[Math.floor(offsetY / ROW_PX)]?.find(({ x, width }) => offsetX >= x && offsetX < x + width);
  const zoomTo = (/** @type {Box | undefined} */ box) => box && update({ zoom: trail(box.node) });
  const focusBox = () => rows.find(([box]) => !box.above)?.[0];
  canvas.addEventListener("mousemove", (event) => point(boxAt(event), event));
  canvas.addEventListener("mouseleave", () => point(undefined));
  canvas.addEventListener("blur", () => point(undefined));
  canvas.addEventListener("click", (event) => {
    // The second click of two would land on what the first has put there.
    if (event.detail > 1) return;
    zoomTo(boxAt(event));
    if (canvas.getBoundingClientRect().top < 0) canvas.scrollIntoView();
  });
  canvas.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key.startsWith("Arrow")) {
      point(cursor ? (neighbour(rows, cursor, event.key) ?? cursor) : focusBox());
    } else if (event.key === "Enter") {
      zoomTo(cursor);
      point(focusBox());
    } else return;
    event.preventDefault();
  });
  search.addEventListener("input", () => update({ search: search.value }, "search"));
  search.addEventListener("blur", endGesture);
  search.addEventListener("keydown", ({ key }) => key === "Enter" && search.blur());
  shortcut("/", () => {
    search.focus();
    search.select();
  });
  shortcut("i", flip);
  shortcut("f", () => canvas.focus());
  shortcut("Escape", () => update(state.zoom ? { zoom: "" } : { search: "" }));

  const legend = source.legend.map(([colour, text]) => colourKey(colour, text));
  return el(
    "div",
    { class: "flame" },
    el("div", { class: "toolbar" }, search, matched, ...source.controls, invert, reset),
    el("div", { class: "caption" }, focused, ...legend),
    el("div", { class: "stage" }, canvas, outline),
  );
}
