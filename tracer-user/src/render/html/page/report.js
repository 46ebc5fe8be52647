// The report of one capture: findings first, then their evidence.

import { sizeSection, slowPathSection } from "./allocator.js";
import { labels } from "./data.js";
import { el, section } from "./dom.js";
import { explorer } from "./explorer.js";
import { lockSection } from "./locks.js";
import { blockerSection, statementSection } from "./requests.js";
import { report } from "./selection.js";
import { showPage } from "./shell.js";
import { evidenceLink } from "./stacks.js";

const knownNames = new Set([...labels, ...report.locks].map(({ name }) => name));

/** Sets the names of functions and locks as code. A plain word could be either, and stays.
 * @param {string} sentence */
function withCode(sentence) {
  return sentence
    .split(/([\w~]+(?:(?:::|\+|\.)[\w~]+)*)/)
    .map((part) => (/[_:+]/.test(part) && knownNames.has(part) ? el("code", {}, part) : part));
}

/** @param {FindingData} finding */
function findingRow({ id, text, advice, target, state }) {
  const link = evidenceLink("See the evidence", target, state);
  return el(
    "article",
    { "data-finding": id },
    el("div", {}, el("h3", {}, id.replaceAll("-", " ").replace("cpu", "CPU")), link),
    el("p", {}, ...withCode(text)),
    el("p", { class: "quiet" }, ...withCode(advice)),
  );
}

function findingSection() {
  const verdict = el("p", { class: "verdict" }, ...withCode(report.verdict));
  const episodes = report.episodes.map((text) => el("p", { class: "episode" }, ...withCode(text)));
  if (!report.findings.length) {
    const text = report.is_known
      ? "Nothing stands out in what was recorded."
      : "Nothing stands out, but a part of the time is not known.";
    return section("findings", "Findings", "", verdict, el("p", { class: "card quiet" }, text));
  }
  const card = el("div", { class: "card findings" }, ...report.findings.map(findingRow));
  const about = "The cause first, each with a remedy.";
  return section("findings", "Findings", about, verdict, card, ...episodes);
}

showPage(
  [
    findingSection(),
    blockerSection(),
    statementSection(),
    explorer(),
    lockSection(),
    slowPathSection(),
    sizeSection(),
  ],
  [["[ ]", "views"]],
);
