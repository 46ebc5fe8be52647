// Times within the recording, in seconds and as times of day, and the axes that show them.

import { themed } from "./dom.js";
import { report, selectedRange, sliceNs } from "./selection.js";

const CLOCK_TICKS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600];

/** Counted from the start of the recording, whatever a filter has cut. @param {number} ns */
export function seconds(ns) {
  return `${Number(((report.clock.skipped_ns + ns) / 1e9).toFixed(3))} s`;
}

/** @param {number} ns */
export function timeOfDay(ns, decimals = 0) {
  const clock = new Date(Math.round((report.clock.start_ns + ns) / 1e6)).toISOString();
  return clock.slice(11, decimals ? 20 + decimals : 19);
}

/** @param {[number, number]} range @returns {[number, number]} */
function endsNs([first, last]) {
  return [first * sliceNs, Math.min((last + 1) * sliceNs, report.duration_ns)];
}

/** @param {[number, number] | null} range */
export function lengthNs(range = selectedRange()) {
  const [from, to] = range ? endsNs(range) : [0, report.duration_ns];
  return Math.max(1, to - from);
}

/** @param {[number, number]} range */
export function period(range) {
  return endsNs(range).map(seconds).join(" to ");
}

/** @param {[number, number]} range */
export function periodOfDay(range) {
  return `${endsNs(range)
    .map((ns) => timeOfDay(ns, 1))
    .join(" to ")} ${report.clock.zone}`;
}

/** The least of 1, 2, 5, 10, 20 and so on that reaches a value. @param {number} least */
export function roundUp(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((step) => step * power >= least) ?? 10);
}

/** @param {CanvasRenderingContext2D} pen @param {number} width @param {number} y @param {boolean} ofDay */
export function drawAxis(pen, width, y, ofDay) {
  const nsPerPx = Math.max(1, report.duration_ns) / width;
  const leastNs = 90 * nsPerPx;
  const clockTick = ofDay && leastNs > 5e8 && CLOCK_TICKS_S.find((s) => s * 1e9 >= leastNs);
  const tick = clockTick ? clockTick * 1e9 : roundUp(leastNs);
  const origin = ofDay ? report.clock.start_ns : report.clock.skipped_ns;
  const decimals = Math.min(3, Math.max(0, 9 - Math.floor(Math.log10(tick))));
  pen.font = `11px ${themed("sans")}`;
  pen.fillStyle = themed("muted");
  for (
    let ns = ofDay ? (tick - (origin % tick)) % tick : 0;
    ns / nsPerPx < width - 60;
    ns += tick
  ) {
    pen.fillRect(ns / nsPerPx, y, 1, 5);
    pen.fillText(ofDay ? timeOfDay(ns, decimals) : seconds(ns), ns / nsPerPx + 3, y + 11);
  }
}
