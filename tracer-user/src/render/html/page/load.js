// The busy threads over the time of day, stacked by class, with the episodes.

import { drawAxis, lengthNs, periodOfDay, roundUp } from "./clock.js";
import { columns } from "./data.js";
import { button, colourKey, el, fill, themed } from "./dom.js";
import { hatch, PLOT_TOP_PX, timeCanvas } from "./range.js";
import {
  byClass,
  heaviest,
  isInRange,
  load,
  LOAD_FILTERS,
  report,
  selectedLoad,
} from "./selection.js";
import { selectedRange, sliceCount, sliceNs, sum } from "./selection.js";
import { opening, state, update, watch } from "./state.js";

/** @type {Record<string, string>} */
const CLASS_TITLES = { cpu: "CPU", "run-queue": "waiting for a CPU", wait: "other waits" };

/** @param {number} kind */
function classKey(kind, after = "") {
  const name = report.classes[kind];
  return colourKey(`load-${name}`, `${CLASS_TITLES[name] ?? name}${after}`);
}

/** The mean number of threads that had work in each class. @param {number} slice */
function threadsIn(slice) {
  // The sliver that ends a recording may hold all of a late sample.
  const ns = Math.max(lengthNs([slice, slice]), Math.min(sliceNs / 2, report.duration_ns));
  return byClass(selectedLoad().slice, slice).map((weight) => weight / ns);
}

/** @param {import("./range.js").Plot} plot */
function drawLoad(plot) {
  const { pen, width, bottom, step } = plot;
  const slices = Array.from({ length: sliceCount }, (_, slice) => threadsIn(slice));
  const most = Math.max(0.01, ...slices.map(sum));
  // On a large machine the line of the CPUs would flatten the load.
  const hasCpuLine = report.cpus > 0 && report.cpus <= 8 * most;
  const peak = Math.max(most, hasCpuLine ? report.cpus : 0);
  const gap = roundUp(peak / 4);
  const top = gap * Math.ceil((1.02 * peak) / gap);
  const yOf = (/** @type {number} */ threads) =>
    bottom - Math.min(1, threads / top) * (bottom - PLOT_TOP_PX);
  const levels = Array.from({ length: Math.round(top / gap) + 1 }, (_, level) => level * gap);

  pen.fillStyle = themed("line");
  for (const threads of levels) pen.fillRect(0, yOf(threads), width, 1);
  hatch(plot, load?.unsampled ?? []);
  const colours = report.classes.map((name) =>
    themed(!state.class || state.class === name ? `load-${name}` : "same"),
  );
  slices.forEach((classes, slice) => {
    const [left, right] = [slice, slice + 1].map((edge) => Math.round(edge * step));
    let below = 0;
    classes.forEach((threads, kind) => {
      pen.fillStyle = colours[kind];
      pen.fillRect(
        left,
        yOf(below + threads),
        right - left - (step > 8 ? 1 : 0),
        yOf(below) - yOf(below + threads),
      );
      below += threads;
    });
  });

  const tag = (/** @type {string} */ text, /** @type {number} */ x, /** @type {number} */ y) => {
    pen.fillStyle = themed("card");
    pen.fillRect(x, y - 7, pen.measureText(text).width + 6, 14);
    pen.fillStyle = themed("ink");
    pen.fillText(text, x + 3, y);
  };
  for (const threads of levels.slice(1))
    tag(String(Number(threads.toPrecision(3))), 0, yOf(threads));
  const cpus = `${report.cpus} CPU${report.cpus === 1 ? "" : "s"}${hasCpuLine ? "" : " ↑"}`;
  pen.fillStyle = themed("ink");
  for (let x = 24; hasCpuLine && x < width; x += 9) pen.fillRect(x, yOf(report.cpus), 5, 1.5);
  if (report.cpus) tag(cpus, width - pen.measureText(cpus).width - 6, yOf(report.cpus));
  pen.fillStyle = themed("bad");
  for (const { from_ns, to_ns } of report.episodes) {
    pen.fillRect(
      (from_ns / sliceNs) * step,
      6,
      Math.max(3, ((to_ns - from_ns) / sliceNs) * step),
      5,
    );
  }
  drawAxis(pen, width, bottom, true);
}

