// The page in Chromium. The tests share one scene, and run in order.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { after, afterEach, test } from "node:test";
import { chromium } from "playwright-core";
import { listen } from "./model.js";
import { HOSTILE, startScene, TASKS } from "./scene.js";

const SIZES = { laptop: { width: 1280, height: 800 }, phone: { width: 390, height: 780 } };

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
after(() => browser.close());
const scene = await startScene();
after(() => scene.close());
const context = await browser.newContext({ viewport: SIZES.laptop, locale: "en-GB" });
context.setDefaultTimeout(15_000);
const page = await context.newPage();
const { origin } = new URL(scene.link);

/** @type {string[]} */
const complaints = [];
page.on("pageerror", (error) => complaints.push(error.message));
page.on("console", (message) => /status of 40[149]/.test(message.text()) || complaints.push(message.text()));
page.on("request", (request) => request.url().startsWith(origin) || complaints.push(request.url()));
afterEach(() => assert.deepEqual(complaints.splice(0), []));

/** @param {string | RegExp} text */
const see = (text, within = "main") => page.locator(within).getByText(text).first().waitFor();
/** @param {string} name */
const button = (name) => page.getByRole("button", { name, exact: true });
/** @param {string} name */
const follow = (name) => page.getByRole("link", { name }).first().click();
/** @param {string} path */
const visit = (path) => page.goto(`${origin}/#/${path}`);

/** @param {string} task */
async function open(task) {
  await visit("sessions");
  await follow(task);
  await page.getByRole("heading", { name: task }).waitFor();
}

/** @param {string} text */
async function tell(text, agent = "ada") {
  await visit(`agents/${agent}`);
  await page.getByLabel(`Message to ${agent}`).fill(text);
  await page.keyboard.press("Enter");
}

/** Presses Tab until the keyboard is on it, and then Enter.
 * @param {import("playwright-core").Locator} control */
