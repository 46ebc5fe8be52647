// How the report marks what is not exact, and a deadlock. tests/tests/browser.rs makes the files.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, pointAt, shows, visit } from "./browser.js";

const browser = await launch();
after(() => browser.close());

test("what was counted before the probes failed is a lower bound wherever it shows", () =>
  visit(browser, "unarmed.html", async (page) => {
    await page.click("[data-view=alloc-calls]");
    await shows(page, "#views [aria-pressed=true]", "≥");
    await shows(page, "#trust", /estimated.*lower bound/);
    await shows(page, "#sites tr", /^hot_loop.*at least /);
    await pointAt(page, 0.5, "hot_loop");
    await shows(page, "#tooltip", "at least ");
  }));

test("a deadlock shows both threads with their stacks", () =>
  visit(browser, "deadlock.html", async (page) => {
    await page.click("[data-finding=deadlock] a");
    await shows(page, "#locks:focus .deadlock", /waits for .*, which .* holds/);
    assert.equal(await page.locator(".deadlock .frames .site").count(), 2);
  }));
