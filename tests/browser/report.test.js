// The report of `showcase phases`, recorded with --exact. tests/tests/browser.rs makes the files.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { addressOf, dragChart, goBack, launch, pointAt, shows, visit } from "./browser.js";

/** @import { Page } from "playwright-core" */

const MARKUP = "f</script><img src=x onerror=alert(1)>]]>&";
const ESCAPES = "?]0;owned??[2J";
const browser = await launch();
after(() => browser.close());

/** @param {string} name @param {(page: Page) => Promise<void>} use */
function onAllocations(name, use) {
  test(name, () =>
    visit(browser, "capture.html", async (page) => {
      await page.click("[data-view=alloc-calls]");
      await use(page);
    }),
  );
}

/** Keeps only the thread that makes 2,400 allocations. @param {Page} page */
async function selectReader(page) {
  const option = page.locator("#thread option", { hasText: "<img src=x>?[2J" });
  await page.selectOption("#thread", await option.getAttribute("value"));
}

onAllocations("every view has the total of the JSON report", async (page) => {
  const { views } = JSON.parse(readFileSync("capture.json", "utf8"));
  await shows(page, "#focus", `all: ${views["alloc-calls"].total.toLocaleString("en-US")} calls`);
  for (const [name, { total }] of Object.entries(views)) {
    await page.click(`[data-view=${name}]`);
    await shows(page, "#focus", total ? "100%" : "Nothing here");
    await shows(page, "#trust", total ? "complete stacks" : "Empty: ");
    const tab = await page.textContent(`[data-view=${name}] b`);
    if (total) await shows(page, "#focus", `all: ${tab?.replace("≥", "at least ")} ·`);
  }
});

onAllocations("a search counts each matching stack once", async (page) => {
  await selectReader(page);
  for (const [search, matched] of [
    ["ONERROR", "83.3% matched"],
    ["/owned|onerror|reader/", "100% matched"],
    ['"read"', "0% matched"],
    ["/(/", "Not a valid pattern"],
  ]) {
    await page.fill("#search", search);
    assert.equal(await page.textContent("#matched"), matched);
  }
});

onAllocations("a click zooms, and the address keeps the state", async (page) => {
  await selectReader(page);
  await page.click("#invert");
  await pointAt(page, 0.5, "reader");
  await shows(page, "#tooltip", /showcase\.c:\d+/);
  await page.mouse.down();
  await page.mouse.up();
  await shows(page, "#focus", "reader: 2,000 calls · 83.3%");
  await page.reload();
  await shows(page, "#focus", "reader: 2,000 calls · 83.3%");
  assert.equal(await page.getAttribute("#invert", "aria-pressed"), "true");
  await goBack(page);
  await shows(page, "#focus", "all: 2,400 calls");
});

onAllocations("dragging over the chart selects a range", async (page) => {
  await shows(page, "#sites", "early");
  await dragChart(page, 0.7, 1.05);
  await shows(page, "#range", / s to /);
  await shows(page, "#focus", "all: 3,000 calls");
  await shows(page, "#sites", /^late3,000 calls100%$/);
  await page.click("#clear-range");
  await shows(page, "#sites", "early");
});

onAllocations("a finding leads to its lock's waiters and holders, side by side", async (page) => {
  await page.click("[data-finding=lock-contention] a");
  const lists = page.locator("tbody:focus .stack-list");
  await shows(page, "tbody:focus [aria-expanded=true]", "cache_lock");
  assert.deepEqual(await lists.locator("details[open] .site code").allTextContents(), [
    "lookup",
    "evict",
  ]);
  const [left, right] = [await lists.nth(0).boundingBox(), await lists.nth(1).boundingBox()];
  assert(left && right && left.y === right.y && left.x + left.width <= right.x);

  await page.getByRole("button", { name: "cache_lock" }).click();
  assert.equal(await page.locator("#locks .stack-list:visible").count(), 0);
  await page.getByRole("button", { name: "cache_lock" }).click();
  await page.locator("#locks .stack-list:visible a").nth(1).click();
  await shows(page, "[aria-pressed=true]", "lock-holder");
  await shows(page, "#sites", /^evict.*100%$/);
});

onAllocations("a slow path shows who paid and who freed; sizes show by site", async (page) => {
  await shows(page, "#slow-paths .stack-list", /^Paid by.*rebuild/);
  await shows(page, "#slow-paths .stack-list", /^Chunks freed bydrop_cache/);
  const late = page.locator("#sizes .card", { hasText: "late" }).locator(".histogram");
  assert.equal(await late.getAttribute("aria-label"), "3,000 calls for up to 64 B");
});

onAllocations("hostile names stay text", async (page) => {
  await shows(page, "#sites", MARKUP);
  await shows(page, "#sites", ESCAPES);
  await shows(page, "#sizes", MARKUP);
  await selectReader(page);
  await page.locator("#sites button", { hasText: MARKUP }).click();
  await shows(page, "#matched", "83.3%");
  await page.evaluate(() => (location.hash += "&cause=<img src=x>&zoom=<img src=x>&range=9-1"));
  await shows(page, "#focus", "Nothing here");
  assert(!(await page.textContent("body"))?.includes("\x1b"));
});

onAllocations("the keyboard alone zooms, searches, selects and switches", async (page) => {
  const press = async (/** @type {string[]} */ ...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await press("i", "f", "ArrowDown", "ArrowDown", "Enter");
  await shows(page, "#focus", /^malloc: /);
  await press("Escape");
  await shows(page, "#focus", /^all: /);
  await press("]");
  await shows(page, "[aria-pressed=true]", "alloc-bytes");
  await page.focus("#chart");
  await press("ArrowRight", "Shift+ArrowRight");
  assert.match(await addressOf(page), /range=0-1/);
  await press("/", "i", "t");
  assert.match(await addressOf(page), /search=it/);
});

onAllocations("the theme follows the system until it is chosen", async (page) => {
  const flame = () =>
    page
      .locator("#flame")
      .evaluate((canvas) => /** @type {HTMLCanvasElement} */ (canvas).toDataURL());
  const light = await flame();
  await page.emulateMedia({ colorScheme: "dark" });
  await page.locator("html.dark").waitFor();
  assert.notEqual(await flame(), light);
  await page.click("#theme");
  await page.locator("html:not(.dark)").waitFor();
  assert.equal(await flame(), light);
});

test("the SVG is well-formed, zooms and searches", () =>
  visit(browser, "capture.svg", async (page) => {
    assert.equal(await page.locator("parsererror").count(), 0);
    await shows(page, "#boxes > svg", ESCAPES);
    const box = page.locator("#boxes > svg", { hasText: MARKUP });
    assert.match((await box.locator("title").textContent()) ?? "", /\(2,000 calls, \d+%\)$/);
    await box.locator("rect").click({ position: { x: 2, y: 8 } });
    assert.equal(await box.getAttribute("width"), "100%");
    await page.keyboard.press("Escape");
    assert.notEqual(await box.getAttribute("width"), "100%");
    page.once("dialog", (dialog) => dialog.accept("onerror"));
    await page.click("#search");
    await shows(page, ".match", MARKUP);
    assert.equal(await page.locator(".match").count(), 1);
  }));
