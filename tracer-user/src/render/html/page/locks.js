// The lock table. A row opens into its waiters and holders, side by side.

import {
  badge,
  button,
  el,
  histogram,
  keepInPlace,
  meter,
  numberCell,
  section,
  tableHead,
} from "./dom.js";
import { count, duration, figure, percent } from "./format.js";
import { LOAD_FILTERS, report, select, viewNamed } from "./selection.js";
import { evidenceLink, frameList, onlyFor, stackList } from "./stacks.js";
import { state, update, watch } from "./state.js";

const LOCKS_SHOWN = 10;
const lockWait = viewNamed("lock-wait");

/** @param {number} ns */
function waited(ns) {
  return figure(ns, "ns", lockWait?.estimated ?? false);
}

/** @param {LockData} lock */
function lockDetails(lock) {
  const cause = String(lock.cause);
  const waiters = stackList("Waiters", lock.waiters, lock.wait_ns, waited, "No stack was taken.");
  const unseen = "No release of this lock was seen, so its holder is unknown.";
  const holders = stackList("Holders", lock.holders, lock.wait_ns, waited, unseen);
  waiters.firstChild?.appendChild(
    evidenceLink("Flame graph", "stacks", { view: "lock-wait", cause }),
  );
  if (lock.holders.length) {
    holders.firstChild?.appendChild(
      evidenceLink("Flame graph", "stacks", { view: "lock-holder", cause }),
    );
  }
  const bars = lock.histogram.map((waits, n) => {
    const label = duration(1000 * 4 ** n);
    return { label, count: waits, title: `${count(waits)} waits of up to ${label}` };
  });
  const blocked = lock.holder_waits.map(([why, ns]) =>
    el("li", {}, el("b", {}, why), `: ${percent(ns / lock.wait_ns)} of the waiting`),
  );
  return el(
    "div",
    { class: "pair" },
    waiters,
    holders,
    bars.length > 0 && el("div", {}, el("h3", {}, "Waits of up to"), histogram(bars)),
    blocked.length > 0 &&
      el("div", {}, el("h3", {}, "Meanwhile, its holder waited for"), el("ul", {}, ...blocked)),
  );
}

/** @param {LockData} lock @param {HTMLElement} selected The cell for the filtered time. */
function lockRows(lock, selected) {
  const id = String(lock.id);
  const name = button(lock.name, () => {}, { class: "link code opener", title: lock.name });
  const where = [`pid ${lock.pid}`, lock.address].filter(Boolean).join(", ");
  const row = el(
    "tr",
    { class: "opens" },
    el("td", { class: "name" }, name),
    el(
      "td",
      {},
      badge(lock.kind, where),
      lock.idle && badge("idle", "Its waiters never release it: they wait for work"),
    ),
    el("td", { class: "name" }, el("code", {}, lock.holder ?? "–")),
    numberCell(count(lock.waits)),
    numberCell(duration(lock.max_wait_ns)),
    numberCell(waited(lock.wait_ns)),
    el("td", {}, meter(lock.idle ? 0 : lock.wait_ns / report.locks[0].wait_ns)),
    selected,
  );
  row.addEventListener("click", () =>
    keepInPlace(row, () => update({ lock: state.lock === id ? "" : id })),
  );
  const cell = el("td", { colspan: "8" });
  const details = el("tr", { class: "details" }, cell);
  const rows = el("tbody", { id: `lock-${id}`, tabindex: "-1" }, row, details);
  watch(["lock"], () => {
    const open = state.lock === id;
    name.setAttribute("aria-expanded", String(open));
    details.hidden = !open;
    if (open) cell.replaceChildren(lockDetails(lock));
    if (open) rows.hidden = false;
  });
  return rows;
}

/** @param {ReportData["deadlocks"][0]} cycle */
function deadlock(cycle) {
  const threads = cycle.map(({ thread, lock, stack }, index) => {
    const holder = cycle[(index + 1) % cycle.length].thread;
    const words = el("p", {}, el("b", {}, thread), " waits for ", el("code", {}, lock));
    words.append(`, which ${holder} holds.`);
    return el("div", {}, words, frameList(stack));
  });
  const title = el("h3", {}, badge("Deadlock", "These threads wait for each other", "bad"));
  return el("div", { class: "card deadlock" }, title, el("div", { class: "pair" }, ...threads));
}

function lockTable() {
  const head = tableHead(["Lock", "Kind", "Main holder", "#Waits", "#Longest", "#Waited", ""]);
  const selectedHead = el("th", { class: "number" }, "In selection");
  head.firstChild?.appendChild(selectedHead);
  const selected = report.locks.map(() => numberCell());
  const bodies = report.locks.map((lock, index) => {
    const rows = lockRows(lock, selected[index]);
    rows.hidden = index >= LOCKS_SHOWN && state.lock !== String(lock.id);
    return rows;
  });
  watch(LOAD_FILTERS, () => {
    const sums =
      lockWait &&
      (state.thread || state.range || state.statement || state.session) &&
      select(lockWait, "").byCause;
    for (const cell of [selectedHead, ...selected]) cell.hidden = !sums;
    if (sums)
      report.locks.forEach(({ cause }, i) => (selected[i].textContent = waited(sums[cause])));
  });
  const of = report.locks_left_out ? `, of ${report.locks.length + report.locks_left_out}` : "";
  const more = button(`Show ${report.locks.length} locks${of}`, () => {
    for (const rows of bodies) rows.hidden = false;
    more.remove();
  });
  const table = el("table", { class: "ruled" }, head, ...bodies);
  return el("div", { class: "card" }, table, bodies.length > LOCKS_SHOWN && more);
}

export function lockSection() {
  if (!report.locks.length && !report.deadlocks.length) return null;
  const about = "Who waited, and who held the lock meanwhile, over the whole capture.";
  const table = report.locks.length > 0 && lockTable();
  return onlyFor(
    "lock",
    section("locks", "Locks", about, ...report.deadlocks.map(deadlock), table),
  );
}
