// The verdict and the findings, in the page and as text to copy.

import { labels } from "./data.js";
import { button, el, reveal, section } from "./dom.js";
import { episodeList, loadChart } from "./load.js";
import { report, select, selectedRange, viewNamed } from "./selection.js";
import { evidenceLink } from "./stacks.js";
import { state, watch } from "./state.js";

const knownNames = new Set([...labels, ...report.locks].map(({ name }) => name));

/** Sets statements, functions and locks as code. A plain word could be either, and stays.
 * @param {string} sentence */
function withCode(sentence) {
  return sentence.split(/(`[^`]+`|[\w~]+(?:(?:::|\+|\.)[\w~]+)*)/).map((part) => {
    if (/^`.+`$/.test(part)) return el("code", {}, part.slice(1, -1));
    return /[_:+]/.test(part) && knownNames.has(part) ? el("code", {}, part) : part;
  });
}

/** @param {FindingData} finding */
export function findingTitle({ id }) {
  return id.replaceAll("-", " ").replace("cpu", "CPU");
}

function asText() {
  const facts = report.facts.map(([name, value]) => `${name}: ${value}`).join(", ");
  const findings = report.findings.map(({ headline, lines, advice }, index) => {
    const rows = [...lines, ["Do", advice]].map(([label, text]) => `   ${label.padEnd(9)}${text}`);
    return [`${index + 1}. ${headline}`, ...rows].join("\n");
  });
  const warnings = report.warnings.map((text) => `Warning: ${text}`);
  return [`${report.title} (${facts})`, report.verdict, ...findings, ...warnings].join("\n\n");
}

function copyButton() {
  const copy = button(
    "Copy as text",
    async () => {
      try {
        await navigator.clipboard.writeText(asText());
        copy.textContent = "Copied";
        setTimeout(() => (copy.textContent = "Copy as text"), 2000);
      } catch {
        // A page that is served without TLS, or in a preview, may not write to the clipboard.
        const text = el(
          "textarea",
          { readonly: "", rows: "6", "aria-label": "Text to copy" },
          asText(),
        );
        copy.parentElement?.after(text);
        copy.remove();
        text.select();
      }
    },
    { id: "copy", title: "The verdict and the findings, for a chat or a ticket" },
  );
  return copy;
}

export function verdictSection() {
  const verdict = el("p", { class: `verdict ${report.state}` }, ...withCode(report.verdict));
  const count = report.warnings.length;
  const warnings =
    count > 0 &&
    button(`${count} warning${count === 1 ? "" : "s"}`, () => reveal("warnings"), {
      class: "caution",
    });
  const line = el("div", { class: "headline" }, verdict, warnings, copyButton());
  return el("section", { id: "verdict", tabindex: "-1" }, line, loadChart());
}

/** Whether it is about the selected class, and has evidence in the selected range. @param {FindingData} finding */
function isSelected({ classes, part, state: own }) {
  if (state.class && !classes.includes(state.class)) return false;
  const view = viewNamed(own.view ?? "");
  const lock = report.locks.find(({ id }) => String(id) === own.lock);
  const range = selectedRange();
  if (!range || !view?.total || view.unsampled.length) return true;
  const waits = (lock && viewNamed("lock-wait")) ?? view;
  const { bySlice } = select(waits, "", part);
  return bySlice.subarray(range[0], range[1] + 1).some((weight) => weight > 0);
}

/** @param {[string, string][]} lines @param {string} kind */
function labelled(lines, kind) {
  const rows = lines.flatMap(([label, text]) => [
    el("dt", {}, label),
    el("dd", {}, ...withCode(text)),
  ]);
  return el("dl", { class: kind }, ...rows);
}

/** @param {FindingData} finding */
function findingRow(finding) {
  const link = evidenceLink("See the evidence", finding.target, finding.state);
  const share = finding.share && el("p", {}, `${finding.share} of the load`);
  return el(
    "article",
    { "data-finding": finding.id },
    el("div", {}, el("h3", {}, findingTitle(finding)), share, link),
    labelled(finding.lines, "facts"),
    labelled([["Do", finding.advice]], "quiet"),
  );
}

export function findingSection() {
  if (!report.findings.length) {
    const about =
      report.state === "unknown"
        ? "Nothing stands out, but a part of the time is not known."
        : "Nothing stands out in what was recorded.";
    return section("findings", "Findings", about, ...episodeList());
  }
  const rows = report.findings.map(findingRow);
  const note = el("p", { class: "quiet", id: "findings-note" });
  watch(["range", "class"], () => {
    report.findings.forEach((finding, index) => (rows[index].hidden = !isSelected(finding)));
    const outside = rows.filter((row) => row.hidden).length;
    note.hidden = !state.class && !selectedRange();
    note.textContent = `${outside} of ${rows.length} lie outside the selection. Their figures are of the whole recording.`;
  });
  const card = el("div", { class: "card findings" }, ...rows, note);
  return section(
    "findings",
    "Findings",
    "The cause first, each with a remedy.",
    card,
    ...episodeList(),
  );
}
