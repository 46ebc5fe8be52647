// Opens files in Chromium, and fails whatever logs an error, asks the network or shows a dialog.

import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

/** @import { Browser, Page } from "playwright-core" */

export function launch() {
  const candidates = (process.env.PATH ?? "").split(delimiter).map((dir) => join(dir, "chromium"));
  const executablePath = process.env.CHROMIUM ?? candidates.find(existsSync);
  assert(executablePath, "Chromium is missing. Install it, or name it in $CHROMIUM");
  return chromium.launch({ executablePath });
}

/** @param {Browser} browser @param {string} file @param {(page: Page) => Promise<void>} use */
export async function visit(browser, file, use, [width, height] = [1280, 1400]) {
  // Debian's Firefox refuses to emulate these.
  const media = { colorScheme: null, reducedMotion: null, forcedColors: null, contrast: null };
  const isFirefox = browser.browserType().name() === "firefox";
  const page = await browser.newPage({ viewport: { width, height }, ...(isFirefox ? media : {}) });
  const [path, state = ""] = file.split("#");
  const address = pathToFileURL(resolve(path)).href;
  /** @type {string[]} */
  const faults = [];
  page.setDefaultTimeout(15_000);
  page.on("console", (message) => faults.push(`console: ${message.text()}`));
  page.on("pageerror", (error) => faults.push(`error: ${error.stack}`));
  page.on("request", (request) => {
    if (request.url().split("#")[0] !== address) faults.push(`request: ${request.url()}`);
  });
  page.on("dialog", (dialog) => {
    if (dialog.type() === "prompt") return;
    faults.push(`dialog: ${dialog.message()}`);
    dialog.dismiss();
  });
  try {
    await page.goto(state ? `${address}#${state}` : address);
    await use(page);
    assert.equal(await page.locator("img").count(), 0, "a name became markup");
  } finally {
    await page.close();
    // This goes before a failure of `use`, since it is the likely cause.
    assert.deepEqual(faults, []);
  }
}

/** @param {Page} page @param {string} selector @param {RegExp | string} expected */
export async function shows(page, selector, expected) {
  const found = page.locator(selector);
  await found
    .filter({ hasText: expected })
    .first()
    .waitFor()
    .catch(async () => {
      assert.fail(
        `${selector} lacks ${expected}: ${JSON.stringify(await found.allTextContents())}`,
      );
    });
}

/** The address as the page has it. `page.url()` is the driver's copy, which can be a key behind.
 * @param {Page} page */
export function addressOf(page) {
  return page.evaluate(() => location.href);
}

/** The back button. `page.goBack()` can take the late news of an earlier step for its own end.
 * @param {Page} page */
export function goBack(page) {
  return page.evaluate(
    () =>
      new Promise((arrived) => {
        addEventListener("popstate", () => arrived(null), { once: true });
        history.back();
      }),
  );
}

/** Moves the pointer down the flame graph at a share of its width, up to the box of a name.
 * @param {Page} page @param {number} across @param {string} name */
export async function pointAt(page, across, name) {
  await page.locator("#flame").scrollIntoViewIfNeeded();
  const box = await page.locator("#flame").boundingBox();
  assert(box);
  const seen = [];
  for (let y = 9; y < box.height; y += 19) {
    await page.mouse.move(box.x + across * box.width, box.y + y);
    seen.push(...(await page.locator("#tooltip:visible code").allTextContents()));
    if (seen.at(-1) === name) return;
  }
  assert.fail(`no ${name} among ${seen}`);
}

/** @param {Page} page @param {number} from @param {number} to Shares of the chart's width. */
export async function dragChart(page, from, to, chart = "#chart") {
  await page.locator(chart).scrollIntoViewIfNeeded();
  const box = await page.locator(chart).boundingBox();
  assert(box);
  await page.mouse.move(box.x + from * box.width, box.y + 50);
  await page.mouse.down();
  await page.mouse.move(box.x + to * box.width, box.y + 50, { steps: 3 });
  await page.mouse.up();
}

/** The JSON report of the same capture. @param {string} name */
export function jsonOf(name) {
  return JSON.parse(readFileSync(`${name}.json`, "utf8"));
}

/** Waits until all of an element is on the screen. @param {import("playwright-core").Locator} found */
export async function isOnScreen(found) {
  const check = (/** @type {Element} */ element) => {
    const { top, bottom, left, right, height } = element.getBoundingClientRect();
    return height > 0 && top >= 0 && left >= 0 && bottom <= innerHeight && right <= innerWidth;
  };
  const element = await found.first().elementHandle();
  assert(element);
  await found
    .page()
    .waitForFunction(check, element)
    .catch(async () => {
      assert.fail(`${found} is at ${JSON.stringify(await element.boundingBox())}`);
    });
}
