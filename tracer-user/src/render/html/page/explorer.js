// The views: a tab for each, and for the current one its chart, sites and flame graph.

import { timeChart } from "./chart.js";

import { columns } from "./data.js";
import { badge, button, el, fill, keepInPlace, meter, numberCell, section } from "./dom.js";
import { findingTitle } from "./findings.js";
import { flameGraph } from "./flame.js";
import { count, figure, percent } from "./format.js";
import { colourByKind } from "./paint.js";
import {
  currentView,
  FILTERS,
  heaviest,
  report,
  selectedFinding,
  selection,
  sum,
} from "./selection.js";
import { shortcut } from "./shell.js";
import { callerTrail } from "./stacks.js";
import { opening, state, update, watch } from "./state.js";
import { sumOver } from "./tree.js";

const SITES_SHOWN = 6;
const OPTIONS_SHOWN = 200;

/** @param {ViewData} view */
function showView(view) {
  const search = state.search === opening.search ? "" : state.search;
  keepInPlace(document.getElementById("views") ?? document.body, () =>
    update({ view: view.name, search, zoom: "", cause: "", class: "", finding: "" }),
  );
}

function viewTabs() {
  const tabs = report.views.map((view) => {
    const total = figure(view.total, view.unit, view.estimated, view.lower_bound).replace(
      "at least ",
      "≥",
    );
    const tab = button("", () => showView(view), { "data-view": view.name, title: view.about });
    tab.classList.toggle("empty", !view.total);
    watch(["view"], () => tab.setAttribute("aria-pressed", String(view === currentView())));
    return fill(
      tab,
      el("small", {}, view.name),
      el("b", {}, view.total ? total : "none"),
      el("span", {}, view.about),
    );
  });
  for (const [key, step] of Object.entries({ "[": tabs.length - 1, "]": 1 })) {
    const index = () => report.views.indexOf(currentView());
    shortcut(key, () => showView(report.views[(index() + step) % tabs.length]));
  }
  return el("div", { id: "views", role: "group", "aria-label": "Views" }, ...tabs);
}

/** What the view weighs, and how far to trust it. */
function trust() {
  const line = el("p", { id: "trust" });
  watch(["view"], () => {
    const view = currentView();
    const whole = `${percent(view.complete_share)} complete stacks`;
    const marks = [
      view.estimated
        ? badge("estimated", "Scaled up from a sample of the events", "caution")
        : badge("exact", "Every event was counted", "good"),
      view.interval !== "" &&
        badge(`total ${view.interval}`, "It holds the truth 95 times in 100", "caution"),
      view.lower_bound && badge("lower bound", "Some calls were too dense to estimate", "caution"),
      badge(whole, "By weight", view.complete_share < 0.99 ? "caution" : "good"),
      view.lost > 0 &&
        badge(`${count(view.lost)} stacks lost`, "Their weight is still in the total", "bad"),
    ];
    const empty = el("em", {}, `Empty: ${view.empty_because}`);
    fill(line, el("span", {}, view.about), ...(view.total ? marks : [empty]));
  });
  return line;
}

/** Says that the view is narrowed to what one finding has counted. */
function evidenceNote() {
  const note = el("p", { id: "evidence" });
  watch(["view", "finding"], () => {
    const finding = selectedFinding();
    note.hidden = !finding?.part;
    if (!finding?.part) return;
    const { unit, estimated, samples } = currentView();
    const holds = columns[finding.part.holds];
    const shown = sum(Float64Array.from(columns[samples.weight], (weight, i) => weight * holds[i]));
    const rest =
      shown > 1.005 * finding.part.weight
        ? " The rest below followed the waits of other findings."
        : "";
    const text = `The evidence of ${findingTitle(finding)}: ${figure(finding.part.weight, unit, estimated)}.${rest} `;
    fill(
      note,
      text,
      button("Show the whole view", () => update({ finding: "" }), { class: "link" }),
    );
  });
  return note;
}

