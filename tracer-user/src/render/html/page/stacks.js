// Lists of whole stacks, and links into the flame graph.

import { frameLabel, labels, pathFrames, pathStart, sourceOf } from "./data.js";
import { el, meter, reveal } from "./dom.js";
import { addressWith, afresh, update } from "./state.js";

/** Innermost frame first, as a debugger prints it. @param {number} path @param {string} site */
export function frameList(path, site) {
  const frames = [...pathFrames.subarray(pathStart[path], pathStart[path + 1])].reverse();
  const items = frames.map((frame) => {
    const { name, kind } = labels[frameLabel[frame]];
    const source = sourceOf(frame);
    return el(
      "li",
      { class: name === site ? "site" : kind },
      el("code", { title: name }, name),
      el("small", { title: source }, source.slice(source.lastIndexOf("/") + 1)),
    );
  });
  return el("ol", { class: "frames" }, ...items);
}

/**
 * @param {string} title @param {StackData[]} stacks @param {number} total
 * @param {(weight: number) => string} format @param {string} whyEmpty
 */
export function stackList(title, stacks, total, format, whyEmpty) {
  const items = stacks.map(({ path, site, weight }, index) => {
    const name = el("code", { title: site }, site);
    const summary = el("summary", {}, name, meter(weight / total), el("b", {}, format(weight)));
    return el("details", index ? {} : { open: "" }, summary, frameList(path, site));
  });
  const body = items.length ? items : [el("p", { class: "quiet" }, whyEmpty)];
  return el("div", { class: "stack-list" }, el("h3", {}, title), ...body);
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
