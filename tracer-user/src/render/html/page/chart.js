// The current view over time. Dragging across it selects a range.

import {
  blankCanvas,
  button,
  el,
  hideTooltip,
  redrawOnChange,
  showTooltip,
  themed,
} from "./dom.js";
import { figure } from "./format.js";
import { currentView, FILTERS, report, selectedRange, selection } from "./selection.js";
import { sliceCount, sliceNs } from "./selection.js";
import { update, watch } from "./state.js";

const CHART_PX = 138;
const PLOT_TOP_PX = 18;
const PLOT_BOTTOM_PX = CHART_PX - 20;

/** @param {number} ns */
function seconds(ns) {
  return `${Number((Math.min(ns, report.duration_ns) / 1e9).toFixed(3))} s`;
}

/** @param {[number, number]} range */
function period([first, last]) {
  return `${seconds(first * sliceNs)} to ${seconds((last + 1) * sliceNs)}`;
}

/** A round distance between marks on the time axis. @param {number} leastNs */
function tickNs(leastNs) {
  const power = 10 ** Math.floor(Math.log10(leastNs));
  return power * ([1, 2, 5].find((step) => step * power >= leastNs) ?? 10);
}

/** @param {HTMLCanvasElement} canvas @param {[number, number] | null} range */
function drawChart(canvas, range) {
  const { pen, width } = blankCanvas(canvas, CHART_PX);
  if (!width) return;
  const { bySlice } = selection();
  const view = currentView();
  const most = bySlice.reduce((a, b) => Math.max(a, b), 0);
  const step = width / sliceCount;
  const plotPx = PLOT_BOTTOM_PX - PLOT_TOP_PX;
  const [first, last] = range ?? [0, sliceCount];
  if (range) {
    pen.fillStyle = themed("accent-soft");
    pen.fillRect(first * step, PLOT_TOP_PX, (last + 1 - first) * step, plotPx);
  }
  pen.fillStyle = themed("line");
  for (const part of [0, 0.5, 1]) pen.fillRect(0, PLOT_TOP_PX + part * plotPx, width, 1);
  const [inside, outside] = [themed("accent"), themed("faint")];
  bySlice.forEach((weight, slice) => {
    const height = weight && Math.max(1, (weight / most) * plotPx);
    pen.fillStyle = slice >= first && slice <= last ? inside : outside;
    pen.globalAlpha = view.unsampled.includes(slice) ? 0.35 : 1;
    pen.fillRect(slice * step, PLOT_BOTTOM_PX - height, step > 4 ? step - 1.5 : step, height);
  });

  pen.globalAlpha = 1;
  pen.font = `11px ${themed("sans")}`;
  pen.fillStyle = themed("muted");
  const peak = figure(most, view.unit, view.estimated, view.lower_bound);
  pen.fillText(`${peak} in ${seconds(sliceNs)}`, 0, 8);
  const nsPerPx = sliceNs / step;
  const tick = tickNs(70 * nsPerPx);
  for (let ns = 0; ns <= report.duration_ns && ns / nsPerPx < width - 30; ns += tick) {
    pen.fillText(seconds(ns), ns / nsPerPx, CHART_PX - 8);
  }
}

export function timeChart() {
  const canvas = el("canvas", {
    id: "chart",
    tabindex: "0",
    role: "application",
    "aria-label": "Chart over time. Arrow keys select a slice, with Shift a range.",
  });
  const shown = el("output", { id: "range" });
  const clear = button("Clear", () => update({ range: "" }), { id: "clear-range", class: "link" });
  let [anchor, head, dragging] = [0, 0, false];

  const clamp = (/** @type {number} */ slice) => Math.max(0, Math.min(sliceCount - 1, slice));
  const sliceAt = (/** @type {MouseEvent} */ event) =>
    clamp(Math.floor((event.offsetX / canvas.clientWidth) * sliceCount));
  /** @returns {[number, number]} */
  const held = () => [Math.min(anchor, head), Math.max(anchor, head)];

  function draw() {
    const range = dragging ? held() : selectedRange();
    drawChart(canvas, range);
    shown.value = range ? period(range) : "Drag to select a range";
    clear.hidden = !range;
  }
  watch(FILTERS, draw);
  redrawOnChange(canvas, draw);

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    anchor = head = sliceAt(event);
    dragging = true;
  });
  canvas.addEventListener("pointermove", (event) => {
    const slice = sliceAt(event);
    if (dragging) {
      head = slice;
      draw();
    }
    const view = currentView();
    const weight = view.unsampled.includes(slice)
      ? "not sampled"
      : figure(selection().bySlice[slice], view.unit, view.estimated, view.lower_bound);
    showTooltip(
      event.clientX,
      event.clientY,
      el("span", {}, weight),
      el("small", {}, period([slice, slice])),
    );
  });
  canvas.addEventListener("pointerup", () => {
    if (!dragging) return;
    dragging = false;
    update({ range: held().join("-") });
  });
  canvas.addEventListener("pointercancel", () => (dragging = false));
  canvas.addEventListener("pointerleave", hideTooltip);
  canvas.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !event.altKey) {
      const range = selectedRange();
      if (range?.join() !== held().join()) [anchor, head] = range ?? [0, -move];
      head = clamp(head + move);
      if (!event.shiftKey) anchor = head;
      update({ range: held().join("-") }, "replaceState");
    } else if (event.key === "Escape") update({ range: "" });
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
  return el("div", {}, el("h3", {}, "Over time", shown, clear), canvas);
}