async function reach(control) {
  for (let presses = 0; !(await control.evaluate((element) => element === document.activeElement)); presses++) {
    assert.ok(presses < 60, "the keyboard does not reach it");
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press("Enter");
}

test("the link signs in, leaves the address bar, and sets no cookie; a wrong one asks", async () => {
  await page.goto(`${origin}/?token=wrong`);
  await page.getByLabel("Link or token").fill("also wrong");
  await button("Sign in").click();
  await see("That is not the token.");
  await page.getByLabel("Link or token").fill(scene.link);
  await button("Sign in").click();
  await see(TASKS.fix);
  await button("Sign out").click();
  await page.reload();
  await see("Link or token");

  await page.goto(scene.link);
  await see(TASKS.fix);
  assert.equal(page.url(), `${origin}/`);
  await page.reload();
  await see(TASKS.fix);
  assert.deepEqual(await context.cookies(), []);
});

test("an agent answers in the box, once, and the conversation is kept", async () => {
  await tell("What is on today?");
  await see("The dentist is at");
  await page.reload();
  await see("What is on today?");
  assert.equal(await page.getByText("The dentist is at").count(), 1);

  // This answer finds nobody there, so it is both in the history and first among the posts.
  await visit("races");
  const messages = `${origin}/api/agents/scout/messages${new URL(scene.link).search}`;
  await fetch(messages, { method: "POST", body: JSON.stringify({ text: "Good morning" }) });
  while (!(await (await fetch(messages)).text()).includes("Noted.")) await page.waitForTimeout(50);
  await tell("/status", "scout");
  await see("class private");
  assert.equal(await page.getByText("Noted.").count(), 1);
});

test("every view fits a laptop and a phone, in both themes", async () => {
  scene.start("run", TASKS.slow);
  await tell("File the report");
  await visit("");
  await button("Allow once").waitFor();
  await open(TASKS.fix);
  const session = new URL(page.url()).hash.slice(2);
  const views = {
    overview: ["", "Waiting for your approval"],
    sessions: ["sessions", TASKS.race],
    steps: [session, "both checks pass"],
    changes: [`${session}/changes`, "1 file changed"],
    network: [`${session}/network`, "allowed"],
    receipt: [`${session}/receipt`, "changed prices.sh"],
    races: ["races", "won"],
    spending: ["spending", "By agent"],
    agent: ["agents/ada", "The dentist"],
  };
  const backgrounds = new Set();
  for (const [name, [path = "", text = ""]] of Object.entries(views)) {
    await visit(path);
    await see(text);
    if (name === "races")
      await button("Compare changes")
        .click()
        .then(() => see("$1 - $2"));
    for (const [size, viewport] of Object.entries(SIZES)) {
      await page.setViewportSize(viewport);
      const overflows = await page
        .locator("html, main")
        .evaluateAll((all) => all.some((one) => one.scrollWidth > one.clientWidth));
      assert.ok(!overflows, `${name} is too wide for a ${size}`);
      for (const colorScheme of /** @type {const} */ (["dark", "light"])) {
        await page.emulateMedia({ colorScheme });
        backgrounds.add(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
        if (process.env.SCREENSHOTS)
          await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}-${size}-${colorScheme}.png`) });
      }
    }
    await page.setViewportSize(SIZES.laptop);
  }
  assert.equal(backgrounds.size, 2);
});

test("a chosen theme wins over the system's, and is kept", async () => {
  await button("Theme: auto").click();
  await button("Theme: light").click();
  await page.reload();
  await button("Theme: dark").waitFor();
  assert.equal(await page.evaluate(() => getComputedStyle(document.body).colorScheme), "dark");
});

test("an approval is given with the keyboard alone, and the request goes on", async () => {
  await visit("agents/ada");
  await button("Deny").waitFor();
  await visit("");
  await see(`POST ${scene.site}/v2/reports`);
  assert.match(await page.title(), /^\(1\) /);
  await reach(button("Allow once"));
  await button("Allow once").waitFor({ state: "detached" });
  await reach(page.getByRole("navigation", { name: "Agents" }).getByRole("link", { name: "ada" }));
  await see("The report is filed.");
});

test("a running session is followed as it happens", async () => {
  await open(TASKS.slow);
  await see("no result yet");
  await scene.steading("allow", `GET ${scene.site}/ready`);
  await see("The upgrade is finished.");
  await see("done", ".masthead");
  assert.equal(await page.getByText("no result yet").count(), 0);
  await follow("Network");
  await button("Denied").click();
  await see("steading allow");
  await page.locator('[data-state="allowed"]').first().waitFor({ state: "detached" });
});

test("a subagent's steps hang under its call, and a replay goes step by step", async () => {
  await open(TASKS.fix);
  const helper = page.locator(".step", { hasText: "Find every caller" });
  await helper.locator(".timeline .step", { hasText: "grep -n discounted" }).waitFor();
  assert.doesNotMatch(await helper.innerText(), /rounded down/);

  await button("First step").click();
  await helper.waitFor({ state: "detached" });
  await button("Replay").click();
  await see(TASKS.fix, ".timeline");
  await button("Pause").click();
  await button("Latest step").click();
  await see("Done", ".timeline");
  await button("Previous step").click();
  await page.locator(".timeline").getByText("Done").waitFor({ state: "detached" });
  await see("1 file changed", ".current");
  await button("Next step").click();
  await see("Done", ".timeline");
});

test("a session of 10,000 events loads only its end, and any part on demand", async () => {
  scene.log.exec(`
    INSERT INTO sessions (id, folder, project, title, started, outcome, work) VALUES ('long', '/p', '/p', 'Long', 0, 'done', 'unchanged');
    WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 10000)
    INSERT INTO events SELECT (SELECT number FROM sessions WHERE id = 'long'), n, 0, json_object('type', 'message', 'text', 'number ' || n || '.') FROM counted`);
  await visit("sessions/long");
  await see("number 10000.");
  assert.equal(await page.locator(".timeline > li").count(), 100);
  const fetched = await page.evaluate(() => performance.getEntriesByType("resource").map(({ name }) => name));
  assert.equal(fetched.filter((url) => url.includes("long/events")).length, 1);
  await button("Show earlier steps").click();
  await see("number 9801.");
  await page.getByRole("slider").fill("5000");
  await see("number 5000.", ".current");
  assert.equal(await page.locator(".timeline > li").count(), 100);
});

test("a race's attempts stand side by side, and the chart reads out each day", async () => {
  await visit("races");
  await see("local/careful", ".attempt.won");
  const tops = await page.locator(".attempt").evaluateAll((all) => all.map((one) => one.getBoundingClientRect().top));
  assert.deepEqual(tops, Array(3).fill(tops[0]));

  await visit("spending");
  await button("Week").click();
  await see("7 days");
  await page.locator(".plot").press("ArrowLeft");
  const yesterday = `agent % ${Temporal.Now.plainDateISO().subtract({ days: 1 })}`;
  const spent = scene.log.prepare("SELECT sum(cost) AS cost FROM accounts WHERE name LIKE ?").get(yesterday);
  await see(`: $${Number(spent?.cost).toFixed(2)}`, ".readout");
});

test("a diff is applied, and taken back", async () => {
  const isFixed = () => readFileSync(join(scene.project, "prices.sh"), "utf8").includes("$1 * (100 - $2) / 100");
  await open(TASKS.fix);
  await follow("Changes");
  await see("$1 * (100 - $2) / 100", "ins");
  await reach(button("Apply"));
  await see("Applied session");
  assert.ok(isFixed());
  await button("Undo").click();
  await button("Apply").waitFor();
  assert.ok(!isFixed());
});

test("whatever an agent wrote is shown as text", async () => {
  /** @param {string} text */
  async function isInert(text) {
    await see(text);
    assert.equal(await page.locator('main :is(img, script, a[href^="javascript"])').count(), 0);
  }
  await scene.steading("run", TASKS.hostile);
  // The proxy would refuse such an address, but a server's error can say anything.
  const [request, completion] = [
    { method: "GET", url: HOSTILE, host: HOSTILE, kind: "write", decision: "allowed", reason: HOSTILE },
    { sent_bytes: 0, received_bytes: 0, milliseconds: 0, error: HOSTILE },
  ].map((part) => JSON.stringify(part));
  scene.log
    .prepare("INSERT INTO requests SELECT NULL, max(number), 0, ?, ? FROM sessions")
    .run(`${request}`, `${completion}`);
  await visit("");
  await isInert(TASKS.hostile);
  await open(TASKS.hostile);
  await isInert("[link](javascript:alert(1))");
  assert.equal(await page.locator(".output", { hasText: "the-very-end" }).count(), 0);
  await button("Show the rest").click();
  await see("the-very-end", ".output");
  await follow("Changes");
  await see("<img src=x>é.html", "summary");
  await isInert(`${HOSTILE}\\u{202e}`);
  await follow("Network");
  await isInert(`GET ${HOSTILE}`);
  await follow("Receipt");
  await isInert("added <img src=x>é.html");
  await tell("Repeat this");
  await isInert(HOSTILE);
  const parse = () => page.evaluate(() => document.body.insertAdjacentHTML("beforeend", "<i></i>"));
  await assert.rejects(parse, /TrustedHTML/);
  complaints.splice(0, Infinity, ...complaints.filter((text) => !text.includes("TrustedHTML")));
});

test("it works behind a reverse proxy, under any path", async (test) => {
  const proxy = createServer((asked, answer) => {
    const { method, headers, url = "" } = asked;
    if (!url.startsWith("/farm/")) return answer.writeHead(404).end();
    const passed = request(origin + url.slice("/farm".length), { method, headers });
    asked.pipe(passed).on("response", (reply) => reply.pipe(answer.writeHead(reply.statusCode ?? 502, reply.headers)));
  });
  test.after(() => proxy.close().closeAllConnections());
  const port = await listen(proxy);
  const other = await context.newPage();
  await other.goto(`http://127.0.0.1:${port}/farm/${new URL(scene.link).search}#/agents/scout`);
  await other.getByLabel("Message to scout").fill("/help");
  await other.keyboard.press("Enter");
  await other.getByText("Start a new session").waitFor();
  await other.close();
});

test("the page says when the service has gone", async () => {
  await scene.steading("serve", "--stop");
  await see("steading does not answer", "#offline");
  await page.close();
  complaints.splice(0, Infinity, ...complaints.filter((text) => !text.includes("net::ERR")));
});
