// What the reports of incidents say, against their JSON. tests/tests/browser.rs makes the files.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { dragChart, isOnScreen, jsonOf, launch, shows, visit } from "./browser.js";

/** @import { Page } from "playwright-core" */
/** @typedef {{class: string, ns: number}} Part */

const BLOCKED = "postgres-idle-in-transaction";
const RELEASED = ["before", "after", "chain", "consolidation", "mariadb", "postgres"];
const browser = await launch();
after(() => browser.close());

/** @param {Page} page @param {string} name */
async function threadsOf(page, name) {
  return Number((await page.textContent(`[data-class=${name}] b`))?.replace("<0.01", "0"));
}

/** @param {Page} page @param {string} section */
function firstRow(page, section) {
  return page.locator(`${section} tbody tr`).first().locator("td").allTextContents();
}

for (const [name, cause] of [
  [BLOCKED, /idle in transaction/],
  ["redis-keys", /KEYS/],
  ["leak", /grow/],
]) {
  test(`the first screen of ${name} has its cause`, () =>
    visit(
      browser,
      `${name}.html`,
      async (page) => {
        await shows(page, ".findings article:first-child", cause);
        for (const part of [".verdict", "#load-chart", ".findings article"])
          await isOnScreen(page.locator(part));
        assert.equal(await page.evaluate(() => scrollY), 0);
      },
      [1280, 720],
    ));
}

for (const name of [BLOCKED, "redis-keys", "deadlock", "merged", ...RELEASED]) {
  test(`${name} has the verdict, the findings, the load and the views of its JSON`, () =>
    visit(browser, `${name}.html`, async (page) => {
      const json = jsonOf(name);
      await shows(page, ".verdict", json.verdict.text);
      const facts = await page.locator(".findings .facts").all();
      const lines = await Promise.all(facts.map((own) => own.locator("dd").allTextContents()));
      const texts = lines.map((own) => own.join(" "));
      assert.deepEqual(
        texts,
        json.findings.map((/** @type {{text: string}} */ found) => found.text.replaceAll("`", "")),
      );
      /** @type {Part[]} */
      const parts = json.load?.parts ?? [];
      for (const kind of new Set(parts.map((part) => part.class))) {
        const ns = parts.reduce((sum, part) => sum + (part.class === kind ? part.ns : 0), 0);
        assert(Math.abs((await threadsOf(page, kind)) - ns / json.duration_ns) < 0.011, kind);
      }
      assert.equal(await page.locator("[data-view]").count(), Object.keys(json.views).length);
      if (json.findings.length)
        await shows(page, "#views [aria-pressed=true]", json.findings[0].evidence.view);
      assert.equal(await page.locator("#locks").count(), json.locks.length ? 1 : 0);
      assert.equal(await page.locator("#statements").count(), json.statements.length ? 1 : 0);
      assert.equal(await page.locator(".deadlock").count(), json.deadlocks.length);
      await shows(page, "#focus", /^all: /);
    }));
}

for (const name of [BLOCKED, "merged"]) {
  test(`${name} has the statements, connections and blockers of its JSON`, () =>
    visit(browser, `${name}.html`, async (page) => {
      const { statements, sessions, blockers, duration_ns } = jsonOf(name);
      const [text, threads, share] = await firstRow(page, "#statements");
      assert.deepEqual(
        [text, threads],
        [statements[0].text, (statements[0].ns / duration_ns).toFixed(2)],
      );
      assert(Math.abs(parseFloat(share) - 100 * statements[0].share) <= 0.1);
      assert.equal(
        (await firstRow(page, "#sessions"))[1],
        (sessions[0].ns / duration_ns).toFixed(2),
      );
      await shows(
        page,
        "#blockers pre",
        new RegExp(`^pid ${blockers[0].pid} .*idle in transaction`),
      );
      await shows(page, "#blockers pre", blockers[0].statement);
      await page.click("#statements tbody button");
      await shows(page, "#narrowed", text);
      assert(Math.abs((await threadsOf(page, "lock")) - Number(threads)) < 0.011);
      await page.click("[data-class=run-queue]");
      assert(await page.isHidden("#blockers"));
    }));
}

test("an episode, a range and a class narrow what is below", () =>
  visit(browser, "postgres-brief-lock.html", async (page) => {
    const [whole, json] = [await threadsOf(page, "lock"), jsonOf("postgres-brief-lock")];
    const { from_ns, to_ns } = json.episodes[0];
    await page.click(".episode");
    const clock = new Date((json.started_unix_ns + from_ns) / 1e6).toISOString().slice(11, 13);
    await shows(page, "#narrowed", new RegExp(`^${clock}:.* UTC$`));
    assert((await threadsOf(page, "lock")) > (0.5 * whole * json.duration_ns) / (to_ns - from_ns));
    assert(await page.isVisible("[data-finding=lock-contention]"));

    await dragChart(page, 0, (0.5 * from_ns) / json.duration_ns, "#load-chart");
    assert((await threadsOf(page, "lock")) < whole / 4);
    assert(await page.isHidden(".episode"));

    await page.click("#show-all");
    await page.click("[data-class=cpu]");
    await shows(page, "#views [aria-pressed=true]", "load");
    assert.deepEqual((await firstRow(page, "#threads")).slice(4, 6), ["100%", "–"]);
    for (const part of ["#locks", "[data-finding=lock-contention]"])
      assert(await page.isHidden(part));
  }));

