// The allocator's slow paths, and the sizes that the program asks for.

import { badge, el, histogram, section } from "./dom.js";
import { bytes, count, duration, figure, percent } from "./format.js";
import { report, viewNamed } from "./selection.js";
import { evidenceLink, onlyFor, stackList } from "./stacks.js";

/** @param {SlowPathData} path */
function slowPathCard(path) {
  const sampled = path.status === "sampled";
  const took = (/** @type {number} */ ns) => figure(ns, "ns", sampled);
  const figures = [
    figure(path.calls, "calls", sampled) + path.calls_range,
    `${took(path.total_ns)} in all`,
    path.max_ns > 0 && `longest ${sampled ? "at least " : ""}${duration(path.max_ns)}`,
    path.bytes > 0 && figure(path.bytes, "bytes", sampled),
  ];
  const triggers = path.triggers.map(([name, calls]) => `${name} (${count(calls)})`).join(", ");
  const share = (/** @type {number} */ part) => `~${percent(part)}`;
  return el(
    "div",
    { class: "card slow-path", id: `slow-path-${path.id}`, tabindex: "-1" },
    el(
      "header",
      {},
      el("code", {}, path.name),
      sampled
        ? badge(path.status, "Calls and time are estimates", "caution")
        : badge(path.status, "Every call was timed", "good"),
      el("span", {}, figures.filter(Boolean).join(" · ")),
      evidenceLink("Flame graph", "stacks", { view: "slow-path", cause: String(path.cause) }),
    ),
    triggers && el("p", { class: "quiet" }, `Set off by: ${triggers}`),
    path.note && el("p", { class: "quiet" }, path.note),
    el(
      "div",
      { class: "pair" },
      stackList("Paid by", path.payers, path.total_ns, took, "No stack was taken."),
      path.freed_by.length > 0 && stackList("Chunks freed by", path.freed_by, 1, share, ""),
    ),
  );
}

export function slowPathSection() {
  const ran = (/** @type {SlowPathData} */ path) => path.calls > 0 || path.total_ns > 0;
  if (!report.slow_paths.some(ran)) return null;
  const idle = report.slow_paths
    .filter((path) => !ran(path))
    .map(({ name, status, note }) => {
      const seen = { traced: "no calls", sampled: "no calls seen" }[status] ?? status;
      return el("li", {}, el("code", {}, name), ` ${seen}`, note && `: ${note}`);
    });
  const whole = section(
    "slow-paths",
    "Slow paths",
    "Where the allocator stalled, and who caused it.",
    ...report.slow_paths.filter(ran).map(slowPathCard),
    idle.length > 0 && el("ul", { class: "card quiet idle" }, ...idle),
  );
  return onlyFor("allocator", whole);
}

/** @param {number} bucket */
function bucketName(bucket) {
  return 2 ** (bucket % 10) + ["", "K", "M", "G", "T", "P", "E"][Math.floor(bucket / 10)];
}

export function sizeSection() {
  if (!report.sizes.length) return null;
  const estimated = viewNamed("alloc-calls")?.estimated ?? false;
  // The first histogram holds every site. The others share its axis, to be compared.
  const widest = report.sizes[0].classes.map(([bucket]) => bucket);
  const [first, last] = [Math.min(...widest), Math.max(...widest)];
  const cards = report.sizes.map(({ site, classes }) => {
    const byBucket = new Map(classes);
    const bars = Array.from({ length: last - first + 1 }, (_, i) => {
      const calls = byBucket.get(first + i) ?? 0;
      const title = `${figure(calls, "calls", estimated)} for up to ${bytes(2 ** (first + i))}`;
      const label = i % Math.ceil((last - first + 1) / 12) ? "" : bucketName(first + i);
      return { label, count: calls, title };
    });
    const calls = classes.reduce((sum, [, calls]) => sum + calls, 0);
    const name = el("code", { title: site }, site);
    const heading = el("header", {}, name, el("small", {}, figure(calls, "calls", estimated)));
    return el("div", { class: "card" }, heading, histogram(bars));
  });
  const about = "Calls by the bytes that they ask for, rounded up to a power of two.";
  return onlyFor(
    "allocator",
    section("sizes", "Allocation sizes", about, el("div", { class: "tiles" }, ...cards)),
  );
}
