// The report in Debian's Firefox, which Playwright cannot drive. tests/tests/browser.rs makes the file.

import assert from "node:assert/strict";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { launch } from "puppeteer-core";
import { jsonOf } from "./browser.js";

const NAME = "postgres-idle-in-transaction";

test("it loads and zooms", async (context) => {
  const executablePath = process.env.FIREFOX ?? "/usr/bin/firefox-esr";
  const browser = await launch({ browser: "firefox", executablePath });
  context.after(() => browser.close());
  const page = await browser.newPage();
  /** @type {unknown[]} */
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  const textOf = (/** @type {string} */ selector) =>
    page.$eval(selector, (found) => found.textContent ?? "");

  await page.goto(pathToFileURL(`${NAME}.html`).href);
  await page.waitForFunction(() => (document.getElementById("flame")?.clientHeight ?? 0) > 200);
  assert((await textOf(".verdict")).includes(jsonOf(NAME).verdict.text));
  assert.match(await textOf("#focus"), /^all: /);
  await page.$eval("#flame", (flame) => flame.scrollIntoView());
  await page.click("#flame", { offset: { x: 100, y: 47 } });
  assert.match(await textOf("#focus"), /^_start: /);
  assert.deepEqual(errors, []);
});
