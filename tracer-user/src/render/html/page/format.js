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

/** Rounds the number that a figure begins with.
 * @param {string} text @param {(value: number) => number} round */
function withTwoDigits(text, round) {
  return text.replace(/^[\d,.]+/, (number) => {
    const value = Number(number.replaceAll(",", ""));
    const had = number.split(".")[1]?.length ?? 0;
    const decimals = value ? Math.min(had, 1 - Math.floor(Math.log10(value))) : 0;
    const rounded = round(Math.round(value * 10 ** had) / 10 ** (had - decimals)) / 10 ** decimals;
    return decimals > 0 ? rounded.toFixed(decimals) : Math.round(rounded).toLocaleString("en-US");
  });
}

/** An amount, marked if it is not exact. Then it keeps two digits, since more would be made up.
 * @param {number} value @param {Unit} unit @param {boolean} estimated */
export function figure(value, unit, estimated, lowerBound = false) {
  const text = amount(value, unit);
  if (!value || !(estimated || lowerBound)) return text;
  return lowerBound
    ? `at least ${withTwoDigits(text, Math.floor)}`
    : `~${withTwoDigits(text, Math.round)}`;
}
