// Lists of whole stacks, and links into the flame graph.

import { frameLabel, labels, pathFrames, pathStart, sourceOf } from "./data.js";
import { button, el, meter, reveal } from "./dom.js";
import { addressWith, afresh, state, update, watch } from "./state.js";

/** A stack's frames, innermost first as a debugger prints them, and where its site is among them.
 * @param {StackData} stack */
function framesOf({ path, site }) {
  const ids = [...pathFrames.subarray(pathStart[path], pathStart[path + 1])].reverse();
  const frames = ids.map((frame) => ({ ...labels[frameLabel[frame]], source: sourceOf(frame) }));
  return { frames, siteIndex: frames.findIndex(({ name }) => name === site) };
}

/** @param {string[]} callers Innermost first. */
export function callerTrail(callers) {
  return el("span", { class: "quiet" }, ...callers.map((name) => ` ← ${name}`));
}

/** @param {StackData} stack */
export function frameList(stack) {
  const { frames, siteIndex } = framesOf(stack);
  const items = frames.map(({ name, kind, source }, index) =>
    el(
      "li",
      { class: index === siteIndex ? "site" : kind },
      el("code", { title: name }, name),
      el("small", { title: source }, source.slice(source.lastIndexOf("/") + 1)),
    ),
  );
  // A long way through the kernel would push the site out of sight.
  const kernel = frames.findIndex(({ kind }) => kind !== "kernel");
  if (kernel > 3) {
    const folded = items.splice(0, kernel);
    const unfold = () => fold.replaceWith(...folded);
    const fold = el(
      "li",
      { class: "kernel" },
      button(`${kernel} kernel frames…`, unfold, { class: "link code" }),
    );
    items.unshift(fold);
  }
  return el("ol", { class: "frames" }, ...items);
}

const PIDS_SHOWN = 12;

/** @param {number[]} pids */
function pidList(pids) {
  const more = pids.length > PIDS_SHOWN ? ` and ${pids.length - PIDS_SHOWN} more` : "";
  const text = `${pids.length === 1 ? "pid" : "pids"} ${pids.slice(0, PIDS_SHOWN).join(", ")}${more}`;
  return pids.length > 0 && el("small", { class: "pids" }, text);
}

/**
 * @param {string} title @param {StackData[]} stacks @param {number} total
 * @param {(weight: number) => string} format @param {string} whyEmpty
 */
export function stackList(title, stacks, total, format, whyEmpty) {
  const items = stacks.map((stack, index) => {
    const { frames, siteIndex } = framesOf(stack);
    const callers = frames.slice(siteIndex + 1, siteIndex + 4).map(({ name }) => name);
    const name = el("code", { title: stack.site }, stack.site, callerTrail(callers));
    const figure = el("b", {}, format(stack.weight));
    const summary = el("summary", {}, name, meter(stack.weight / total), figure);
    return el(
      "details",
      index ? {} : { open: "" },
      summary,
      pidList(stack.pids ?? []),
      frameList(stack),
    );
  });
  const rest = stacks.reduce((left, { weight }) => left - weight, total);
  const note = items.length ? rest > total / 200 && `Not listed: ${format(rest)}` : whyEmpty;
  return el(
    "div",
    { class: "stack-list" },
    el("h3", {}, title),
    ...items,
    note && el("p", { class: "quiet" }, note),
  );
}

/** @param {string} text @param {string} target An element's id. @param {Partial<State>} change */
export function evidenceLink(text, target, change) {
  const link = el("a", { href: addressWith(afresh(change)) }, text);
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    update(afresh(change));
    reveal(target);
  });
  return link;
}

/** Hides a section while another class of the load is selected. @param {string} name @param {HTMLElement} part */
export function onlyFor(name, part) {
  watch(["class"], () => (part.hidden = !["", name].includes(state.class)));
  return part;
}