/** @param {number} slice */
function describeLoad(slice) {
  const classes = threadsIn(slice);
  const during = report.episodes.filter(
    ({ from_ns, to_ns }) => to_ns > slice * sliceNs && from_ns < (slice + 1) * sliceNs,
  );
  return [
    el(
      "span",
      {},
      load?.unsampled.includes(slice) ? "not sampled" : `${sum(classes).toFixed(2)} busy threads`,
    ),
    ...heaviest(classes, 5).map(([kind, threads]) => classKey(kind, ` ${threads.toFixed(2)}`)),
    ...during.map(({ text }) => el("small", {}, text)),
    el("small", {}, periodOfDay([slice, slice])),
  ];
}

/** A button for each class that has any load, with its threads in the selected range. */
function classButtons() {
  const present = new Set(load ? columns[load.samples.class] : []);
  const buttons = [...present]
    .sort((a, b) => a - b)
    .map((kind) => {
      const name = report.classes[kind];
      const all = { class: "", zoom: "" };
      const only = { class: name, view: "load", zoom: "", cause: "", finding: "", search: "" };
      const choose = button("", () => update(state.class === name ? all : only), {
        "data-class": name,
      });
      watch(LOAD_FILTERS, () => {
        const [first, last] = selectedRange() ?? [0, sliceCount - 1];
        let ns = 0;
        for (let slice = first; slice <= last; slice++)
          ns += byClass(selectedLoad().slice, slice)[kind];
        fill(
          choose,
          classKey(kind),
          el("b", {}, ns && ns < 0.005 * lengthNs() ? "<0.01" : (ns / lengthNs()).toFixed(2)),
        );
        choose.setAttribute("aria-pressed", String(state.class === name));
      });
      return choose;
    });
  return el("div", { id: "classes", role: "group", "aria-label": "Classes" }, ...buttons);
}

/** Says what narrows the page, and undoes that. */
function narrowing() {
  const shown = el("output", { id: "narrowed" });
  const nothing = Object.fromEntries(LOAD_FILTERS.map((key) => [key, opening[key]]));
  const clear = button("Show all", () => update(nothing), { id: "show-all", class: "link" });
  watch(LOAD_FILTERS, () => {
    const range = selectedRange();
    const parts = [
      range && periodOfDay(range),
      state.class,
      state.thread.replace(":", " "),
      state.session && report.sessions[Number(state.session) - 1],
      state.statement && report.statements[Number(state.statement) - 1],
    ].filter(Boolean);
    shown.value =
      parts.join(" · ") || `Times are ${report.clock.zone}. Drag over a range, or choose a class`;
    clear.hidden = !parts.length;
  });
  return [shown, clear];
}

export function loadChart() {
  if (!load?.total) return null;
  const canvas = timeCanvas({
    id: "load-chart",
    label: "Busy threads over time",
    height: 150,
    keys: LOAD_FILTERS,
    draw: drawLoad,
    describe: describeLoad,
  });
  const title = el(
    "h3",
    {},
    "Busy threads",
    report.episodes.length > 0 && colourKey("bad", "episode"),
    ...narrowing(),
  );
  return el("div", { class: "card" }, title, canvas, classButtons());
}

/** Each episode selects its time. */
export function episodeList() {
  const items = report.episodes.map((episode) => {
    const slices = [episode.from_ns, episode.to_ns - 1].map((ns) =>
      Math.min(sliceCount - 1, Math.floor(ns / sliceNs)),
    );
    const item = button(episode.text, () => update({ range: slices.join("-") }), {
      class: "link episode",
    });
    watch(["range"], () => (item.hidden = !isInRange(episode)));
    return item;
  });
  return items;
}
