// Figures as people read them.

/** @param {number} value @param {number} step @param {string[]} suffixes */
function scaled(value, step, suffixes) {
  let index = 0;
  for (; value >= 999.5 && index < suffixes.length - 1; index++) value /= step;
  const whole = value >= 99.95 || (index === 0 && Number.isInteger(value));
  return value.toFixed(whole ? 0 : value >= 9.995 ? 1 : 2) + suffixes[index];
}

/** @param {number} value */
export function count(value) {
  if (value < 1000) return scaled(value, 1000, ["", "k"]);
  if (value < 1e6) return Math.round(value).toLocaleString("en-US");
  return scaled(value / 1e6, 1000, ["M", "G", "T"]);
}

/** @param {number} ns */
export function duration(ns) {
  return scaled(ns, 1000, [" ns", " µs", " ms", " s"]);
}

/** @param {number} value */
export function bytes(value) {
  return scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
}

/** @param {number} value @param {Unit} unit */
function amount(value, unit) {
  if (unit === "ns") return duration(value);
  if (unit === "bytes") return bytes(value);
  return `${count(value)} ${value === 1 ? unit.slice(0, -1) : unit}`;
}

/** Never rounds a part to all or to nothing. @param {number} share */
export function percent(share) {
  if (!share) return "0%";
  if (share < 0.0005) return "<0.1%";
  return share === 1
    ? "100%"
    : `${(share < 1 ? Math.min(99.9, 100 * share) : 100 * share).toFixed(1)}%`;
}

/** An amount, marked if it is not exact. Then it keeps three digits, since more would be made up.
 * @param {number} value @param {Unit} unit @param {boolean} estimated */
export function figure(value, unit, estimated, lowerBound = false) {
  if (!value || !(estimated || lowerBound)) return amount(value, unit);
  const step = 10 ** (Math.floor(Math.log10(value)) - 2);
  const rounded =
    step < 1 || unit === "ns" || unit === "bytes"
      ? value
      : (lowerBound ? Math.floor : Math.round)(value / step) * step;
  return (lowerBound ? "at least " : "~") + amount(rounded, unit);
}
