// The statements by their load, and the trees of blockers.

import { button, el, meter, numberCell, section, tableHead } from "./dom.js";
import { percent } from "./format.js";
import { report } from "./selection.js";

const STATEMENTS_SHOWN = 10;

/** @param {ReportData["statements"][0]} statement @param {number} index */
function statementRow({ text, ns, share, split }, index) {
  const row = el(
    "tr",
    {},
    el("td", { class: "statement" }, el("code", {}, text)),
    numberCell((ns / report.duration_ns).toFixed(2)),
    numberCell(percent(share)),
    el("td", {}, meter(share)),
    ...split.map((part) => numberCell(part >= 0.005 ? percent(part) : "–")),
  );
  row.hidden = index >= STATEMENTS_SHOWN;
  return row;
}

export function statementSection() {
  if (!report.statements.length) return null;
  const parts = ["#CPU", "#Locks", "#Disk", "#Allocator", "#Other"];
  const head = tableHead(["Statement", "#Threads", "#Load", "", ...parts]);
  const rows = report.statements.map(statementRow);
  const more = button(`Show ${rows.length} statements`, () => {
    for (const row of rows) row.hidden = false;
    more.remove();
  });
  const table = el("table", { class: "ruled" }, head, el("tbody", {}, ...rows));
  const card = el("div", { class: "card" }, table, rows.length > STATEMENTS_SHOWN && more);
  const about = "By their load over the whole capture, with ? for each value.";
  return section("statements", "Statements", about, card);
}

export function blockerSection() {
  if (!report.blockers.length) return null;
  const trees = report.blockers.map((lines) =>
    el("pre", { class: "card blocker" }, lines.join("\n")),
  );
  return section("blockers", "Blockers", "Who waited behind whom.", ...trees);
}
