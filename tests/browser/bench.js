// Times a report in Chromium: `node bench.js REPORT.html`. Each figure is the median of five.

import { addressOf, launch, visit } from "./browser.js";

/** Changes of state. Each is timed from the plain `alloc-calls` view. */
const STEPS = {
  invert: "view=alloc-calls&invert=1",
  search: "view=alloc-calls&search=e",
  "select a range": "view=alloc-calls&range=0-4",
  "switch view": "view=alloc-bytes",
};

/** Runs in the page: the milliseconds until a new state is painted. @param {string} hash */
async function timeChange(hash) {
  const start = performance.now();
  location.hash = hash;
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  return performance.now() - start;
}

/** @param {string} name @param {() => Promise<number>} measure */
async function report(name, measure) {
  const times = [];
  while (times.length < 5) times.push(await measure());
  console.log(
    `${name.padEnd(16)}${times
      .sort((a, b) => a - b)[2]
      .toFixed(0)
      .padStart(6)} ms`,
  );
}

const browser = await launch();
await visit(browser, process.argv[2], async (page) => {
  await page.locator("#flame").waitFor();
  console.log(`statements: ${await page.locator("#statements table + button").allTextContents()}`);
  await report("load", async () => {
    await page.reload();
    await page.locator("#flame").waitFor();
    await page.waitForFunction(() => (document.getElementById("flame")?.clientHeight ?? 0) > 150);
    return page.evaluate(() => performance.now());
  });
  const fromPlain = async (/** @type {string} */ hash) => {
    await page.evaluate(timeChange, "view=alloc-calls");
    return page.evaluate(timeChange, hash);
  };
  for (const [name, hash] of Object.entries(STEPS)) await report(name, () => fromPlain(hash));

  await page.evaluate(timeChange, "view=alloc-calls");
  for (const key of ["f", ...Array(10).fill("ArrowDown"), "Enter"]) await page.keyboard.press(key);
  const zoomed = new URL(await addressOf(page)).hash;
  await report("zoom", () => fromPlain(zoomed));
});
await browser.close();
