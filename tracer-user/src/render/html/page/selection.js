// The samples of the current view that pass the thread, cause and time filters.

import { columns, page, pathCount } from "./data.js";
import { state } from "./state.js";

export const report = /** @type {ReportData} */ (page);

/** @type {(keyof State)[]} */
export const FILTERS = ["view", "thread", "cause", "range"];

export const sliceNs = report.slice_ns || report.duration_ns || 1;
export const sliceCount = Math.max(1, Math.ceil(report.duration_ns / sliceNs));

/** @param {string} name */
export function viewNamed(name) {
  return report.views.find((view) => view.name === name);
}

export function currentView() {
  return viewNamed(state.view) ?? viewNamed(report.first_view) ?? report.views[0];
}

/** The first and last selected slice. @returns {[number, number] | null} */
export function selectedRange() {
  const [first, last] = (/^(\d+)-(\d+)$/.exec(state.range) ?? []).slice(1).map(Number);
  return first <= last && last < sliceCount ? [first, last] : null;
}

/** A thread filter is `name:NAME` or `tid:TID`. @param {ReportData["threads"][0]} thread */
function threadIsSelected({ name, tid }) {
  return ["", `name:${name}`, `tid:${tid}`].includes(state.thread);
}

/** @param {ViewData} view @param {string} onlyCause */
export function select(view, onlyCause) {
  const { samples } = view;
  const [path, site, thread, slice, cause, weight, lowerBound] = [
    samples.path,
    samples.site,
    samples.thread,
    samples.slice,
    samples.cause,
    samples.weight,
    samples.lower_bound,
  ].map((column) => columns[column]);
  const threads = report.threads.map(threadIsSelected);
  const [first, last] = selectedRange() ?? [0, Infinity];
  const wanted = onlyCause ? Number(onlyCause) : -1;
  const sums = {
    total: 0,
    byPath: new Float64Array(pathCount),
    lowerBoundByPath: new Float64Array(pathCount),
    bySite: new Float64Array(report.sites.length),
    lowerBoundBySite: new Float64Array(report.sites.length),
    // Each of these ignores its own filter, since it is what that filter chooses from.
    bySlice: new Float64Array(sliceCount),
    byThread: new Float64Array(threads.length),
    byCause: new Float64Array(report.causes.length),
  };
  for (let i = 0; i < weight.length; i++) {
    const at = Math.min(slice[i], sliceCount - 1);
    const inRange = at >= first && at <= last;
    const inThreads = threads[thread[i]];
    const inCause = wanted === -1 || wanted === cause[i];
    if (inThreads && inCause) sums.bySlice[at] += weight[i];
    if (inRange && inCause) sums.byThread[thread[i]] += weight[i];
    if (inRange && inThreads) sums.byCause[cause[i]] += weight[i];
    if (!(inRange && inThreads && inCause)) continue;
    sums.total += weight[i];
    sums.byPath[path[i]] += weight[i];
    sums.bySite[site[i]] += weight[i];
    sums.lowerBoundByPath[path[i]] += lowerBound[i];
    sums.lowerBoundBySite[site[i]] += lowerBound[i];
  }
  return sums;
}

/** @type {{key: string, sums: ReturnType<typeof select>} | undefined} */
let remembered;

export function selection() {
  const key = JSON.stringify(FILTERS.map((name) => state[name]));
  if (remembered?.key !== key) remembered = { key, sums: select(currentView(), state.cause) };
  return remembered.sums;
}
