// How the report answers keys, clicks, the back button and a narrow screen.
// tests/tests/browser.rs makes the files.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { addressOf, goBack, isOnScreen, launch, pointAt, shows, visit } from "./browser.js";

const browser = await launch();
after(() => browser.close());

test("Back undoes a search or a range by keys, and no more", () =>
  visit(browser, "demo.html", async (page) => {
    await page.click("[data-view=cpu]");
    const before = await addressOf(page);
    await page.keyboard.press("/");
    await page.keyboard.type("malloc");
    await goBack(page);
    assert.equal(await addressOf(page), before);
    await page.focus("#load-chart");
    for (const key of ["ArrowRight", "ArrowRight", "Shift+ArrowRight"])
      await page.keyboard.press(key);
    assert.match(await addressOf(page), /range=1-2/);
    await goBack(page);
    assert.equal(await addressOf(page), before);
  }));

test("a shared address scrolls to what it is about", async () => {
  let lock = "";
  await visit(
    browser,
    "postgres.html#view=cpu",
    async (page) => {
      await isOnScreen(page.locator("#stacks h2"));
      await page.locator("#locks .opener").nth(2).click();
      lock = /lock=\d+/.exec(await addressOf(page))?.[0] ?? "";
    },
    [1280, 500],
  );
  await visit(
    browser,
    `postgres.html#${lock}`,
    (page) => isOnScreen(page.locator("[aria-expanded=true]")),
    [1280, 500],
  );
});

test("a second lock stays where it was clicked", () =>
  visit(
    browser,
    "postgres.html",
    async (page) => {
      const [first, second] = [0, 1].map((place) => page.locator("#locks .opener").nth(place));
      await first.click();
      await second.evaluate((row) => scrollBy(0, row.getBoundingClientRect().top - 100));
      const before = await second.boundingBox();
      await second.click();
      assert(before && Math.abs(((await second.boundingBox())?.y ?? 0) - before.y) < 2);
    },
    [1280, 500],
  ));

test("a narrow screen has each name with its figure", async () => {
  for (const [file, row, cells] of [
    ["postgres.html", "#locks .opens", [0, 5]],
    ["diff.html", "#functions tbody tr", [0, 3, 4]],
  ]) {
    await visit(
      browser,
      String(file),
      async (page) => {
        const first = page.locator(String(row)).first();
        await first.evaluate((element) => scrollBy(0, element.getBoundingClientRect().top - 200));
        for (const cell of cells) await isOnScreen(first.locator("td").nth(Number(cell)));
        assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
      },
      [390, 800],
    );
  }
});

test("a search that is begun while the page settles keeps the keyboard", () =>
  visit(browser, "after.html#view=alloc-calls", async (page) => {
    await page.clock.install({ time: 0 });
    await page.clock.pauseAt(60_000);
    await page.reload();
    await page.locator("#search").waitFor();
    await page.keyboard.press("/");
    await page.keyboard.type("ma");
    await page.clock.runFor(200);
    await page.keyboard.type("in");
    assert.equal(await page.inputValue("#search"), "main");
  }));

test("Enter leaves the search, a trailing space is nothing, and a double click zooms once", () =>
  visit(browser, "after.html#view=alloc-calls", async (page) => {
    await shows(page, "#focus", /^all: /);
    await page.keyboard.press("/");
    await page.keyboard.type("main ");
    await page.keyboard.press("Enter");
    await page.keyboard.press("f");
    assert.equal(await page.inputValue("#search"), "main ");
    assert.equal(await page.textContent("#matched"), "100% matched");
    assert.equal(await page.locator("#flame:focus").count(), 1);

    await page.click("#invert");
    await pointAt(page, 0.5, "malloc");
    const steps = await page.evaluate(() => history.length);
    const box = await page.locator("#flame").boundingBox();
    assert(box);
    await page.mouse.dblclick(box.x + box.width / 2, box.y + 47);
    assert.equal(await page.evaluate(() => history.length), steps + 1);
  }));
