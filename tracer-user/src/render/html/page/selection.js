// The samples of the current view that pass the filters.

import { columns, page, pathCount } from "./data.js";
import { opening, state } from "./state.js";

export const report = /** @type {ReportData} */ (page);

/** @type {(keyof State)[]} */
export const LOAD_FILTERS = ["thread", "class", "statement", "session", "range"];
/** @type {(keyof State)[]} */
export const FILTERS = ["view", "cause", "finding", ...LOAD_FILTERS];

export const sliceNs = report.slice_ns || report.duration_ns || 1;
export const sliceCount = Math.max(1, Math.ceil(report.duration_ns / sliceNs));

/** @param {string} name */
export function viewNamed(name) {
  return report.views.find((view) => view.name === name);
}

export function currentView() {
  return viewNamed(state.view) ?? viewNamed(opening.view) ?? report.views[0];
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

/** Whether any of a span of time is selected. @param {Span} span */
export function isInRange({ from_ns, to_ns }) {
  const [first, last] = selectedRange() ?? [0, Infinity];
  return to_ns > first * sliceNs && from_ns < (last + 1) * sliceNs;
}

/** The finding to whose evidence the current view is narrowed. */
export function selectedFinding() {
  const finding = state.finding ? report.findings[Number(state.finding)] : undefined;
  return finding?.state.view === currentView().name ? finding : undefined;
}

/** A bit for each filter that a sample fails. */
const [BY_RANGE, BY_THREAD, BY_CAUSE, BY_CLASS, BY_STATEMENT, BY_SESSION] = [1, 2, 4, 8, 16, 32];

/**
 * Calls `visit` with every sample, and the filters that it fails.
 * @param {ViewData} view @param {string} onlyCause
 * @param {(sample: number, slice: number, failed: number) => void} visit
 */
function eachSample({ samples }, onlyCause, visit) {
  const [thread, slice, cause, kind, statement, session] = [
    samples.thread,
    samples.slice,
    samples.cause,
    samples.class,
    samples.statement,
    samples.session,
  ].map((column) => columns[column]);
  const threads = report.threads.map(threadIsSelected);
  const [first, last] = selectedRange() ?? [0, Infinity];
  const [wantedCause, wantedStatement, wantedSession] = [
    onlyCause,
    state.statement,
    state.session,
  ].map((value) => (value ? Number(value) : -1));
  const wantedClass = kind.length ? report.classes.indexOf(state.class) : -1;
  for (let i = 0; i < slice.length; i++) {
    const at = Math.min(slice[i], sliceCount - 1);
    let failed = at >= first && at <= last ? 0 : BY_RANGE;
    if (!threads[thread[i]]) failed |= BY_THREAD;
    if (wantedCause !== -1 && wantedCause !== cause[i]) failed |= BY_CAUSE;
    if (wantedClass !== -1 && wantedClass !== kind[i]) failed |= BY_CLASS;
    if (wantedStatement !== -1 && wantedStatement !== statement[i]) failed |= BY_STATEMENT;
    if (wantedSession !== -1 && wantedSession !== session[i]) failed |= BY_SESSION;
    visit(i, at, failed);
  }
}

/** @param {ViewData} view @param {string} onlyCause @param {FindingData["part"]} part */
export function select(view, onlyCause, part = null) {
  const { samples } = view;
  const [path, site, thread, cause, weight, lowerBound] = [
    samples.path,
    samples.site,
    samples.thread,
    samples.cause,
    samples.weight,
    samples.lower_bound,
  ].map((column) => columns[column]);
  const holds = part && columns[part.holds];
  const sums = {
    total: 0,
    byPath: new Float64Array(pathCount),
    lowerBoundByPath: new Float64Array(pathCount),
    bySite: new Float64Array(report.sites.length),
    lowerBoundBySite: new Float64Array(report.sites.length),
    // Each of these ignores its own filter, since it is what that filter chooses from.
    bySlice: new Float64Array(sliceCount),
    byThread: new Float64Array(report.threads.length),
    byCause: new Float64Array(report.causes.length),
  };
  eachSample(view, onlyCause, (i, slice, failed) => {
    if (holds && !holds[i]) return;
    if (!(failed & ~BY_RANGE)) sums.bySlice[slice] += weight[i];
    if (!(failed & ~BY_THREAD)) sums.byThread[thread[i]] += weight[i];
    if (!(failed & ~BY_CAUSE)) sums.byCause[cause[i]] += weight[i];
    if (failed) return;
    sums.total += weight[i];
    sums.byPath[path[i]] += weight[i];
    sums.bySite[site[i]] += weight[i];
    sums.lowerBoundByPath[path[i]] += lowerBound[i];
    sums.lowerBoundBySite[site[i]] += lowerBound[i];
  });
  return sums;
}

/** Computes a value again only when one of `keys` has changed.
 * @template T @param {(keyof State)[]} keys @param {() => T} compute */
function remembered(keys, compute) {
  /** @type {{key: string, value: T} | undefined} */
  let last;
  return () => {
    const key = JSON.stringify(keys.map((name) => state[name]));
    if (last?.key !== key) last = { key, value: compute() };
    return last.value;
  };
}

export const selection = remembered(FILTERS, () =>
  select(currentView(), state.cause, selectedFinding()?.part),
);

export const load = viewNamed("load");

/** The load in tables that have a cell for each class in each row. None heeds its own filter. */
export const selectedLoad = remembered(LOAD_FILTERS, () => {
  const width = report.classes.length;
  const table = (/** @type {number} */ rows) => new Float64Array(rows * width);
  const sums = {
    slice: table(sliceCount),
    statement: table(report.statements.length + 1),
    session: table(report.sessions.length + 1),
    thread: table(report.threads.length),
  };
  if (!load) return sums;
  const { samples } = load;
  const [thread, kind, statement, session, weight] = [
    samples.thread,
    samples.class,
    samples.statement,
    samples.session,
    samples.weight,
  ].map((column) => columns[column]);
  eachSample(load, "", (i, slice, failed) => {
    if (!(failed & ~(BY_RANGE | BY_CLASS))) sums.slice[slice * width + kind[i]] += weight[i];
    if (!(failed & ~BY_STATEMENT)) sums.statement[statement[i] * width + kind[i]] += weight[i];
    if (!(failed & ~BY_SESSION)) sums.session[session[i] * width + kind[i]] += weight[i];
    if (!(failed & ~BY_THREAD)) sums.thread[thread[i] * width + kind[i]] += weight[i];
  });
  return sums;
});

/** One row of such a table. @param {Float64Array} table @param {number} row */
export function byClass(table, row) {
  return table.subarray(row * report.classes.length, (row + 1) * report.classes.length);
}

/** @param {Float64Array} weights */
export function sum(weights) {
  return weights.reduce((a, b) => a + b, 0);
}

/** The heaviest of some weights, as `[index, weight]`.
 * @param {Float64Array} weights @param {number} most */
export function heaviest(weights, most) {
  const entries = [...weights.entries()].filter(([, weight]) => weight > 0);
  return entries.sort((a, b) => b[1] - a[1]).slice(0, most);
}