test("the chart has the colour of what holds the server back", () =>
  visit(browser, `${BLOCKED}.html`, async (page) => {
    await page.hover("#load-chart");
    await shows(page, "#tooltip", /^8.00 busy threadslock 8.00/);
    const [red, green] = await page
      .locator("#load-chart")
      .evaluate((/** @type {HTMLCanvasElement} */ canvas) => [
        ...(canvas.getContext("2d")?.getImageData(canvas.width * 0.52, 120, 1, 1).data ?? []),
      ]);
    assert(red > green + 100);
  }));

test("the verdict and the findings are copied as text", () =>
  visit(browser, `${BLOCKED}.html`, async (page) => {
    await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
    await page.click("#copy");
    await shows(page, "#copy", "Copied");
    const text = await page.evaluate(() => navigator.clipboard.readText());
    const { verdict, findings } = jsonOf(BLOCKED);
    for (const part of [verdict.text, findings[0].text, findings[0].advice])
      assert(text.replace("\n   Because ", "").includes(part), part);
  }));

test("memory has a part only where it moved", async () => {
  await visit(browser, "leak.html", async (page) => {
    await page.hover("#memory-chart", { position: { x: 1190, y: 50 } });
    const shown = /resident ([\d.]+) MiB/.exec((await page.textContent("#tooltip")) ?? "")?.[1];
    assert(
      Math.abs((Number(shown) * 2 ** 20) / jsonOf("leak").resident_bytes[1] - 1) < 0.05,
      shown,
    );
  });
  await visit(browser, "deadlock.html", async (page) => {
    await shows(page, ".verdict", "Stalled");
    assert.equal(await page.locator("#memory").count(), 0);
  });
});

test("the chart of clients has the requests in flight", async () => {
  await visit(browser, "peer-event-loop.html", async (page) => {
    await page.hover("#clients-chart", { position: { x: 600, y: 50 } });
    const shown = /in flight ([\d.]+)/.exec((await page.textContent("#tooltip")) ?? "")?.[1];
    const mean = jsonOf("peer-event-loop").clients[0].in_flight;
    assert(Math.abs(Number(shown) / mean - 1) < 0.15, `${shown} against ${mean}`);
  });
  await visit(browser, "deadlock.html", async (page) => {
    await shows(page, ".verdict", "Stalled");
    assert.equal(await page.locator("#clients").count(), 0);
  });
});

test("the root of a diff has the change of the totals", async () => {
  const [base, now] = ["before", "after"]
    .map(jsonOf)
    .map((json) => json.views["alloc-calls"].total / json.duration_ns);
  const change = `+${(100 * (now / base - 1)).toFixed(1)}%`;
  await visit(browser, "diff.html", (page) => shows(page, "#focus", change));
  await visit(browser, "diff.svg", async (page) => {
    assert((await page.locator("#boxes > svg title").first().textContent())?.includes(change));
  });
});

test("a slice without a window is not sampled, and never 0", () =>
  visit(browser, "demo.html#view=alloc-calls", async (page) => {
    const seen = new Set();
    for (let x = 5; x < 570; x += 12) {
      await page.hover("#chart", { position: { x, y: 50 } });
      seen.add(await page.textContent("#tooltip span"));
    }
    assert(seen.has("not sampled") && !seen.has("0 calls"), [...seen].join());
  }));

test("time counts from the start of the recording, whatever was cut", () =>
  visit(browser, "cut.html#range=0-0", (page) => shows(page, "#range", /^2 s to 2\./)));

test("like stacks are one row with their pids, and so is each cause of a holder's wait", () =>
  visit(browser, "postgres.html", async (page) => {
    await page.locator("#locks .opener", { hasText: "transactionid" }).click();
    const waiters = page.locator("#locks .stack-list:visible").first();
    const stacks = await waiters.locator(".frames").allTextContents();
    assert(stacks.length > 0 && new Set(stacks).size === stacks.length);
    assert.match((await waiters.locator(".pids").first().textContent()) ?? "", /^pids \d+, \d+/);
    const causes = await page.locator("#locks .details:visible ul b").allTextContents();
    assert(causes.length > 0 && new Set(causes).size === causes.length, causes.join());
  }));

for (const [name, id] of [
  ["heap-trim", "heap-trim"],
  ["postgres-gzip", "cpu-starvation"],
]) {
  test(`the evidence of ${id} has its figure`, () =>
    visit(browser, `${name}.html`, async (page) => {
      await page.click(`[data-finding=${id}] a`);
      const inNs = (/** @type {string | null} */ text) => {
        const [, number, unit] = /([\d.]+) (µs|ms|s)\b/.exec(text ?? "") ?? [];
        return Number(number) * ({ s: 1e9, ms: 1e6 }[unit] ?? 1e3);
      };
      const own = inNs(await page.textContent(`[data-finding=${id}] dd`));
      for (const part of ["#evidence", "#focus"]) {
        assert(Math.abs(inNs(await page.textContent(part)) / own - 1) < 0.06, part);
      }
    }));
}