function siteTable() {
  const body = el("tbody");
  watch(FILTERS, () => {
    const { bySite, lowerBoundBySite, total } = selection();
    const view = currentView();
    // Under a filter, the callers of the whole capture could be the wrong ones.
    const callers = new Map(total === view.total ? view.callers : []);
    const figures = new Map(total === view.total && view.estimated ? view.figures : []);
    const rows = heaviest(bySite, SITES_SHOWN).map(([site, weight]) => {
      const name = report.sites[site];

      const find = () => update({ search: `"${name}"`, zoom: "" });
      const link = button(name, find, { class: "link code", title: name });
      link.append(callerTrail(callers.get(name) ?? []));
      return el(
        "tr",
        {},
        el("td", { class: "name" }, link),
        numberCell(
          figures.get(name) ??
            figure(weight, view.unit, view.estimated, lowerBoundBySite[site] > 0),
        ),
        el("td", {}, meter(weight / total)),
        numberCell(percent(weight / total)),
      );
    });
    fill(body, ...rows);
  });
  return el("div", {}, el("h3", {}, "Heaviest sites"), el("table", { id: "sites" }, body));
}

/**
 * A list to filter by, with each choice's weight.
 * @param {"thread" | "cause"} key @param {string} everything
 * @param {() => {value: string, text: string, weight: number}[]} choices
 */
function filterList(key, everything, choices) {
  const list = el("select", { id: key, "aria-label": `Filter by ${key}` });
  list.addEventListener("change", () => keepInPlace(list, () => update({ [key]: list.value })));
  watch(FILTERS, () => {
    const { unit, estimated } = currentView();
    const options = choices().map(({ value, text, weight }) =>
      el("option", { value }, `${text} · ${figure(weight, unit, estimated)}`),
    );
    if (state[key] && !options.some((option) => option.value === state[key])) {
      const text = key === "cause" ? report.causes[Number(state.cause)] : state.thread;
      options.push(el("option", { value: state[key] }, text));
    }
    fill(list, el("option", { value: "" }, everything), ...options);
    list.value = state[key];
    list.hidden = !options.length;
    list.classList.toggle("active", Boolean(state[key]));
  });
  return list;
}

/** Groups of threads with one name, then single threads. */
function threadChoices() {
  const threads = heaviest(selection().byThread, Infinity);
  /** @type {Map<string, number[]>} */
  const byName = new Map();
  for (const [index, weight] of threads) {
    const { name } = report.threads[index];
    (byName.get(name) ?? byName.set(name, []).get(name))?.push(weight);
  }
  const groups = [...byName]
    .filter(([, weights]) => weights.length > 1)
    .map(([name, weights]) => ({
      value: `name:${name}`,
      text: `${name} (${weights.length} threads)`,
      weight: weights.reduce((a, b) => a + b),
    }));
  const singles = threads.slice(0, OPTIONS_SHOWN).map(([index, weight]) => {
    const { name, tid } = report.threads[index];
    return { value: `tid:${tid}`, text: `${name} (tid ${tid})`, weight };
  });
  return [...groups, ...singles];
}

function causeChoices() {
  return heaviest(selection().byCause, OPTIONS_SHOWN)
    .map(([cause, weight]) => ({ value: String(cause), text: report.causes[cause], weight }))
    .filter(({ text }) => text);
}

export function explorer() {
  if (!report.views.length) return null;
  const flame = flameGraph({
    keys: FILTERS,
    weights: () => selection().byPath,
    colours: colourByKind,
    figures(node, total) {
      const view = currentView();
      const lowerBound = view.lower_bound && sumOver(node.paths, selection().lowerBoundByPath) > 0;
      const weight = figure(node.weight, view.unit, view.estimated, lowerBound);
      return `${weight} · ${percent(node.weight / total)}`;
    },
    controls: [
      filterList("thread", "All threads", threadChoices),
      filterList("cause", "All causes", causeChoices),
    ],
    legend: [
      ["program", "program"],
      ["library", "library"],
      ["kernel", "kernel"],
      ["unnamed", "no symbol"],
      ["incomplete", "incomplete"],
      ["faint", "too narrow"],
    ],
  });
  const overview = el("div", { class: "pair" }, timeChart(), siteTable());
  const card = el("div", { class: "card" }, viewTabs(), trust(), evidenceNote(), overview, flame);
  return section("stacks", "Stacks", "Each view is a weight on call stacks.", card);
}
