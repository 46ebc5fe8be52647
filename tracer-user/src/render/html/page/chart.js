// The current view over time.

import { drawAxis, period } from "./clock.js";
import { button, el, themed } from "./dom.js";
import { duration, figure } from "./format.js";
import { hatch, PLOT_TOP_PX, timeCanvas } from "./range.js";
import { currentView, FILTERS, selectedRange, selection, sliceNs } from "./selection.js";
import { update, watch } from "./state.js";

/** @param {import("./range.js").Plot} plot */
function drawChart(plot) {
  const { pen, width, bottom, step } = plot;
  const { bySlice } = selection();
  const view = currentView();
  const most = bySlice.reduce((a, b) => Math.max(a, b), 0);
  const plotPx = bottom - PLOT_TOP_PX;
  pen.fillStyle = themed("line");
  for (const part of [0, 0.5, 1]) pen.fillRect(0, PLOT_TOP_PX + part * plotPx, width, 1);
  hatch(plot, view.unsampled);
  pen.fillStyle = themed("accent");
  bySlice.forEach((weight, slice) => {
    const height = weight && Math.max(1, (weight / most) * plotPx);
    pen.fillRect(slice * step, bottom - height, step > 4 ? step - 1.5 : step, height);
  });
  pen.fillStyle = themed("muted");
  const peak = figure(most, view.unit, view.estimated, view.lower_bound);
  pen.fillText(
    `${peak} in ${duration(sliceNs)}${view.unsampled.length ? " · hatched: not sampled" : ""}`,
    0,
    8,
  );
  drawAxis(pen, width, bottom, false);
}

/** @param {number} slice */
function describeSlice(slice) {
  const view = currentView();
  const seen = selection().bySlice[slice];
  const none = view.unsampled.includes(slice) ? "not sampled" : "none seen";
  const weight =
    seen || !view.estimated ? figure(seen, view.unit, view.estimated, view.lower_bound) : none;
  return [el("span", {}, weight), el("small", {}, period([slice, slice]))];
}

export function timeChart() {
  const shown = el("output", { id: "range" });
  const clear = button("Clear", () => update({ range: "" }), { id: "clear-range", class: "link" });
  watch(["range"], () => {
    const range = selectedRange();
    shown.value = range ? period(range) : "Drag to select a range";
    clear.hidden = !range;
  });
  const canvas = timeCanvas({
    id: "chart",
    label: "This view over time",
    height: 138,
    keys: FILTERS,
    draw: drawChart,
    describe: describeSlice,
  });
  return el("div", {}, el("h3", {}, "Over time", shown, clear), canvas);
}
