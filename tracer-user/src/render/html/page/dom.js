// Builds elements. Names reach the page only as text nodes and attribute values, never as markup.

/** @typedef {Node | string | null | false | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

/**
 * @template {Element} Parent
 * @param {Parent} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
  return parent;
}

/** @param {string} label @param {() => void} action @param {Record<string, string>} attributes */
export function button(label, action, attributes = {}) {
  const element = el("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", action);
  return element;
}

/** @param {string} text @param {string} explanation */
export function badge(text, explanation, tone = "") {
  return el("span", { class: `badge ${tone}`, title: explanation }, text);
}

/** A horizontal bar. @param {number} share */
export function meter(share, tone = "") {
  const bar = el("i");
  bar.style.width = `${Math.min(100, 100 * share)}%`;
  return el("span", { class: `meter ${tone}` }, bar);
}

/** @param {{label: string, count: number, title: string}[]} bars */
export function histogram(bars) {
  const most = Math.max(...bars.map((bar) => bar.count));
  const columns = bars.map(({ label, count, title }) => {
    const bar = el("i");
    bar.style.height = count ? `max(2px, ${(100 * count) / most}%)` : "0";
    return el("div", { title }, el("span", {}, bar), el("small", {}, label));
  });
  const summary = bars.flatMap((bar) => (bar.count ? [bar.title] : [])).join("; ");
  return el("div", { class: "histogram", role: "img", "aria-label": summary }, ...columns);
}

/** A heading that starts with `#` is that of a column of numbers. @param {string[]} headings */
export function tableHead(headings) {
  const cells = headings.map((text) =>
    text.startsWith("#") ? el("th", { class: "number" }, text.slice(1)) : el("th", {}, text),
  );
  return el("thead", {}, el("tr", {}, ...cells));
}

/** @param {Child[]} children */
export function numberCell(...children) {
  return el("td", { class: "number" }, ...children);
}

/** @param {string} id @param {string} title @param {string} about @param {Child[]} children */
export function section(id, title, about, ...children) {
  const heading = el("header", {}, el("h2", {}, title), el("p", {}, about));
  return el("section", { id, tabindex: "-1" }, heading, ...children);
}

/** Brings a part of the page into view and gives it the keyboard. @param {string} id */
export function reveal(id) {
  const target = document.getElementById(id);
  target?.focus({ preventScroll: true });
  target?.scrollIntoView();
}

/** Keeps an element where it is on the screen, while what is above it changes its height.
 * @param {Element} element @param {() => void} change */
export function keepInPlace(element, change) {
  const before = element.getBoundingClientRect().top;
  change();
  scrollBy(0, element.getBoundingClientRect().top - before);
}

/** A colour of the theme, and what it means. @param {string} colour @param {Child[]} children */
export function colourKey(colour, ...children) {
  const swatch = el("i");
  swatch.style.background = `var(--${colour})`;
  return el("span", { class: "key" }, swatch, ...children);
}

/** The current value of a custom property of the style sheet. @param {string} name */
export function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/**
 * Clears a canvas and sizes it for the screen's density.
 * @param {HTMLCanvasElement} canvas @param {number} height
 */
export function blankCanvas(canvas, height) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  const density = Math.min(devicePixelRatio, 2);
  canvas.width = Math.round(width * density);
  canvas.height = Math.round(height * density);
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(density, density);
  pen.textBaseline = "middle";
  return { pen, width };
}

/** Calls `draw` when the element's width or the theme changes.
 * @param {Element} element @param {() => void} draw */
export function redrawOnChange(element, draw) {
  let width = 0;
  new ResizeObserver(() => {
    if (width === element.clientWidth) return;
    width = element.clientWidth;
    requestAnimationFrame(draw);
  }).observe(element);
  new MutationObserver(draw).observe(document.documentElement, { attributeFilter: ["class"] });
}

const tooltip = el("div", { id: "tooltip", role: "status", hidden: "" });

/** @param {number} x @param {number} y @param {Child[]} children */
export function showTooltip(x, y, ...children) {
  if (!tooltip.isConnected) document.body.append(tooltip);
  fill(tooltip, ...children).hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const left = Math.max(8, Math.min(x + 14, innerWidth - width - 24));
  const top = y + height + 28 > innerHeight ? y - height - 14 : y + 18;
  tooltip.style.transform = `translate(${left}px, ${top}px)`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}
