// Zoom and search for a flame graph that is opened in a browser.

{
  const NARROWEST_TEXT_PX = 28;
  /** Places are rounded to five decimals. */
  const SLACK_PERCENT = 0.0001;

  const number = (/** @type {Element} */ element, /** @type {string} */ name) =>
    parseFloat(element.getAttribute(name) ?? "");
  const boxes = [...document.querySelectorAll("#boxes > svg")].map((element) => ({
    element,
    text: /** @type {Element} */ (element.lastElementChild),
    left: number(element, "x"),
    top: number(element, "y"),
    width: number(element, "width"),
  }));
  const button = /** @type {Element} */ (document.getElementById("search"));

  /** @param {(typeof boxes)[0]} outer @param {(typeof boxes)[0]} inner */
  const spans = (outer, inner) =>
    outer.top <= inner.top &&
    outer.left <= inner.left + SLACK_PERCENT &&
    outer.left + outer.width >= inner.left + inner.width - SLACK_PERCENT;

  /** @param {(typeof boxes)[0]} focus */
  const zoom = (focus) => {
    const pxPerPercent = innerWidth / 100;
    for (const box of boxes) {
      const inside = spans(focus, box);
      const above = !inside && spans(box, focus);
      const left = inside ? (100 * (box.left - focus.left)) / focus.width : 0;
      const width = inside ? (100 * box.width) / focus.width : 100;
      box.element.setAttribute("display", inside || above ? "inline" : "none");
      box.element.setAttribute("x", `${left}%`);
      box.element.setAttribute("width", `${width}%`);
      box.element.classList.toggle("above", above);
      box.text.setAttribute(
        "display",
        width * pxPerPercent < NARROWEST_TEXT_PX ? "none" : "inline",
      );
    }
  };

  /** @param {string} wanted */
  const search = (wanted) => {
    let [matched, reached] = [0, 0];
    // A box comes before its children, and before the boxes to its right.
    for (const { element, text, left, width } of boxes) {
      const name = text.textContent?.toLowerCase() ?? "";
      const matches = wanted !== "" && name.includes(wanted.toLowerCase());
      element.classList.toggle("match", matches);
      if (!matches || left < reached - SLACK_PERCENT) continue;
      matched += width;
      reached = left + width;
    }
    button.textContent = wanted ? `${wanted}: ${matched.toFixed(1)}% of the width` : "Search";
  };
  const ask = () => search(prompt("Part of a function's name") ?? "");

  document.documentElement.setAttribute("width", "100%");
  search("");
  button.addEventListener("click", ask);
  for (const box of boxes) box.element.addEventListener("click", () => zoom(box));
  addEventListener("keydown", ({ key }) => {
    if (key === "/") ask();
    if (key === "Escape" && boxes.length) zoom(boxes[0]);
  });
}
