// Amounts over the time of day: the requests in flight, and the memory of all processes.

import { drawAxis, periodOfDay } from "./clock.js";
import { colourKey, el, section, themed } from "./dom.js";
import { bytes } from "./format.js";
import { PLOT_TOP_PX, timeCanvas } from "./range.js";
import { report, sliceNs } from "./selection.js";

/** @type {Record<string, string>} */
const LINE_COLOURS = {
  resident: "load-memory",
  heap: "load-allocator",
  swapped: "load-disk",
  "in flight": "load-lock",
  "owed by peers": "load-network",
  "not yet read": "load-run-queue",
};

export const memorySection = () => linesSection("Memory", report.memory, bytes);

export const clientsSection = () =>
  linesSection("Clients", report.clients, (count) => `${Number(count.toPrecision(3))}`);

/**
 * @param {string} title
 * @param {typeof report.memory} data
 * @param {(amount: number) => string} spell
 */
function linesSection(title, data, spell) {
  if (!data) return null;
  const { summary, lines } = data;
  const id = title.toLowerCase();
  const most = Math.max(1, ...lines.flatMap(([, sizes]) => sizes));
  const canvas = timeCanvas({
    id: `${id}-chart`,
    label: `${title} over time`,
    height: 130,
    keys: [],
    draw({ pen, width, bottom }) {
      pen.fillStyle = themed("line");
      for (const y of [PLOT_TOP_PX, bottom]) pen.fillRect(0, y, width, 1);
      pen.lineWidth = 2;
      for (const [name, sizes] of lines) {
        pen.beginPath();
        sizes.forEach((size, point) =>
          pen.lineTo(
            (point / (sizes.length - 1)) * width,
            bottom - (size / most) * (bottom - PLOT_TOP_PX),
          ),
        );
        pen.strokeStyle = themed(LINE_COLOURS[name]);
        pen.stroke();
      }
      pen.fillStyle = themed("muted");
      pen.fillText(spell(most), 0, 8);
      drawAxis(pen, width, bottom, true);
    },
    describe(slice) {
      const part = Math.min(1, ((slice + 1) * sliceNs) / report.duration_ns);
      const keys = lines.map(([name, sizes]) =>
        colourKey(
          LINE_COLOURS[name],
          `${name} ${spell(sizes[Math.round(part * (sizes.length - 1))])}`,
        ),
      );
      return [...keys, el("small", {}, periodOfDay([slice, slice]))];
    },
  });
  const legend = el("h3", {}, ...lines.map(([name]) => colourKey(LINE_COLOURS[name], name)));
  return section(id, title, summary, el("div", { class: "card" }, legend, canvas));
}
