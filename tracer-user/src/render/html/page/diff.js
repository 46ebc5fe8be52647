// The comparison of two captures: totals, a table by function, and a red and blue flame graph.

import { columns, page } from "./data.js";
import { button, el, fill, meter, numberCell, reveal, section, tableHead, themed } from "./dom.js";
import { flameGraph } from "./flame.js";
import { figure } from "./format.js";
import { blend } from "./paint.js";
import { showPage, warningList } from "./shell.js";
import { state, update, watch } from "./state.js";
import { sumOver } from "./tree.js";

/** @import { TreeNode } from "./tree.js" */

const diff = /** @type {DiffData} */ (page);
const [before, after, deltas] = [diff.base, diff.new, diff.delta].map((a) => Float64Array.from(a));
const CHANGES_SHOWN = 12;
/** A smaller change of a box gets no colour. */
const FAINTEST_SHARE = 0.005;

/** @param {number} value @param {boolean} estimated */
function rate(value, estimated, lowerBound = false) {
  return figure(value, diff.unit, estimated, lowerBound) + (diff.per_second ? "/s" : "");
}

/** A change in words and figures. @param {ChangeData} change */
function describe({ base, new: now, delta, lower_bound }) {
  const [from, to] = [base, now].map((value, side) =>
    rate(value, diff.estimated[side], lower_bound[side]),
  );
  if (!delta) {
    return { from, to, by: base === now ? "same" : "within noise", part: "", tone: "quiet" };
  }
  const sign = delta > 0 ? "+" : "−";
  const part = base ? `${sign}${Math.abs((100 * delta) / base).toFixed(1)}%` : "new";
  return {
    from,
    to,
    by: sign + rate(Math.abs(delta), diff.estimated.includes(true)).replace("~", ""),
    part,
    tone: delta > 0 ? "grew" : "shrank",
  };
}

function totals() {
  const { from, to, by, part, tone } = describe(diff.total);
  const tile = (/** @type {string} */ name, /** @type {string} */ text, colour = "") =>
    el("div", { class: "card" }, el("small", {}, name), el("b", { class: colour }, text));
  const change = tile("Change", part ? `${by} (${part})` : by, tone);
  const tiles = el("div", { class: "totals" }, tile("Base", from), tile("New", to), change);
  return section("totals", "Totals", `${diff.view}: ${diff.about}`, tiles);
}

/** @param {ChangeData} change */
function changeRow(change) {
  const { from, to, by, part, tone } = describe(change);
  const find = () => {
    update({ search: `"${change.name}"`, zoom: "" });
    reveal("stacks");
  };
  const name = button(change.name, find, { class: "link code", title: change.name });
  return el(
    "tr",
    {},
    el("td", { class: "name" }, name),
    numberCell(from),
    numberCell(to),
    numberCell(el("span", { class: tone }, by)),
    numberCell(el("span", { class: tone }, part)),
    el(
      "td",
      {},
      change.delta !== 0 && meter(Math.abs(change.delta / diff.functions[0].delta), tone),
    ),
  );
}

function functionTable() {
  const changed = diff.functions.filter(({ delta }) => delta).slice(0, CHANGES_SHOWN);
  const body = el("tbody", {}, ...changed.map(changeRow));
  const head = tableHead(["Function", "#Base", "#New", "#Change", "", ""]);
  const table = el("table", { class: "ruled" }, head, body);
  table.hidden = !changed.length;
  const listed = diff.functions.length;
  const of = diff.functions_left_out ? `, of ${listed + diff.functions_left_out}` : "";
  const more = button(`Show ${listed} functions${of}`, () => {
    fill(body, ...diff.functions.map(changeRow));
    table.hidden = false;
    more.remove();
  });
  const none = !changed.length && el("p", {}, "No function changed by more than noise.");
  const card = el("div", { class: "card" }, none, table, listed > changed.length && more);
  return section("functions", "Functions", "The largest change first.", card);
}

/** @param {TreeNode} node @returns {ChangeData} */
function changeOf({ paths, parent }) {
  if (!parent) return diff.total;
  const [base, now, beyondNoise] = [before, after, deltas].map((values) => sumOver(paths, values));
  // A box has changed if most of its difference is beyond noise. `svg/diff.rs` has the same rule.
  const changed = Math.abs(now - base) > 1e-9 * (base + now) && beyondNoise / (now - base) >= 0.5;
  const lower_bound = diff.lower_bound.map((column) => sumOver(paths, columns[column]) > 0);
  return { name: "", base, new: now, delta: changed ? now - base : 0, lower_bound };
}

function colourByChange() {
  const [same, grew, shrank] = ["same", "grew", "shrank"].map(themed);
  return (/** @type {TreeNode} */ node) => {
    const { base, new: now, delta } = changeOf(node);
    const share = Math.min(1, Math.abs(delta) / Math.max(base, now));
    return share < FAINTEST_SHARE
      ? same
      : blend(same, delta > 0 ? grew : shrank, 0.2 + 0.8 * share);
  };
}

function changeGraph() {
  const widths = el(
    "select",
    { id: "width", "aria-label": "Widths" },
    el("option", { value: "" }, "Widths of both"),
    el("option", { value: "base" }, "Widths of base"),
    el("option", { value: "new" }, "Widths of new"),
  );
  widths.addEventListener("change", () => update({ width: widths.value }));
  watch(["width"], () => (widths.value = state.width));
  const flame = flameGraph({
    keys: ["width"],
    weights() {
      if (state.width === "base") return before;
      return state.width === "new" ? after : before.map((base, path) => base + after[path]);
    },
    colours: colourByChange,
    figures(node) {
      const { from, to, by, part } = describe(changeOf(node));
      return `${from} → ${to} · ${part || by}`;
    },
    controls: [widths],
    legend: [
      ["grew", "grew"],
      ["shrank", "shrank"],
      ["same", "within noise"],
    ],
  });
  const about = "Only changes beyond noise have a colour.";
  return section("stacks", "Stacks", about, el("div", { class: "card" }, flame));
}

showPage([warningList(), totals(), functionTable(), changeGraph()]);
