// A canvas over the time of the recording, on which the pointer and the keys select a range.

import {
  blankCanvas,
  el,
  hideTooltip,
  keepInPlace,
  redrawOnChange,
  showTooltip,
  themed,
} from "./dom.js";
import { report, selectedRange, sliceCount, sliceNs } from "./selection.js";
import { endGesture, update, watch } from "./state.js";

export const PLOT_TOP_PX = 18;
const AXIS_PX = 20;

/**
 * @typedef {object} Plot
 * @property {CanvasRenderingContext2D} pen
 * @property {number} width
 * @property {number} bottom
 * @property {number} step The width of a slice.
 */

/**
 * @typedef {object} TimeCanvas
 * @property {string} id
 * @property {string} label
 * @property {number} height
 * @property {(keyof State)[]} keys What its picture depends on.
 * @property {(plot: Plot) => void} draw
 * @property {(slice: number) => HTMLElement[]} describe
 */

/** Marks the slices that were not sampled. @param {Plot} plot @param {number[]} slices */
export function hatch({ pen, bottom, step }, slices) {
  pen.save();
  pen.beginPath();
  for (const slice of slices) pen.rect(slice * step, PLOT_TOP_PX, step, bottom - PLOT_TOP_PX);
  pen.clip();
  pen.beginPath();
  for (let x = 0; x < step * sliceCount + bottom; x += 7) {
    pen.moveTo(x, 0);
    pen.lineTo(x - bottom, bottom);
  }
  pen.strokeStyle = themed("faint");
  pen.stroke();
  pen.restore();
}

/** Fades what lies outside a range. @param {Plot} plot @param {[number, number]} range */
function drawRange({ pen, width, bottom, step }, [first, last]) {
  const [left, right, height] = [
    first * step,
    Math.min(width, (last + 1) * step),
    bottom - PLOT_TOP_PX,
  ];
  pen.fillStyle = themed("card");
  pen.globalAlpha = 0.7;
  pen.fillRect(0, PLOT_TOP_PX, left, height);
  pen.fillRect(right, PLOT_TOP_PX, width - right, height);
  pen.globalAlpha = 1;
  pen.strokeStyle = themed("accent");
  pen.strokeRect(left + 0.5, PLOT_TOP_PX + 0.5, right - left - 1, height);
}

/** @param {TimeCanvas} chart */
export function timeCanvas({ id, label, height, keys, draw, describe }) {
  const canvas = el("canvas", {
    id,
    class: "over-time",
    tabindex: "0",
    role: "application",
    "aria-label": `${label}. Arrow keys select a slice, with Shift a range.`,
  });
  let [anchor, head, dragging] = [0, 0, false];
  const slices = Math.max(1, report.duration_ns) / sliceNs;
  const clamp = (/** @type {number} */ slice) => Math.max(0, Math.min(sliceCount - 1, slice));
  const sliceAt = (/** @type {MouseEvent} */ event) =>
    clamp(Math.floor((event.offsetX / canvas.clientWidth) * slices));
  /** @returns {[number, number]} */
  const held = () => [Math.min(anchor, head), Math.max(anchor, head)];

  function redraw() {
    const { pen, width } = blankCanvas(canvas, height);
    if (!width) return;
    const plot = { pen, width, bottom: height - AXIS_PX, step: width / slices };
    pen.font = `11px ${themed("sans")}`;
    draw(plot);
    const range = dragging ? held() : selectedRange();
    if (range) drawRange(plot, range);
  }
  watch([...keys, "range"], redraw);
  redrawOnChange(canvas, redraw);

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    anchor = head = sliceAt(event);
    dragging = true;
  });
  canvas.addEventListener("pointermove", (event) => {
    if (dragging) {
      head = sliceAt(event);
      redraw();
    }
    showTooltip(event.clientX, event.clientY, ...describe(sliceAt(event)));
  });
  canvas.addEventListener("pointerup", () => {
    if (!dragging) return;
    dragging = false;
    keepInPlace(canvas, () => update({ range: held().join("-") }));
  });
  canvas.addEventListener("pointercancel", () => (dragging = false));
  canvas.addEventListener("pointerleave", hideTooltip);
  canvas.addEventListener("blur", endGesture);
  canvas.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !event.altKey) {
      const range = selectedRange();
      if (range?.join() !== held().join()) [anchor, head] = range ?? [0, -move];
      head = clamp(head + move);
      if (!event.shiftKey) anchor = head;
      keepInPlace(canvas, () => update({ range: held().join("-") }, "range"));
    } else if (event.key === "Escape") keepInPlace(canvas, () => update({ range: "" }));
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
  return canvas;
}
