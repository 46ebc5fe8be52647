// Statements, connections and threads by their load, and the trees of blockers.

import { lengthNs } from "./clock.js";
import { button, el, fill, keepInPlace, numberCell, section, tableHead } from "./dom.js";
import { percent } from "./format.js";
import {
  byClass,
  heaviest,
  isInRange,
  LOAD_FILTERS,
  report,
  selectedLoad,
  sum,
} from "./selection.js";
import { state, update, watch } from "./state.js";

const ROWS_SHOWN = 5;
const ROWS_ADDED = 50;
/** The classes under each heading. The last column has all others. */
const SPLIT = {
  CPU: ["cpu", "run-queue"],
  Locks: ["lock"],
  Disk: ["disk"],
  Allocator: ["allocator"],
};

/** @param {Float64Array} classes @param {number} total */
function classBar(classes, total) {
  const parts = [...classes].map((ns, kind) => {
    const part = el("i", { title: report.classes[kind] });
    part.style.width = `${(100 * ns) / total}%`;
    part.style.background = `var(--load-${report.classes[kind]})`;
    return ns > 0 && part;
  });
  return el("span", { class: "meter stacked" }, ...parts);
}

/** @param {Float64Array} classes */
function splitCells(classes) {
  const shares = Object.values(SPLIT).map(
    (names) =>
      sum(classes.filter((_, kind) => names.includes(report.classes[kind]))) / sum(classes),
  );
  return [...shares, shares.reduce((rest, share) => rest - share, 1)].map((share) =>
    numberCell(share >= 0.005 ? percent(Math.min(1, share)) : "–"),
  );
}

/**
 * A table by load, in which a row narrows the page to itself.
 * @param {"statement" | "session" | "thread"} key @param {string} title @param {string} about
 * @param {({text: string, value: string} | null)[]} entries For each row of its table of the load.
 */
function loadSection(key, title, about, entries) {
  if (!entries.some(Boolean)) return null;
  let most = ROWS_SHOWN;
  const body = el("tbody");
  const more = button("", () => {
    most += ROWS_ADDED;
    showRows();
  });
  const headings = [
    title.slice(0, -1),
    "#Threads",
    "#Load",
    "",
    ...Object.keys(SPLIT).map((name) => `#${name}`),
    "#Other",
  ];
  const card = el(
    "div",
    { class: "card" },
    el("table", { class: "ruled by-load" }, tableHead(headings), body),
    more,
  );
  const whole = section(`${key}s`, title, about, card);

  function showRows() {
    const table = selectedLoad()[key];
    const total = sum(table);
    const ranked = heaviest(
      Float64Array.from(entries, (entry, row) => (entry ? sum(byClass(table, row)) : 0)),
      Infinity,
    );
    const rows = ranked.slice(0, most).map(([row, ns]) => {
      const { text, value } = entries[row] ?? { text: "", value: "" };
      const narrow = () =>
        keepInPlace(whole, () => update({ [key]: state[key] === value ? "" : value, zoom: "" }));
      const name = button(text, narrow, {
        class: "link code",
        "aria-pressed": String(state[key] === value),
      });
      return el(
        "tr",
        {},
        el("td", { class: "statement" }, name),
        numberCell((ns / lengthNs()).toFixed(2)),
        numberCell(percent(ns / total)),
        el("td", {}, classBar(byClass(table, row), total)),
        ...splitCells(byClass(table, row)),
      );
    });
    fill(body, ...rows);
    whole.hidden = !rows.length;
    more.hidden = ranked.length <= most;
    more.textContent = `Show more of ${ranked.length}`;
  }
  watch(LOAD_FILTERS, showRows);
  return whole;
}

/** @param {string[]} texts */
function numbered(texts) {
  return [null, ...texts.map((text, index) => ({ text, value: String(index + 1) }))];
}

export function statementSection() {
  const about = "By load, with ? for each value. Choose one to narrow the page to it.";
  return loadSection("statement", "Statements", about, numbered(report.statements));
}

export function sessionSection() {
  return loadSection("session", "Connections", "By load.", numbered(report.sessions));
}

export function threadSection() {
  const threads = report.threads.map(({ name, tid }) => ({
    text: `${name} (tid ${tid})`,
    value: `tid:${tid}`,
  }));
  return threads.length > 1 ? loadSection("thread", "Threads", "By load.", threads) : null;
}

export function blockerSection() {
  if (!report.blockers.length) return null;
  const trees = report.blockers.map(({ lines }) =>
    el("pre", { class: "card blocker" }, lines.join("\n")),
  );
  const whole = section("blockers", "Blockers", "Who waited behind whom.", ...trees);
  watch(["range", "class"], () => {
    report.blockers.forEach((tree, index) => (trees[index].hidden = !isInRange(tree)));
    whole.hidden = trees.every((tree) => tree.hidden) || !["", "lock"].includes(state.class);
  });
  return whole;
}
