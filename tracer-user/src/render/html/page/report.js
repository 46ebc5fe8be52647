// The report of one capture: findings first, then their evidence.

import { sizeSection, slowPathSection } from "./allocator.js";
import { el, section } from "./dom.js";
import { explorer } from "./explorer.js";
import { lockSection } from "./locks.js";
import { report } from "./selection.js";
import { showPage } from "./shell.js";
import { evidenceLink } from "./stacks.js";

/** @param {FindingData} finding */
function findingCard({ id, text, advice, target, state }) {
  const link = evidenceLink("See the evidence", target, state);
  return el(
    "article",
    { class: "card finding", "data-finding": id },
    el("h3", {}, id.replaceAll("-", " "), link),
    el("p", {}, text),
    el("p", { class: "quiet" }, advice),
  );
}

function findingSection() {
  const none = el("p", { class: "card quiet" }, "Nothing stands out in what was recorded.");
  const cards = el("div", { class: "findings" }, ...report.findings.map(findingCard));
  return section("findings", "Findings", "", report.findings.length ? cards : none);
}

showPage(
  [findingSection(), explorer(), lockSection(), slowPathSection(), sizeSection()],
  [["[ ]", "views"]],
);
