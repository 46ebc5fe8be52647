// Diffs of two builds of `regress`: 1,000 rounds in which parse() allocates twice, or six times.
// tests/tests/browser.rs makes the files.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, pointAt, shows, visit } from "./browser.js";

const browser = await launch();
after(() => browser.close());

/** Whether the flame graph has any red, and any blue. @param {import("playwright-core").Page} page */
function colours(page) {
  return page.locator("#flame").evaluate((/** @type {HTMLCanvasElement} */ canvas) => {
    const rgba =
      canvas.getContext("2d")?.getImageData(0, 0, canvas.width, canvas.height).data ?? [];
    const found = { red: false, blue: false };
    for (let i = 0; i < rgba.length; i += 4) {
      // Letters have coloured edges, so only the light pixels count.
      if (rgba[i + 3] < 255 || Math.max(rgba[i], rgba[i + 2]) < 225) continue;
      found.red ||= rgba[i] > rgba[i + 2] + 60;
      found.blue ||= rgba[i + 2] > rgba[i] + 60;
    }
    return found;
  });
}

test("growth leads the table, and is red", () =>
  visit(browser, "grew.html", async (page) => {
    await shows(page, "#totals", "+4,000 calls (+40.0%)");
    const cells = await page.locator("#functions tbody td").allTextContents();
    assert.deepEqual(cells, ["parse", "2,000 calls", "6,000 calls", "+4,000 calls", "+200.0%", ""]);
    assert.deepEqual(await colours(page), { red: true, blue: false });
    await pointAt(page, 0.4, "parse");
    await shows(page, "#tooltip", "2,000 calls → 6,000 calls · +200.0%");
    await page.click("#functions tbody button");
    await page.selectOption("#width", "base");
    await shows(page, "#matched", "20.0%");
  }));

test("shrinkage is blue", () =>
  visit(browser, "shrank.html", async (page) => {
    await shows(page, "#functions", "−66.7%");
    assert.deepEqual(await colours(page), { red: false, blue: true });
  }));

test("no change has no colour", () =>
  visit(browser, "same.html", async (page) => {
    await shows(page, "#functions", "No function changed");
    assert.deepEqual(await colours(page), { red: false, blue: false });
    await page.getByRole("button", { name: "Show 3 functions" }).click();
    await shows(page, "#functions tbody", "plan5,000 calls5,000 callssame");
  }));

test("the SVG has the totals, the table and the colours", () =>
  visit(browser, "grew.svg", async (page) => {
    await shows(page, ".note", "10,000 calls → 14,000 calls, +40.0%");
    await shows(page, ":root > text", /\+200\.0% +parse/);
    const redness = async (/** @type {string} */ name) => {
      const box = page.locator("#boxes > svg", { hasText: `${name} (` });
      const fill = (await box.locator("rect").getAttribute("fill")) ?? "";
      return parseInt(fill.slice(1, 3), 16) - parseInt(fill.slice(5, 7), 16);
    };
    assert((await redness("parse")) > 60 && (await redness("plan")) < 20);
  }));
